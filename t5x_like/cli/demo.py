"""Prepare, sweep, evaluate and report on built-in text. It needs no network and no files."""

import argparse
from pathlib import Path

from t5x_like.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="default: demo")


def run(args: argparse.Namespace) -> None:
    from t5x_like.study.demo import demo

    page = demo(args.out)
    options.emit(args, {"report": str(page)}, f"Open {page} in a browser.")
