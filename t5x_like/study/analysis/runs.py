"""Collects what the sweep folders hold: runs, grouped into cells."""

import contextlib
import dataclasses
import enum
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from t5x_like.config.run import Config
from t5x_like.errors import UserError
from t5x_like.evaluation.results import read_results
from t5x_like.progress import progress
from t5x_like.runtime.run_folder import CONTINUATIONS, VALIDATION, RunFolder
from t5x_like.runtime.run_record import Cost, RunRecord
from t5x_like.storage.paths import downloaded_tree, is_remote
from t5x_like.study.analysis import words
from t5x_like.study.analysis.measures import ACCURACY, BITS, MEASURES, Measure, read_scores, read_task_scores
from t5x_like.study.analysis.single_runs import arrange, is_single_run
from t5x_like.study.analysis.statistics import Estimate, Score, estimate
from t5x_like.study.analysis.suite_scores import SuiteScores, suite_scores
from t5x_like.study.findings import HOLM, Finding, check_statistics, read_findings
from t5x_like.study.scaling import FLOPS
from t5x_like.study.sweep.folder import PRETRAIN, RunEntry, StageRecord, SweepFolder, failure_of
from t5x_like.study.sweep.reading import EXAMPLE_KEYS, MALFORMED, is_damaged
from t5x_like.study.uses.record import UseScore, read_uses


class RunState(enum.StrEnum):
    """Says whether a run has a result, or else why it has none."""

    FINISHED = "finished"
    UNFINISHED = "unfinished"
    FAILED = "failed"
    DAMAGED = "damaged"
    MISSING = "missing"
    CANNOT = "cannot"  # Its cell cannot learn the task, so nothing is left to do.

    @property
    def is_lacking(self) -> bool:
        """Whether a result is still owed."""
        return self not in (RunState.FINISHED, RunState.CANNOT)


@dataclasses.dataclass
class Run:
    """Holds what a report reads of one run."""

    entry: RunEntry
    state: RunState
    reason: str = ""  # Why it has no result.
    record: RunRecord | None = None  # None until it starts.
    example: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    evaluation: dict[str, Any] = dataclasses.field(default_factory=dict)  # This and the rest: finished runs only.
    probe: str | None = None
    scores: dict[Measure, Score] = dataclasses.field(default_factory=dict)  # Of held-out text, or of its task.
    evaluations: list[SuiteScores] = dataclasses.field(default_factory=list)  # Zero-shot, at the last step.
    suites: dict[str, SuiteScores] = dataclasses.field(default_factory=dict)  # Those that the report compares.
    uses: dict[str, UseScore] = dataclasses.field(default_factory=dict)  # By the use's name.


