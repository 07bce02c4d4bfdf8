"""Collects what the sweep folders hold: runs, grouped into cells."""

import dataclasses
import enum
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from t5x_like.errors import UserError
from t5x_like.study.report import words
from t5x_like.study.report.measures import ACCURACY, BITS, MEASURES, Measure, Score, read_scores
from t5x_like.study.statistics import Estimate, estimate
from t5x_like.study.sweep_folder import Entry, SweepFolder


class State(enum.StrEnum):
    FINISHED = "finished"
    UNFINISHED = "unfinished"
    FAILED = "failed"
    DAMAGED = "damaged"
    MISSING = "missing"


@dataclasses.dataclass
class Run:
    entry: Entry
    state: State
    reason: str = ""  # Why it has no result.
    record: dict[str, Any] = dataclasses.field(default_factory=dict)  # run.json
    example: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    evaluation: dict[str, Any] = dataclasses.field(default_factory=dict)  # This and the rest: finished runs only.
    probe: str | None = None
    scores: dict[Measure, Score] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Cell:
    """The seeds of one configuration. Those that finished were scored on the same held-out text."""

    sweep: str
    name: str
    label: str  # Unique within the sweep.
    title: str  # Unique within the report.
    probe: str | None  # None until a seed finishes.
    runs: list[Run]

    @property
    def values(self) -> dict[str, Any]:
        return self.runs[0].entry.values

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.state is State.FINISHED]

    @property
    def record(self) -> dict[str, Any]:
        """One seed's run.json, or nothing if none has started."""
        return next((run.record for run in self.finished + self.runs if run.record), {})

    @property
    def budget(self) -> dict[str, float]:
        """What one whole run costs, under the names that a sweep can match on."""
        cost, steps = self.record["cost"], self.record["config"]["train"]["steps"]
        tokens, flops = steps * cost["tokens_per_step"], steps * cost["flops_per_step"]
        return {"parameters": cost["parameters"], "tokens": tokens, "flops": flops}

    def estimate(self, measure: Measure) -> Estimate:
        return estimate([run.scores[measure].value for run in self.finished])


@dataclasses.dataclass(frozen=True)
class Sweep:
    label: str  # Unique within the report.
    folder: SweepFolder
    cells: list[Cell]

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for cell in self.cells for axis in cell.values))


@dataclasses.dataclass(frozen=True)
class Study:
    sweeps: list[Sweep]

    @property
    def cells(self) -> list[Cell]:
        return [cell for sweep in self.sweeps for cell in sweep.cells]

    @property
    def runs(self) -> list[Run]:
        return [run for cell in self.cells for run in cell.runs]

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
        has_native = any("native" in run.evaluation["formats"] for run in self.runs if run.evaluation)
        return MEASURES if has_native else (BITS, ACCURACY)


def collect(paths: Sequence[Path]) -> Study:
    if not paths:
        raise UserError("There is nothing to report on. Give a folder that `t5x-like sweep` wrote.")
    folders = list({path.resolve(): SweepFolder.open(path) for path in paths}.values())
    labels = _first_distinct(
        [folder.name for folder in folders],
        [folder.path.resolve().name for folder in folders],
        [str(folder.path) for folder in folders],
    )
    return Study([_read_sweep(*pair, alone=len(folders) == 1) for pair in zip(folders, labels, strict=True)])


def _first_distinct(*namings: list[str]) -> list[str]:
    return next(names for names in namings if len(set(names)) == len(names))


def _read_sweep(folder: SweepFolder, sweep_label: str, alone: bool) -> Sweep:
    by_name = defaultdict(list)
    for entry in folder.entries:
        by_name[entry.cell].append(_read_run(folder, entry))
    labels = _first_distinct(
        [words.describe(runs[0].entry.values) or name for name, runs in by_name.items()], list(by_name)
    )
    cells = []
    for (name, runs), common in zip(by_name.items(), labels, strict=True):
        # Seeds that were scored on different text must not be averaged, so they become cells of their own.
        probes = list(dict.fromkeys(run.probe for run in runs if run.probe is not None))
        for probe in probes or [None]:
            label = f"{common} ({words.probe_name(probe)})" if probe and len(probes) > 1 else common
            own = [run for run in runs if not probes or (run.probe or probes[0]) == probe]
            cells.append(Cell(sweep_label, name, label, label if alone else f"{sweep_label} / {label}", probe, own))
    return Sweep(sweep_label, folder, cells)


def _read_run(sweep: SweepFolder, entry: Entry) -> Run:
    """One bad run costs the report only that run."""
    folder, error_file = sweep.run(entry), sweep.error_file(entry)
    run = Run(entry, State.MISSING, "Not started.")
    try:
        if folder.has("run"):
            run.record, run.metrics = folder.read("run"), folder.metrics()
            run.example = folder.read("example") if folder.has("example") else {}
            done, steps = run.metrics[-1]["step"] if run.metrics else 0, run.record["config"]["train"]["steps"]
            run.state, run.reason = State.UNFINISHED, f"At step {done:,} of {steps:,}."
        if error_file.is_file():
            cause = error_file.read_text(encoding="utf-8", errors="replace").strip().partition("\n")[0]
            run.state, run.reason = State.FAILED, cause
        elif run.record and folder.has("evaluation/continuation"):
            evaluation = folder.read("evaluation/continuation")
            scores = read_scores(evaluation)
            if all(math.isfinite(score.value) for score in scores.values()):
                run.state, run.reason = State.FINISHED, ""
                run.evaluation, run.probe, run.scores = evaluation, str(evaluation["probe"]), scores
            else:
                run.state, run.reason = State.FAILED, "Its held-out scores are not finite."
    except UserError as error:
        return Run(entry, State.DAMAGED, str(error))
    except (KeyError, TypeError, ValueError) as error:
        return Run(entry, State.DAMAGED, f"A record in {folder.path} is incomplete ({error!r}).")
    return run
