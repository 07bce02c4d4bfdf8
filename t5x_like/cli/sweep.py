"""Train and evaluate every cell and seed of a grid. The same line again finishes what is missing."""

import argparse
import dataclasses
import shlex
from pathlib import Path
from typing import Any

from t5x_like.cli import options
from t5x_like.errors import UserError


def seeds(text: str) -> list[int]:
    return [int(seed) for seed in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("grid", metavar="GRID", help="a grid file, or a shipped name such as wang2022 or wang2022:cpu")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the sweep's folder")
    parser.add_argument("--config", help="a base config to use in place of the grid's own config and sizes")
    parser.add_argument("--seeds", type=seeds, help="as in 0,1,2, in place of the grid's")
    parser.add_argument("--dry-run", action="store_true", help="list the cells and their cost, and train nothing")
    options.accept_overrides(parser)


def run(args: argparse.Namespace) -> int:
    from t5x_like.study.grid import load_grid
    from t5x_like.study.sweep import dry_run, sweep

    grid = load_grid(args.grid)
    if args.config:
        grid = dataclasses.replace(grid, config=args.config, overrides={})
    grid = dataclasses.replace(grid, seeds=args.seeds or grid.seeds)
    if args.dry_run:
        plan = dry_run(grid, args.overrides)
        options.emit(args, plan, _table(plan))
        return 0
    if args.out is None:
        raise UserError("A sweep needs a folder. Add --out DIR.")
    outcome = sweep(grid, args.out, args.overrides)
    lines = [f"{outcome.trained} runs trained, {outcome.already_finished} were finished, {len(outcome.failed)} failed."]
    lines += [f"  {path}: {cause}" for path, cause in outcome.failed.items()]
    options.emit(args, outcome._asdict(), "\n".join([*lines, f"Next: t5x-like report {shlex.quote(str(args.out))}"]))
    return 1 if outcome.failed else 0


def _table(plan: dict[str, Any]) -> str:
    width = max(len(cell["cell"]) for cell in plan["cells"])
    lines = [f"{'cell':{width}} {'parameters':>15} {'steps':>9} {'rows':>6} {'tokens':>16} {'FLOPs':>9}"]
    for cell in plan["cells"]:
        figures = "{parameters:15,} {steps:9,} {batch_size:6,} {tokens:16,} {flops:9.2e}"
        lines.append(
            f"{cell['cell']:{width}} " + (f"refused: {cell['refused']}" if cell["refused"] else figures.format(**cell))
        )
    total = f"{plan['runs']} runs (seeds {', '.join(map(str, plan['seeds']))})"
    return "\n".join([*lines, f"{total}: {plan['tokens']:,} tokens and {plan['flops']:.2e} FLOPs in all."])
