"""Arguments and output that commands share."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from t5x_like.errors import UserError

_OVERRIDE = "--config."


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Parts `--config.a.b=value` and `--config.a.b value` from the other arguments."""
    rest, overrides = [], {}
    words = iter(argv)
    for word in words:
        if not word.startswith(_OVERRIDE):
            rest.append(word)
            continue
        field, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"{word} has no value. Write {word}=VALUE.")
        overrides[field] = value
    return rest, overrides


def accept_overrides(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(overrides={})
    parser.epilog = (
        "--config.FIELD=VALUE overrides a field, as in --config.train.steps=1000. See docs/configuration.md."
    )


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a config file, or a shipped name such as tiny, small or base")
    accept_overrides(parser)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def emit(args: argparse.Namespace, data: Any, text: str) -> None:
    """Prints a result: `data` as one line of JSON under --json, and `text` otherwise."""
    print(json.dumps(data) if args.json else text, flush=True)
