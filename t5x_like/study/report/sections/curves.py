"""Scores and losses over the course of training."""

import itertools
from collections.abc import Sequence

from t5x_like.study.analysis import words
from t5x_like.study.analysis.crossings import CurveCrossing, curve_crossings
from t5x_like.study.analysis.measures import BITS, Measure
from t5x_like.study.analysis.pairing import LOGGED, paired_curves
from t5x_like.study.analysis.runs import Cell, Study
from t5x_like.study.report.charts import curve, curve_chart, palette, ring, sweep_palette
from t5x_like.study.report.document import Block, Figure, Group, Heading, Paragraph, Section, Table, Value

_AGAINST = {"tokens": "tokens seen", "flops": "compute spent"}
_SHOW = {"tokens": lambda x: f"{words.short(x)} tokens", "flops": lambda x: f"{words.scientific(x)} FLOPs"}
_BANDS = "A line is the mean of a cell's finished seeds, and its band runs from the lowest seed to the highest."
_CROSSINGS = (
    "A crossing is significant when the seeds show each cell ahead on its side (paired t-tests, at 5% for each pair of "
    "curves, on this held-out text). Of the others, only each pair's last is listed. The leader at the end of these "
    "runs need not lead in longer ones."
)
NOT_COMPARABLE = Paragraph(
    "Training losses are not comparable across objectives: each predicts other tokens from other context. Use these "
    "curves to see that training was stable, never to rank cells.",
    "warning",
)


def heldout(study: Study) -> Section | None:
    """Writes the section on held-out scores over training."""
    blocks: list[Block] = []
    several = len(study.comparable) > 1
    for number, (probe, cells) in enumerate(study.comparable.items(), 1):
        measures = [each for each in LOGGED if any(len(curve(cell, "tokens", [each.key])) for cell in cells)]
        figures: list[Block] = []
        rows: list[list[Value | str]] = []
        for measure, (x, against) in itertools.product(measures, _AGAINST.items()):
            chart, crossed = curve_chart(cells, x, LOGGED[measure], measure.title), _crossings(cells, measure, x)
            for ahead, behind, crossing in crossed:
                ring(chart.axes[0], crossing.at, crossing.loss, crossing.resolved)
                status = (
                    Value("significant", tone="good") if crossing.resolved else Value("not significant", tone="open")
                )
                rows.append([ahead.title, behind.title, measure.format, status, _SHOW[x](crossing.at)])
            caption = f"Held-out {measure.title.lower()}, against {against}."
            caption += " A ring marks a crossing, and is filled if that is significant." if crossed else ""
            figures.append(Figure(f"{measure.key}-{x}" + (f"-{number}" if several else ""), chart, caption))
        if figures:
            blocks += ([Heading(f"Held-out {words.probe_name(probe)}")] if several else []) + [Group(figures)]
            blocks += _listed(cells, rows)
    return Section("Learning curves", [Paragraph(_BANDS), *blocks]) if blocks else None


def _crossings(cells: Sequence[Cell], measure: Measure, x: str) -> list[tuple[Cell, Cell, CurveCrossing]]:
    """The cell that takes the lead, and the one that loses it, among those that have a color."""
    found = []
    for first, second in itertools.combinations(palette(cells), 2):
        for crossing in (
            curve_crossings(*curves) if (curves := paired_curves(first, second, LOGGED[measure], x)) else ()
        ):
            found.append((first, second, crossing) if crossing.first_ahead_after else (second, first, crossing))
    return sorted(found, key=lambda each: each[2].at)


def _listed(cells: Sequence[Cell], rows: list[list[Value | str]]) -> list[Block]:
    if len(cells) < 2 or all(len(curve(cell, "tokens", LOGGED[BITS])) < 2 for cell in cells):
        return []
    if not rows:
        return [Paragraph("No two of the colored curves cross. They may in longer runs, or at other sizes.")]
    table = Table(["Takes the lead", "From", "Format", "Crossing", "At"], rows, note=_CROSSINGS, text_columns=4)
    return [Group([table], "details", "Where the curves cross")]


def training(study: Study) -> Section | None:
    """Writes the section on each cell's own loss."""
    several = len(study.comparable) > 1
    figures = []
    for number, (probe, cells) in enumerate(study.comparable.items(), 1):
        where = f", of the cells scored on {words.probe_name(probe)}." if several else "."
        for field, title in {"loss": "Training loss", "heldout_loss": "Held-out loss"}.items():
            if any(len(curve(cell, "tokens", [field])) for cell in cells):
                chart = curve_chart(cells, "tokens", [field], f"{title} (own objective)")
                figures.append(
                    Figure(field + (f"-{number}" if several else ""), chart, f"{title} on its own objective{where}")
                )
    if started := [cell for cell in study.cells if not cell.finished and any(run.metrics for run in cell.runs)]:
        chart = curve_chart(started, "tokens", ["loss"], "Training loss (own objective)")
        figures.append(Figure("loss-unfinished", chart, "Training loss so far, of the cells with no finished run."))
    for sweep in study.sweeps:
        colors = {cell.name: color for cell, color in sweep_palette(study, sweep).items()}
        for stage in (
            stage.name for stage in sweep.folder.stages if stage.finetunes and not sweep.folder.is_repeat(stage)
        ):
            if cells := [cell for cell in sweep.later if cell.stage == stage and len(curve(cell, "tokens", ["loss"]))]:
                own = {cell: colors[cell.name] for cell in cells if cell.name in colors}
                chart = curve_chart(cells, "tokens", ["loss"], "Finetuning loss", own)
                name = f"loss-{len(figures) + 1}-{words.slug(stage)}"
                figures.append(Figure(name, chart, f"Training loss in the stage {stage}."))
    return Section("Training losses", [NOT_COMPARABLE, Group(figures)]) if figures else None
