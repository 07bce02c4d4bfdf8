"""The numbers behind the report, as CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from t5x_like.study.report import words
from t5x_like.study.report.measures import MEASURES
from t5x_like.study.report.results import Cell, Run, Study

_SCORES = [f"{measure.key}{suffix}" for measure in MEASURES for suffix in ("", "_stderr")]
_INTERVALS = [f"{measure.key}{suffix}" for measure in MEASURES for suffix in ("", "_low", "_high")]
_SIZES = ["parameters", "non_embedding_parameters"]
_SPENT = ["step", "tokens", "flops", "seconds"]
_CURVES = ["loss", "heldout_loss", "bits_per_byte", "native_bits_per_byte"]


def results(study: Study) -> str:
    """A row for each run that should exist."""
    rows = [_place(cell) | _outcome(run) for cell in study.cells for run in cell.runs]
    return _csv(study, ["seed", "status", *_SCORES, *_SIZES, *_SPENT, "device", "devices", "probe", "reason"], rows)


def summary(study: Study) -> str:
    """A row for each cell."""
    rows = []
    for cell in study.cells:
        row = _place(cell) | {"seeds": len(cell.finished), "probe": cell.probe} | (cell.budget if cell.record else {})
        for measure in MEASURES if cell.finished else ():
            mean, margin = cell.estimate(measure)
            row[measure.key] = mean
            if margin is not None:
                row |= {f"{measure.key}_low": mean - margin, f"{measure.key}_high": mean + margin}
        rows.append(row)
    return _csv(study, ["seeds", *_INTERVALS, "parameters", "tokens", "flops", "probe"], rows)


def curves(study: Study) -> str:
    """A row for each logged step of each run."""
    rows = [
        logged | place | {"seed": run.entry.seed}
        for cell in study.cells
        for place in [_place(cell)]
        for run in cell.runs
        for logged in run.metrics
    ]
    others = dict.fromkeys(name for run in study.runs for logged in run.metrics for name in logged)
    return _csv(study, ["seed", *_SPENT, *_CURVES, *others], rows)


def _place(cell: Cell) -> dict[str, Any]:
    config = cell.record.get("config", {})
    fixed = {field: config.get(field) for field in ("architecture", "objective")}
    return {"sweep": cell.sweep, "cell": cell.name} | fixed | cell.values


def _outcome(run: Run) -> dict[str, Any]:
    row = {"seed": run.entry.seed, "status": run.state.value, "probe": run.probe, "reason": run.reason}
    for measure, score in run.scores.items():
        row |= {measure.key: score.value, f"{measure.key}_stderr": score.stderr}
    if run.record:
        row |= {name: run.record["cost"][name] for name in _SIZES}
        row |= {name: run.record[name] for name in ("device", "devices")}
    if run.metrics:
        row |= {name: run.metrics[-1].get(name) for name in _SPENT}
    return row


def _csv(study: Study, fields: Sequence[str], rows: Sequence[dict[str, Any]]) -> str:
    axes = [axis for sweep in study.sweeps for axis in sweep.axes]
    columns = dict.fromkeys(["sweep", "cell", "architecture", "objective", *axes, *fields])
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = words.visible(words.plain(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