@dataclasses.dataclass(eq=False)
class Cell:
    """The seeds of one configuration at one stage. Those that finished were scored on the same held-out text."""

    sweep: str
    name: str
    label: str  # Unique within the sweep.
    title: str  # Unique within the report.
    probe: str | None  # None until a seed finishes.
    runs: list[Run]
    pretrained_as: dict[str, Any] = dataclasses.field(default_factory=dict)  # Architecture and objective, once known.

    @property
    def values(self) -> dict[str, Any]:
        return self.runs[0].entry.values

    @property
    def stage(self) -> str:
        return self.runs[0].entry.stage

    @property
    def origin(self) -> str:
        """Its label in pretraining."""
        return self.label.removesuffix(_stage_suffix(self.stage))

    @property
    def family(self) -> str:
        """Its title without a scaling grid's size and budget."""
        return (self.title.rpartition(" · ")[0] or self.sweep) if FLOPS in self.values else self.title

    @property
    def trains_as(self) -> str:
        return words.describe({"architecture": self.config.architecture, "objective": self.config.objective})

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.state is RunState.FINISHED]

    @property
    def record(self) -> RunRecord | None:
        """One seed's record, or None if none has started."""
        return next((run.record for run in self.finished + self.runs if run.record), None)

    @property
    def config(self) -> Config:
        """One seed's resolved config. The cell must have started."""
        assert self.record
        return self.record.config

    @property
    def cost(self) -> Cost:
        """The model's size and a step's cost. The cell must have started."""
        assert self.record
        return self.record.cost

    @property
    def budget(self) -> dict[str, float]:
        """What one whole run costs, under the names that a sweep can match on."""
        cost, steps = self.cost, self.config.train.steps
        return {
            "parameters": cost.parameters,
            "tokens": steps * cost.tokens_per_step,
            "flops": steps * cost.flops_per_step,
        }

    def scores(self, measure: Measure) -> dict[int, Score]:
        """By seed."""
        return {run.entry.seed: run.scores[measure] for run in self.finished if measure in run.scores}

    def estimate(self, measure: Measure) -> Estimate:
        return estimate([score.value for score in self.scores(measure).values()])

    def suite_scores(self, suite: str, measure: Measure) -> dict[int, Score]:
        """By seed."""
        runs = [run for run in self.finished if suite in run.suites]
        return {run.entry.seed: score for run in runs if (score := run.suites[suite].score(measure))}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Holds the cells of one sweep's folder."""

    label: str  # Unique within the report.
    folder: SweepFolder
    models: list[Cell]  # At every stage.
    findings: list[Finding]
    copy_of: Path | None = None  # The folder in a bucket, if `folder` is a copy of its records.
    public: dict[str, dict[str, UseScore]] = dataclasses.field(default_factory=dict)  # By checkpoint, then by use.
    statistics: str = HOLM  # How its findings get their verdicts: as the folder says, unless the reader asks otherwise.

    @property
    def cells(self) -> list[Cell]:
        """After pretraining."""
        return [cell for cell in self.models if cell.stage == PRETRAIN]

    @property
    def later(self) -> list[Cell]:
        return [cell for cell in self.models if cell.stage != PRETRAIN]

    @property
    def scales(self) -> bool:
        """Its cells differ in size and budget, so they are fitted and not ranked."""
        return any(FLOPS in cell.values for cell in self.models)

    def named(self, name: str) -> list[Cell]:
        """STAGE/CELL is several cells if its seeds were scored on different texts."""
        return [cell for cell in self.models if f"{cell.stage}/{cell.name}" == name]

    def stage(self, name: str) -> StageRecord:
        return self.folder.stage(name)

    def suite(self, name: str) -> SuiteScores | None:
        """Any run's scores, for what all share: the sets, their sizes and chance."""
        return next((run.suites[name] for cell in self.models for run in cell.runs if name in run.suites), None)

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for cell in self.cells for axis in cell.values))


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """Holds the sweeps of one report."""

    sweeps: list[Sweep]
    budgets: tuple[float, ...] = ()  # The FLOPs for which the reader wants the best size.

    @property
    def unscaled(self) -> "Study":
        return Study([sweep for sweep in self.sweeps if not sweep.scales])

    @property
    def cells(self) -> list[Cell]:
        return [cell for sweep in self.sweeps for cell in sweep.cells]

    @property
    def models(self) -> list[Cell]:
        return [cell for sweep in self.sweeps for cell in sweep.models]

    @property
    def runs(self) -> list[Run]:
        return [run for cell in self.models for run in cell.runs]

    @property
    def comparable(self) -> dict[str, list[Cell]]:
        """The cells with a result, by the held-out text that they were scored on."""
        groups = defaultdict(list)
        for cell in self.cells:
            if cell.probe is not None:
                groups[cell.probe].append(cell)
        return dict(groups)

    @property
    def measures(self) -> Sequence[Measure]:
        has_native = any("native" in run.evaluation.get("formats", ()) for cell in self.cells for run in cell.finished)
        return MEASURES if has_native else (BITS, ACCURACY)


@contextlib.contextmanager
def open_study(folders: Sequence[Path | str]) -> Iterator[Study]:
    """Reads sweeps and runs on a disk or in a bucket. Of the latter it fetches only the records and the metrics."""

    def is_record(name: str) -> bool:
        return name.endswith((".json", ".jsonl", ".error.txt")) and "/checkpoints/" not in name

    with contextlib.ExitStack() as stack:
        local = {}
        for path in dict.fromkeys(RunFolder.named(folder).path for folder in folders):
            if not is_single_run(path):
                _open_sweep(path)  # Refuses any other folder before it is listed.
            local[stack.enter_context(downloaded_tree(path, is_record))] = path
        remote = {copy: path for copy, path in local.items() if is_remote(path)}
        sweeps = collect(list(local)).sweeps
        yield Study([dataclasses.replace(sweep, copy_of=remote.get(sweep.folder.path)) for sweep in sweeps])


def _open_sweep(path: Path) -> SweepFolder:
    if not (path / "sweep.json").is_file():
        raise UserError(
            f"{path} has no sweep.json and no run.json. Give a folder that `t5x-like sweep` or `t5x-like train` wrote."
        )
    return SweepFolder.open(path)


def collect(paths: Sequence[Path]) -> Study:
    """Reads sweeps from folders on a disk. The folders of single runs together count as one more."""
    if not paths:
        raise UserError("There is nothing to report on. Give a folder that `t5x-like sweep` or `t5x-like train` wrote.")
    folders = list({path.resolve(): _open_sweep(path) for path in paths if not is_single_run(path)}.values())
    if singles := list(dict.fromkeys(path.resolve() for path in paths if is_single_run(path))):
        folders.append(arrange(singles))
    labels = _first_distinct(
        [folder.name for folder in folders],
        [folder.path.resolve().name for folder in folders],
        [f"{folder.path.resolve().parent.name}/{folder.path.resolve().name}" for folder in folders],
        [f"{folder.name} {number}" for number, folder in enumerate(folders, 1)],
    )
    return Study([_read_sweep(*pair, alone=len(folders) == 1) for pair in zip(folders, labels, strict=True)])


def _first_distinct(*namings: list[str]) -> list[str]:
    return next(names for names in namings if len(set(names)) == len(names))


