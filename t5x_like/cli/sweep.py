"""Train and evaluate every stage, cell and seed of a grid. The same line again finishes what is missing."""

import argparse
import functools
import shlex
from typing import TYPE_CHECKING, Any

from t5x_like.cli import options
from t5x_like.errors import UserError

if TYPE_CHECKING:
    from t5x_like.study.grid import Grid
    from t5x_like.study.sweep.pool import Pool
    from t5x_like.study.sweep.running import Outcome

_COLUMNS = {"runs": ",", "parameters": ",", "steps": ",", "batch_size": ",", "tokens": ",", "flops": ".2e"}


def seeds(text: str) -> list[int]:
    return [int(seed) for seed in text.split(",")]


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("grid", metavar="GRID", help="a grid file, or a shipped name such as wang2022 or wang2022:cpu")
    parser.add_argument("--out", metavar="DIR", help="the sweep's folder")
    parser.add_argument("--config", help="a base config to use in place of the grid's own config and sizes")
    parser.add_argument("--seeds", type=seeds, help="as in 0,1,2, in place of the grid's")
    parser.add_argument("--data", metavar="DIR", help="task data (a folder, hub or tfds) to finetune and evaluate on")
    parser.add_argument("--stages", type=names, help="as in mtf,evaluate: only these, and those that they need")
    parser.add_argument(
        "--limit", type=options.positive, help="examples of each evaluation set, in place of the grid's"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="list the cells and their cost, check them against --out, and train nothing",
    )
    parser.add_argument("--setup-only", action="store_true", help="store mixtures, check the suites, train nothing")
    parser.add_argument("--no-wait", action="store_true", help="leave once other workers hold all that is left")
    parser.add_argument("--no-overlap-check", action="store_true", help="do not search the corpus for the suites")
    options.add_workers(parser)
    options.accept_overrides(parser)


def grid_from(args: argparse.Namespace) -> "Grid":
    from t5x_like.study.grid import changed_grid

    return changed_grid(args.grid, args.config, args.seeds, args.limit)


def _sweep(args: argparse.Namespace, pool: "Pool | None" = None) -> "Outcome":
    from t5x_like.study.sweep.running import sweep

    return sweep(
        grid_from(args),
        args.out,
        args.overrides,
        data=args.data,
        stages=args.stages,
        setup_only=args.setup_only,
        wait=not args.no_wait,
        overlap_check=not args.no_overlap_check,
        pool=pool,
    )


def run(args: argparse.Namespace) -> int:
    if args.out is None and not args.dry_run:
        raise UserError("A sweep needs a folder. Add --out DIR.")
    if args.data and args.data.startswith(("hub:", "hf://")):
        raise UserError(
            f"--data is for the sets to finetune and evaluate on. To pretrain on {args.data}, make a store with "
            f"`t5x-like prepare {args.data} --out store`, and give --config.data.path=store."
        )
    if args.dry_run:
        from t5x_like.study.sweep.running import sweep

        plan = sweep(grid_from(args), args.out, args.overrides, data=args.data, stages=args.stages, dry_run=True)
        options.emit(args, plan, "\n".join([*_table(plan["cells"]), _total(plan), *_skipped(plan["skipped"])]))
        return 0
    # A worker loads the grid's file for itself, since that may register the user's own code.
    pool = None if args.setup_only else options.pool(args, functools.partial(_sweep, args))
    outcome = _sweep(args, pool)
    if args.setup_only:
        options.emit(args, outcome._asdict(), "\n".join([f"{args.out} is set up.", *_skipped(outcome.skipped)]))
        return 0
    lines = [f"{outcome.trained} runs trained, {outcome.already_finished} were finished, {len(outcome.failed)} failed."]
    lines += [f"  {path}: {options.with_flags(cause)}" for path, cause in outcome.failed.items()]
    lines += [*_skipped(outcome.skipped), f"Next: t5x-like report {shlex.quote(str(args.out))}"]
    options.emit(args, outcome._asdict(), "\n".join(lines))
    return 1 if outcome.failed else 0


def _table(cells: list[dict[str, Any]]) -> list[str]:
    rows = [["stage", "cell", "runs", "parameters", "steps", "rows", "tokens", "FLOPs"]]
    for cell in cells:
        figures = [format(cell[name], form) if name in cell else "-" for name, form in _COLUMNS.items()]
        rows.append([cell["stage"], cell["cell"], *figures])
    refusals = [f"{cell['stage']}/{cell['cell']} is refused: {cell['refused']}" for cell in cells if cell["refused"]]
    return [*options.aligned(rows, text_columns=2), *refusals]


def _total(plan: dict[str, Any]) -> str:
    runs = f"{plan['runs']} runs (seeds {', '.join(map(str, plan['seeds']))})"
    beside = f" Evaluating {plan['evaluations']} of them on suites comes on top." if plan["evaluations"] else ""
    if plan["possible_trials"]:
        more = f"{plan['possible_trials']} trials and {plan['possible_flops']:.2e} FLOPs"
        beside += f" Extending the learning rates can add up to {more}."
    return f"{runs}: {plan['tokens']:,} tokens and {plan['flops']:.2e} FLOPs in all.{beside}"


def _skipped(skipped: dict[str, str]) -> list[str]:
    return [
        f"Skipped: {', '.join(name for name in skipped if skipped[name] == cause)}. {cause}"
        for cause in dict.fromkeys(skipped.values())
    ]
