"""The stages of each sweep, those that did not run, and how learning rates were picked."""

from collections.abc import Iterator

from t5x_like.study.analysis import words
from t5x_like.study.analysis.runs import RunState, Study, Sweep
from t5x_like.study.report.document import Block, Paragraph, Section, Table, Value
from t5x_like.study.sweep.folder import RateTrials, StageRecord

_TRIALS = (
    "Each cell pretrained once at every rate, with the same budget, and kept the best. Scores are bits per byte in "
    "the model's own format, on held-out text that no comparison in this report uses."
)
_TASK_TRIALS = (
    "Each cell finetuned once at every rate, and kept the best: by a task's first metric, or in a tie by its loss, and "
    "by the held-out loss of a mixture. Scores are on examples that it did not learn from, and that no comparison in "
    "this report uses."
)
_EXTENDED = "A cell whose best rate was at the edge of the list went on to the next beyond it. A dash was not tried."


def not_run(sweep: Sweep) -> dict[str, str]:
    """Returns each stage that was skipped, with why."""
    reasons = {stage.name: stage.skipped for stage in sweep.folder.stages} | {"evaluation": sweep.folder.suites_skipped}
    return {name: reason for name, reason in reasons.items() if reason}


def section(study: Study) -> Section | None:
    """Writes the section on the stages."""
    tables = [
        Table(
            ["Stage", "Starts from", "What it does", "Runs finished"],
            _rows(sweep),
            sweep.label if len(study.sweeps) > 1 else "",
            text_columns=4,
            stacked=True,
        )
        for sweep in study.sweeps
        if len(sweep.folder.stages) > 1 or sweep.folder.suites or not_run(sweep)
    ]
    return Section("Stages", tables) if tables else None


def _rows(sweep: Sweep) -> list[list[Value | str]]:
    def outcome(done: int, planned: int, skipped: str) -> Value:
        return Value("not run", skipped, tone="absent") if skipped and not done else Value(f"{done} of {planned}")

    rows: list[list[Value | str]] = []
    for stage in sweep.folder.stages:
        runs = [run for cell in sweep.models if cell.stage == stage.name for run in cell.runs]
        runs = [run for run in runs if run.state is not RunState.CANNOT]
        done = sum(run.state is RunState.FINISHED for run in runs)
        start = "random weights" if stage.control_of else stage.after or "–"
        rows.append([stage.name, start, stage.description or stage.kind, outcome(done, len(runs), stage.skipped)])
    if (suites := sweep.folder.suites) or sweep.folder.suites_skipped:
        runs = [run for cell in sweep.models if sweep.stage(cell.stage).evaluate for run in cell.runs]
        done = sum(bool(run.suites) and set(run.suites) == set(suites) for run in runs)
        what = f"Prompted suites: {', '.join(suites)}." if suites else "Prompted suites."
        rows.append(["evaluation", "each run", what, outcome(done, len(runs), sweep.folder.suites_skipped)])
    return rows


def rates(study: Study) -> Section | None:
    """Writes the section on how the learning rates were picked."""
    pretraining: list[Block] = []
    tasks: list[Block] = []
    for sweep in study.sweeps:
        for stage in sweep.folder.stages:
            trials = sweep.folder.rate_trials(stage.name)
            cells = {x.title: trials[x.name] for x in sweep.models if x.stage == stage.name and x.name in trials}
            if cells:
                (tasks if stage.finetunes else pretraining).extend(_rates_of(cells, stage))
    blocks: list[Block] = []
    for text, own in ((_TRIALS, pretraining), (_TASK_TRIALS, tasks)):
        blocks += [Paragraph(text), *own] if own else []
    if blocks and any(sweep.folder.extend_rates for sweep in study.sweeps):
        blocks.append(Paragraph(_EXTENDED, "note"))
    return Section("Learning rates", blocks) if blocks else None


def _rates_of(cells: dict[str, RateTrials], stage: StageRecord) -> Iterator[Block]:
    tried = sorted({rate for found in cells.values() for rate in found.rates})
    rows: list[list[Value | str]] = []
    for title, found in cells.items():
        note = " (by its own held-out loss)" if found.metric and not stage.finetunes else ""
        rows.append([title + note, f"{found.picked:g}", *(_trial(found, rate) for rate in tried)])
    name = (stage.title or stage.control_of or stage.name) + (" from random weights" if stage.control_of else "")
    title = f"{name}: {next(iter(cells.values())).metric}" if stage.finetunes else ""
    yield Table(["Cell", "Picked", *(f"{rate:g}" for rate in tried)], rows, title)
    if edge := [title for title, found in cells.items() if found.at_edge]:
        text = f"The pick is at the edge of the rates tried for {words.series(edge)}. One beyond it may do better."
        yield Paragraph(text, "warning")


def _trial(trials: RateTrials, rate: float) -> Value:
    if not (found := trials.score_at(rate)):
        return Value("–")
    absent, picked = "diverged" if found.loss is None else "undefined", rate == trials.picked
    return Value(absent if found.score is None else f"{found.score:.3f}", best=picked, shade=1 if picked else None)
