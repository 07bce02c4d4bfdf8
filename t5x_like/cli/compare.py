"""Find which architecture and objective to choose, from your own files and in about a given time.

It prepares the text, measures the machine, picks the sizes, trains seven cells with equal tuning, scores them on each
use, and writes a report. The same command again resumes. See docs/compare.md.
"""

import argparse
from typing import Any

from t5x_like.cli import options
from t5x_like.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "corpus",
        nargs="+",
        metavar="CORPUS",
        help="text to pretrain on: files, folders, globs or hub:OWNER/NAME/CONFIG",
    )
    add("--out", required=True, metavar="DIR", help="a new folder, or that of the comparison to resume")
    add("--task", action="append", default=[], metavar="FILE", help="a task of your own; may be repeated")
    add("--time", default="30m", metavar="T", help="such as 10m, 2h or 1d (default: 30m)")
    varied = "a config field, corpus, mixture, tokenizer or epochs to compare, in the place of the seven cells"
    add("--vary", action="append", default=[], metavar="FIELD=A,B", help=f"{varied}; may be repeated")
    add("--imports", action="append", default=[], metavar="FILE", help="your own Python files, to load first")
    stated = "what cannot be inferred of a task, such as news.target=topic; may be repeated"
    add("--task-field", action="append", default=[], metavar="TASK.FIELD=VALUE", help=stated)
    add("--text-field", metavar="F", help="the field or column of the corpus's text (default: text)")
    add("--text-unit", default="file", metavar="U", help="a plain text document: file (default), paragraph or line")
    add("--split-on", type=options.utf8, metavar="TEXT", help="text that stands between documents")
    options.add_workers(parser)
    options.accept_overrides(parser)


def run(args: argparse.Namespace) -> int:
    if wrong := [text for text in args.task_field if "=" not in text]:
        raise UserError(f"--task-field {wrong[0]} has no value. Write TASK.FIELD=VALUE.")
    from t5x_like.study.compare.command import compare
    from t5x_like.study.report.sections.choice import no_gain_from_pretraining

    same = ("task", "time", "vary", "text_field", "text_unit", "split_on", "workers")
    given: dict[str, Any] = {name: getattr(args, name) for name in same}
    given |= {"imports": ",".join(args.imports), "task_field": dict(text.split("=", 1) for text in args.task_field)}
    found = compare(args.corpus, args.out, args.overrides, **given)

    rows = [["Use", "Choose", "Lead over the rest", "Score", "Baseline"]]
    for use, each in found.recommendations.items():
        lead = "" if each["cell"] is None else "significant" if each["significant"] else "not significant"
        scores = ["-" if each[name] is None else f"{each[name]:.3f}" for name in ("score", "baseline")]
        choice = each["cell"] or ("nothing beats the baseline" if each["best"] else "no cell has a score")
        rows.append([f"{use} ({each['metric']})" if each["best"] else use, choice, lead, *scores])
    lines = [*options.aligned(rows, text_columns=3), *(f"{run} failed: {cause}" for run, cause in found.failed.items())]
    if unaided := [use for use, x in found.recommendations.items() if x["cell"] and x["pretraining_helped"] is False]:
        lines.append(no_gain_from_pretraining(unaided))
    lines.append(f"{found.seeds} seeds in {found.seconds / 60:.1f} minutes. Open {found.report} in a browser.")
    options.emit(args, found._asdict() | {"report": str(found.report), "grid": str(found.grid)}, "\n".join(lines))
    return 1 if found.failed else 0
