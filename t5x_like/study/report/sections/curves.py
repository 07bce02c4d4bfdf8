"""Scores and losses over the course of training."""

from t5x_like.study.report import words
from t5x_like.study.report.charts import curve, curve_chart, sweep_palette
from t5x_like.study.report.document import Block, Figure, Group, Heading, Paragraph, Section
from t5x_like.study.report.measures import BITS, NATIVE_BITS
from t5x_like.study.report.results import Study

_AGAINST = {"tokens": "tokens seen", "flops": "compute spent"}
_FIELDS = {BITS: [BITS.key], NATIVE_BITS: [NATIVE_BITS.key, BITS.key]}
_BANDS = "A line is the mean of a cell's finished seeds, and its band runs from the lowest seed to the highest."
_WARNING = (
    "Training losses are not comparable across objectives: each predicts other tokens from other context. Use these "
    "curves to see that training was stable, never to rank cells."
)


def heldout(study: Study) -> Section | None:
    blocks: list[Block] = []
    several = len(study.comparable) > 1
    for number, (probe, cells) in enumerate(study.comparable.items(), 1):
        figures = [
            Figure(
                f"{measure.key}-{x}" + f"-{number}" * several,
                curve_chart(cells, x, fields, measure.title),
                f"Held-out {measure.title.lower()}, against {against}.",
            )
            for measure, fields in _FIELDS.items()
            if any(len(curve(cell, "tokens", [measure.key])) for cell in cells)
            for x, against in _AGAINST.items()
        ]
        if figures:
            blocks += [Heading(f"Held-out {words.probe_name(probe)}")] * several + [Group(figures)]
    return Section("Learning curves", [Paragraph(_BANDS), *blocks]) if blocks else None


def training(study: Study) -> Section | None:
    several = len(study.comparable) > 1
    figures = []
    for number, (probe, cells) in enumerate(study.comparable.items(), 1):
        where = f", of the cells scored on {words.probe_name(probe)}." if several else "."
        for field, title in {"loss": "Training loss", "heldout_loss": "Held-out loss"}.items():
            if any(len(curve(cell, "tokens", [field])) for cell in cells):
                chart = curve_chart(cells, "tokens", [field], f"{title} (own objective)")
                figures.append(Figure(field + f"-{number}" * several, chart, f"{title} on its own objective{where}"))
    if started := [cell for cell in study.cells if not cell.finished and any(run.metrics for run in cell.runs)]:
        chart = curve_chart(started, "tokens", ["loss"], "Training loss (own objective)")
        figures.append(Figure("loss-unfinished", chart, "Training loss so far, of the cells with no finished run."))
    for sweep in study.sweeps:
        colours = {cell.name: colour for cell, colour in sweep_palette(study, sweep).items()}
        for stage in (stage.name for stage in sweep.folder.stages if stage.kind == "finetune"):
            if cells := [cell for cell in sweep.later if cell.stage == stage and len(curve(cell, "tokens", ["loss"]))]:
                own = {cell: colours[cell.name] for cell in cells if cell.name in colours}
                chart = curve_chart(cells, "tokens", ["loss"], "Finetuning loss", own)
                name = f"loss-{len(figures) + 1}-{words.slug(stage)}"
                figures.append(Figure(name, chart, f"Training loss in the stage {stage}."))
    return Section("Training losses", [Paragraph(_WARNING, "warning"), Group(figures)]) if figures else None
