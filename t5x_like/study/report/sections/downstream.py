"""Cells by tasks after finetuning, and how far their order agrees with a reference's."""

import dataclasses
from collections.abc import Iterator, Sequence

from t5x_like.study.analysis import words
from t5x_like.study.analysis.measures import Measure, task_measure
from t5x_like.study.analysis.ranking import standings
from t5x_like.study.analysis.runs import Cell, Study, Sweep
from t5x_like.study.analysis.statistics import rank_agreement
from t5x_like.study.report.charts import task_chart
from t5x_like.study.report.document import Block, Figure, Group, Heading, Paragraph, Section, Table, Value, shaded
from t5x_like.study.sweep.folder import Reference, StageRecord

_METHOD = (
    "Each pretrained run is finetuned on each task, and scored on its validation file at the last step. Intervals are "
    "over seeds alone: they hold for these examples. Loss and perplexity compare only cells that share a vocabulary."
)
_SCORES = "Means over seeds, ± the 95% confidence interval. Bold is the best mean, though its lead may be noise."
_GAPS = (
    "Paired by seed, ± the 95% confidence interval. † marks a gap whose interval includes zero. "
    "Each interval stands alone; a "
    "lead is significant only when none has the mark."
)
_AGREEMENT = (
    "Spearman's correlation of the two orders, best first: 1 is the same order, and -1 its reverse. It is of our "
    "means, with the lowest and highest that single seeds give. Means that differ only by noise have an order too."
)


@dataclasses.dataclass(frozen=True)
class _Column:
    """One metric of one task."""

    stage: StageRecord
    measure: Measure
    cells: list[Cell]  # Those that have it.

    @property
    def title(self) -> str:
        return f"{self.stage.name}: {self.measure.title}"

    @property
    def is_primary(self) -> bool:
        return self.measure.quantity.lower() == self.stage.metrics[0].lower()


def _columns(sweep: Sweep) -> list[_Column]:
    return [
        _Column(stage, measure, [cell for cell in sweep.later if cell.stage == stage.name and cell.scores(measure)])
        for stage in sweep.folder.stages
        if not (sweep.folder.uses and sweep.folder.is_repeat(stage))
        for measure in _measures(sweep, stage)
    ]


def summary(sweep: Sweep, where: str) -> Iterator[Paragraph]:
    """Sums up the downstream tasks for the top of the report."""
    led: dict[str, list[str]] = {}
    primary = [column for column in _columns(sweep) if column.is_primary]
    for column in (each for each in primary if len(each.cells) == 1):
        cell, measure = column.cells[0], column.measure
        score = f"{measure.show(cell.estimate(measure).mean)} {measure.show_interval(cell.estimate(measure))}".strip()
        yield Paragraph(
            f"After finetuning{where} on {column.stage.name}, the {measure.title} of {cell.origin} is {score} "
            f"({words.count(len(cell.scores(measure)), 'seed')})."
        )
    for column in (each for each in primary if len(each.cells) > 1):
        result = standings(column.cells, column.measure)
        firmness = "significant" if result.resolved else "not significant"
        who = words.series([cell.origin for cell in result.leaders]) + (" tie" if result.tied else " leads")
        led.setdefault(who, []).append(column.stage.name + ("" if result.tied else f" ({firmness})"))
    if parts := [f"{who} on {words.series(tasks, most=9)}" for who, tasks in led.items()]:
        yield Paragraph(f"After finetuning{where}, {'; '.join(parts)}.")


def section(study: Study) -> Section | None:
    """Writes the section on downstream tasks."""
    blocks: list[Block] = []
    for number, sweep in enumerate(study.sweeps, 1):
        found = [*_absent(sweep), *_blocks(sweep, [column for column in _columns(sweep) if column.cells], number)]
        blocks += ([Heading(sweep.label)] if found and len(study.sweeps) > 1 else []) + found
    return Section("Downstream tasks", [Paragraph(_METHOD), *blocks]) if blocks else None


def _absent(sweep: Sweep) -> Iterator[Paragraph]:
    for column in (each for each in _columns(sweep) if not each.cells):
        runs = [run for cell in sweep.later if cell.stage == column.stage.name for run in cell.finished]
        if others := dict.fromkeys(measure.title for run in runs for measure in run.scores):
            text = (
                f"No run of {column.stage.name} has the metric {column.measure.title}. They have {', '.join(others)}."
            )
            yield Paragraph(text, "warning")


