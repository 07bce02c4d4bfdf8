"""What each cell costs."""

import itertools
import statistics
from collections.abc import Callable, Sequence

from t5x_like.progress import duration
from t5x_like.study.analysis import words
from t5x_like.study.analysis.runs import Cell, Study
from t5x_like.study.report.document import Section, Table

_HEADER = ["Cell", "Parameters", "Non-embedding", "Steps", "Tokens", "FLOPs", "Time", "Tokens/s", "FLOP utilization"]


def section(study: Study) -> Section | None:
    """Writes the section on costs."""
    rows = [_row(cell) for cell in study.models if cell.record]
    if not rows:
        return None
    width = len(_HEADER) - all(row[-1] == "–" for row in rows)  # Utilization needs a device whose peak is known.
    seconds, flops = spent(study, "seconds"), spent(study, "flops")
    note = (
        "Each figure is for one run of one stage; time and speed are medians over finished seeds. All runs together "
        f"have trained for {duration(seconds)} and spent {words.scientific(flops)} FLOPs, apart from trials of other "
        "learning rates. Runs that shared a device with other workers are slower than they would be alone."
    )
    return Section("Parameters and cost", [Table(_HEADER[:width], [row[:width] for row in rows], note=note)])


def spent(study: Study, field: str) -> float:
    """Adds up the runs' seconds or flops. The part of its log that a branch copied counts once."""
    stretches: dict[tuple[object, ...], float] = {}
    for cell in study.models:
        for run in cell.runs:
            for before, logged in itertools.pairwise([{field: 0.0}, *run.metrics]):
                moment = (cell.sweep, cell.name, run.entry.seed, logged["step"], logged["seconds"])
                stretches.setdefault(moment, logged[field] - before[field])
    return sum(stretches.values())


def _row(cell: Cell) -> list[str]:
    def logged(field: str) -> list[float]:
        return [row[field] for run in cell.finished for row in run.metrics if row.get(field) is not None]

    return [
        cell.title,
        words.short(cell.budget["parameters"]),
        words.short(cell.cost.non_embedding_parameters),
        f"{cell.config.train.steps:,}",
        words.short(cell.budget["tokens"]),
        words.scientific(cell.budget["flops"]),
        _median([run.metrics[-1]["seconds"] for run in cell.finished if run.metrics], duration),
        _median(logged("tokens_per_second"), words.short),
        _median(logged("flop_utilisation"), "{:.1%}".format),
    ]


def _median(values: Sequence[float], show: Callable[[float], str]) -> str:
    return show(statistics.median(values)) if values else "–"