def _read_sweep(folder: SweepFolder, sweep_label: str, alone: bool) -> Sweep:
    try:
        findings = read_findings(folder.findings)
        check_statistics(folder.statistics)
    except UserError as error:
        raise UserError(f"In the grid of {folder.path}, {error} Then run the sweep command again.") from error
    order = {stage.name: number for number, stage in enumerate(folder.stages)}
    grouped = defaultdict(list)
    with progress(f"Reading {folder.path}", len(folder.entries)) as advance:
        for entry in sorted(folder.entries, key=lambda entry: order.get(entry.stage, len(order))):
            grouped[entry.stage, entry.cell].append(run := _read_run(folder, entry))
            run.reason = words.without_folders(run.reason, folder.path)
            advance()
    _choose_suites([run for runs in grouped.values() for run in runs], folder.suites)

    described = {entry.cell: words.describe(entry.values) or entry.cell for entry in folder.entries}
    labels = dict(zip(described, _first_distinct(list(described.values()), list(described)), strict=True))
    cells = []
    for (stage, name), runs in grouped.items():
        config = next((run.record.config for run in grouped.get((PRETRAIN, name), ()) if run.record), None)
        began = {field: getattr(config, field, None) for field in ("architecture", "objective")}
        # Seeds that were scored on different text must not be averaged, so they become cells of their own.
        probes: list[str | None] = list(dict.fromkeys(run.probe for run in runs if run.probe is not None))
        for probe in probes or [None]:
            text = f" ({words.probe_name(probe)})" if probe and len(probes) > 1 else ""
            label = labels[name] + text + _stage_suffix(stage)
            own = [run for run in runs if not probes or (run.probe or probes[0]) == probe]
            title = label if alone else f"{sweep_label} / {label}"
            cells.append(Cell(sweep_label, name, label, title, probe, own, began))
    public = {name: read_uses(folder.path / "public" / str(n)) for n, name in enumerate(folder.checkpoints)}
    return Sweep(sweep_label, folder, cells, findings, public=public, statistics=folder.statistics)


def _stage_suffix(stage: str) -> str:
    return "" if stage == PRETRAIN else f" → {stage}"


def _choose_suites(runs: Sequence[Run], suites: Sequence[str]) -> None:
    """Keeps each suite on the examples that most runs were scored on (the most of them, in a tie), so runs pair."""
    for name in suites:
        offers = [{x.fingerprint: x for x in reversed(run.evaluations) if x.name == name} for run in runs]
        counts = Counter(fingerprint for offer in offers for fingerprint in offer)
        chosen = max(counts, key=lambda sets: (counts[sets], sum(size for *_, size in sets)), default=())
        for run, offer in zip(runs, offers, strict=True):
            if chosen in offer:
                run.suites[name] = offer[chosen]


def _read_run(sweep: SweepFolder, entry: RunEntry) -> Run:
    """One bad run costs the report only that run."""
    folder, run = sweep.run(entry), Run(entry, RunState.MISSING, "Not started.")
    try:
        if folder.has("run"):
            run.record, run.metrics = folder.record(), folder.metrics()
            if folder.has("example") and not is_damaged(folder.path / "example.json", EXAMPLE_KEYS):
                run.example = folder.read("example")
            done, steps = run.metrics[-1]["step"] if run.metrics else 0, run.record.steps
            run.state, run.reason = RunState.UNFINISHED, f"At step {done:,} of {steps:,}."
        elif refusals := {use: score for use, score in read_uses(folder.path).items() if score.cannot}:
            run.state, run.reason, run.uses = RunState.CANNOT, next(iter(refusals.values())).cannot, refusals
        if failure := failure_of(folder):
            run.state, run.reason = RunState.FAILED, failure.strip().partition("\n")[0]
        elif run.record and folder.is_finished():
            # A task has no held-out text, and a mixture of prompted sets need have none.
            _finish(run, sweep, folder.read(CONTINUATIONS) if folder.has(CONTINUATIONS) else {})
            if folder.has(VALIDATION):
                run.scores = read_task_scores(folder.read(VALIDATION), run.record)
    except UserError as error:
        return Run(entry, RunState.DAMAGED, str(error))
    except MALFORMED as error:
        return Run(entry, RunState.DAMAGED, f"A record in {folder.path} is incomplete ({error!r}).")
    return run


def _finish(run: Run, sweep: SweepFolder, evaluation: dict[str, Any]) -> None:
    scores = read_scores(evaluation) if evaluation else {}
    last = (None, run.record and run.record.steps)
    results = read_results(sweep.run(run.entry)) if sweep.suites else []
    suites = [suite_scores(x) for x in results if x.name in sweep.suites and x.step in last and not x.settings.shots]
    if all(math.isfinite(score.value) for score in scores.values()) and all(suite.finite for suite in suites):
        run.state, run.reason, run.scores, run.evaluations = RunState.FINISHED, "", scores, suites
        run.evaluation, run.probe = evaluation, str(evaluation["probe"]) if evaluation else None
        run.uses = read_uses(sweep.run(run.entry).path)
    else:
        run.state, run.reason = RunState.FAILED, "Its held-out scores are not finite."