def _blocks(sweep: Sweep, columns: Sequence[_Column], number: int) -> Iterator[Block]:
    primary = [column for column in columns if column.is_primary]
    references = [x.reference for x in sweep.folder.stages if x.reference and any(c.stage is x for c in columns)]
    yield from _table(sweep, [(x.title, _scores(x)) for x in primary], "Primary metrics", _SCORES)
    yield from _table(sweep, [(x.title, _gaps(x)) for x in primary if len(x.cells) > 1], "Gap to the leader", _GAPS)
    yield from _table(sweep, [(x.title, _scores(x)) for x in columns if not x.is_primary], "Other metrics")
    yield from _table(sweep, [(x.title, _theirs(x)) for x in references], "The reference")
    if rows := [_agreement(x, x.stage.reference) for x in columns if x.stage.reference]:
        yield Table(["Ours", "The reference", "Cells", "Agreement"], rows, "Rank agreement", _AGREEMENT, text_columns=2)
    figures: list[Block] = []
    for column in () if sweep.folder.uses else primary:  # A use has its chart of quality against cost.
        better = "Lower" if column.measure.lower_is_better else "Higher"
        caption = f"{column.title}. {better} is better. A dot is a mean, a tick is a seed, and a bar the 95% interval."
        figures.append(Figure(f"task-{number}-{column.stage.name}", task_chart(column.cells, column.measure), caption))
    yield from ([Group(figures)] if figures else [])


def _table(sweep: Sweep, columns: list[tuple[str, dict[str, Value]]], title: str, note: str = "") -> Iterator[Table]:
    """A column is a heading, and entries by the cell's name."""
    rows: list[list[Value | str]] = [
        [label, *(entries.get(name, "–") for _, entries in columns)]
        for name, label in {cell.name: cell.origin for cell in sweep.models}.items()
        if any(name in entries for _, entries in columns)
    ]
    if rows:
        yield Table(["Cell", *(heading for heading, _ in columns)], rows, title, note, stacked=True)


def _scores(column: _Column) -> dict[str, Value]:
    measure, entries = column.measure, {}
    peers = [measure.sign * cell.estimate(measure).mean for cell in column.cells]
    for cell in column.cells:
        found, seeds = cell.estimate(measure), len(cell.scores(measure))
        details = [] if found.margin is None else [measure.show_interval(found)]
        details += [words.count(seeds, "seed")] if seeds == 1 or seeds < len(cell.runs) else []
        entries[cell.name] = shaded(measure.show(found.mean), ", ".join(details), measure.sign * found.mean, peers)
    return entries


def _gaps(column: _Column) -> dict[str, Value]:
    result, show = standings(column.cells, column.measure), column.measure.show
    entries = {cell.name: Value("tie" if result.tied else "leads", best=result.resolved) for cell in result.leaders}
    for cell, behind in result.gaps.items():
        if behind and cell not in result.tied:
            detail = column.measure.show_interval(behind, is_gap=True) or "1 seed"
            entries[cell.name] = Value(show(behind.mean) + ("†" if not behind.above_zero else ""), detail)
    return entries


def _theirs(reference: Reference) -> dict[str, Value]:
    sign = reference.sign
    peers = [sign * score for score in reference.scores.values()]
    digits = max((len(f"{score:f}".rstrip("0").partition(".")[2]) for score in reference.scores.values()), default=0)
    return {name: shaded(f"{score:.{digits}f}", "", sign * score, peers) for name, score in reference.scores.items()}


def _agreement(column: _Column, reference: Reference) -> list[Value | str]:
    cells = [cell for cell in column.cells if cell.name in reference.scores]
    theirs = [reference.sign * reference.scores[cell.name] for cell in cells]

    def agreement(ours: list[float]) -> float | None:
        return rank_agreement([column.measure.sign * value for value in ours], theirs)

    entry = Value("–", "no order to compare")
    if (overall := agreement([cell.estimate(column.measure).mean for cell in cells])) is not None:
        scores = [cell.scores(column.measure) for cell in cells]
        by_seed = [agreement([each[seed].value for each in scores]) for seed in set.intersection(*map(set, scores))]
        known = [value for value in by_seed if value is not None]
        entry = Value(f"{overall:+z.2f}", f"({min(known):+z.2f} to {max(known):+z.2f})" if len(known) > 1 else "")
    return [column.title, reference.title, str(len(cells)), entry]


def _measures(sweep: Sweep, stage: StageRecord) -> list[Measure]:
    """As the runs have them, since a config may spell a metric in any case."""
    runs = [run for cell in sweep.models if cell.stage == stage.name for run in cell.finished]
    found = {measure.quantity.lower(): measure for run in runs for measure in run.scores}
    return [found.get(metric.lower()) or task_measure(metric) for metric in stage.metrics]
