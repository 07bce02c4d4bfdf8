"""List the likeliest fillings of each <mask> in a text, with their probabilities."""

import argparse

from t5x_like.cli.options import add_model, emit, model_from, positive, utf8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("text", type=utf8, metavar="TEXT", help="with <mask>, [MASK] or <extra_id_N> at each gap")
    parser.add_argument("--top", type=positive, default=5, metavar="N", help="candidates for each mask (default: 5)")


def run(args: argparse.Namespace) -> None:
    from t5x_like.inference.fill_mask import fill_mask

    for number, candidates in enumerate(fill_mask(model_from(args), args.text, args.top), 1):
        lines = [f"Mask {number}", *(f"  {candidate.probability:.4f}  {candidate.text!r}" for candidate in candidates)]
        emit(args, {"candidates": [candidate._asdict() for candidate in candidates]}, "\n".join(lines))
