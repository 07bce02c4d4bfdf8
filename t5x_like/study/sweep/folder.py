"""A sweep is a folder of runs, with a list of what should be in it."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from t5x_like.config import schema
from t5x_like.errors import UserError
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.storage.records import write_record
from t5x_like.study.sweep.origin import origin
from t5x_like.study.sweep.rate_trials import RateTrials as RateTrials
from t5x_like.study.sweep.rate_trials import TrialScore, search
from t5x_like.study.sweep.reading import FORMAT_VERSION as FORMAT_VERSION
from t5x_like.study.sweep.reading import read_as, read_if_sound
from t5x_like.vocabulary import WORD_RULES

PRETRAIN = "pretrain"
TRIALS = "rates"  # Its folder lies beside those of the stages.
EVALUATED = "evaluation/.swept"  # A run's record of the suites that a sweep has scored it on.
Kind = Literal["pretrain", "adapt", "finetune", "downstream"]


def error_file(run: RunFolder) -> Path:
    """Exists while the last attempt at a sweep's run is one that failed. The first line is the cause."""
    return run.path.parent / f"{run.path.name}.error.txt"


def score_file(trial: RunFolder) -> Path:
    """Returns the path of a trial's score. It lies beside the trial, which is moved away if it wins."""
    return trial.path.parent / f"{trial.path.name}.score.json"


def failure_of(run: RunFolder) -> str:
    """Returns the text of a run's last failure, or nothing."""
    try:
        return error_file(run).read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return ""


@dataclasses.dataclass(frozen=True)
class RunEntry:
    """One seed of one cell, at one stage. A later stage's own architecture and objective are in its run's config."""

    cell: str  # A name that is safe in a path.
    values: dict[str, Any]  # Config field (dotted) to this cell's value in pretraining, for each axis of the grid.
    seed: int
    stage: str = PRETRAIN


@dataclasses.dataclass(frozen=True)
class Reference:
    """Scores from elsewhere, such as a column of a paper's table, for the report to print beside a task's."""

    title: str
    scores: Mapping[str, float]  # By the cell's name.
    lower_is_better: bool = False

    @property
    def sign(self) -> int:
        return 1 if self.lower_is_better else -1


@dataclasses.dataclass(frozen=True)
class StageRecord:
    """Holds what a sweep's folder says of one stage."""

    name: str
    after: str = ""  # The stage whose runs it starts from. Pretraining has none.
    kind: Kind = "pretrain"
    description: str = ""
    skipped: str = ""  # Why it did not run. A skipped stage has no entries.
    evaluate: bool = True  # Whether its runs are scored on the suites.
    metrics: tuple[str, ...] = ()  # This and the next: of a downstream task.
    reference: Reference | None = None
    title: str = ""  # Of a downstream task, if that is not its name.
    control_of: str = ""  # The downstream stage that this one repeats from random weights.
    share: float | None = None  # Of the whole budget, if its runs are pretraining's, finished early.
    learning_rates: tuple[float, ...] = ()  # That each cell tries in finetuning.
    rate_from: str = ""  # The stage whose picks it takes instead.
    match: str = ""  # Tokens or flops, if its runs are pretraining's, finished at the first cell's budget of those.

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "StageRecord":
        reference = Reference(**record["reference"]) if record.get("reference") else None
        lists: dict[str, Any] = {name: tuple(record.get(name, ())) for name in ("metrics", "learning_rates")}
        return dataclasses.replace(cls(**record), reference=reference, **lists)

    @property
    def finetunes(self) -> bool:
        return self.kind in ("finetune", "downstream")

    @property
    def is_other_budget(self) -> bool:
        """Whether its runs are those of every cell's pretraining, finished at another budget."""
        return self.share is not None or bool(self.match)

    @property
    def waits_for(self) -> list[str]:
        """The stages whose runs must come first."""
        return [name for name in (self.after, self.rate_from) if name]


@dataclasses.dataclass(frozen=True)
class RunLength:
    """Of a run that may not have begun."""

    steps: int
    flops_per_step: int
    first_step: int = 0  # Of a branch: the steps that it takes over from pretraining.


@dataclasses.dataclass(frozen=True)
class SweepFolder:
    """Finds, reads and writes the files of one sweep."""

    path: Path
    name: str
    description: str
    match: str  # What the cells' budgets are matched on: tokens, flops, parameters or inference.
    entries: tuple[RunEntry, ...]
    stages: tuple[StageRecord, ...] = (StageRecord(PRETRAIN),)  # Each comes later than the one it starts from.
    suites: tuple[str, ...] = ()  # Their results lie in each run's evaluation/ folder.
    suites_skipped: str = ""  # Why they were not evaluated.
    findings: tuple[dict[str, Any], ...] = ()  # The grid's, as it gave them.
    lengths: dict[str, RunLength] = dataclasses.field(default_factory=dict)  # By STAGE/CELL.
    learning_rates: tuple[float, ...] = ()  # That each cell tries.
    word_rules: int = WORD_RULES  # The version that it began with, so that all of its runs share one.
    uses: tuple[str, ...] = ()  # The grid's. Each downstream stage is one more. Their scores lie in each run's uses/.
    checkpoints: tuple[str, ...] = ()  # Public models. The scores of number N lie in public/N/uses/.
    statistics: str = "bonferroni"  # The grid's. A sweep that does not say had no other.
    extend_rates: int = 0  # How many rates a cell may try beyond those listed.

    @classmethod
    def open(cls, path: Path) -> "SweepFolder":
        if not (path / "sweep.json").is_file():
            raise UserError(f"{path} has no sweep.json. Give a folder that `t5x-like sweep` wrote.")
        remedy = "Restore it from a copy, or delete it and run the same sweep command again, which keeps every run."
        return read_as(path / "sweep.json", functools.partial(cls._from_dict, path), remedy)

    @classmethod
    def _from_dict(cls, path: Path, record: dict[str, Any]) -> "SweepFolder":
        lengths = {name: schema.build(RunLength, x, "lengths.") for name, x in record.get("lengths", {}).items()}
        needed = {key: record[key] for key in ("name", "description", "match", "entries")}
        others = {field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record}
        found = schema.build(cls, {"word_rules": 1} | others | needed | {"path": path})
        return dataclasses.replace(found, stages=found.stages or cls.stages, lengths=lengths)

    def save(self) -> None:
        record = dataclasses.asdict(self)
        del record["path"]  # The folder may be moved.
        if (now := origin()) not in (earlier := self.origins()):
            write_record(self.path / "origins.json", {"origins": [*earlier, now]}, FORMAT_VERSION)
        write_record(self.path / "sweep.json", record, FORMAT_VERSION)

    def origins(self) -> list[dict[str, Any]]:
        """What each command that changed the list of runs was run with. Older folders have none."""
        return read_if_sound(self.path / "origins.json", _whole_origins, "Its list of commands is lost.") or []

    def run(self, entry: RunEntry) -> RunFolder:
        return RunFolder(self._home(entry.cell, entry.stage) / f"seed-{entry.seed}")

    def _home(self, cell: str, stage: str) -> Path:
        return self.path / cell if stage == PRETRAIN else self.path / cell / stage

    def trial(self, entry: RunEntry, rate: float) -> RunFolder:
        return RunFolder(self._home(entry.cell, entry.stage) / TRIALS / str(rate) / f"seed-{entry.seed}")

    def stage(self, name: str) -> StageRecord:
        return next((stage for stage in self.stages if stage.name == name), StageRecord(name))

    def is_repeat(self, stage: StageRecord) -> bool:
        """Says whether a stage does another's work again, from random weights or at another budget."""
        return bool(stage.control_of) or stage.is_other_budget or self.stage(stage.after).is_other_budget

    def error_file(self, entry: RunEntry) -> Path:
        return error_file(self.run(entry))

    def overlap(self) -> dict[str, Any] | None:
        """What `evaluation.overlap.overlap` returned for the corpus and the suites' sets, if the check ran."""
        return self._overlap_record().get("overlap")

    def overlap_checked(self) -> dict[str, Any] | None:
        return self._overlap_record().get("checked")

    def overlap_skipped(self) -> str:
        """Why the corpus was not searched."""
        return self._overlap_record().get("skipped", "")

    def _overlap_record(self) -> dict[str, Any]:
        if not (file := self.path / "overlap.json").is_file():
            return {}
        remedy = "The same sweep command searches the corpus again."
        return read_if_sound(file, _whole_overlap, remedy) or {"skipped": f"overlap.json is damaged. {remedy}"}

    def rates_of(self, stage: str) -> tuple[float, ...]:
        """The learning rates that each cell of a stage tries first."""
        return self.learning_rates if stage == PRETRAIN else self.stage(stage).learning_rates

    def scores_so_far(self, entry: RunEntry) -> dict[float, TrialScore | None]:
        """The rates that a cell is known to need trials of, on the entry's seed. One that has no score yet has None."""

        def score_at(rate: float) -> TrialScore | None:
            file = score_file(self.trial(entry, rate))
            return read_if_sound(file, TrialScore.from_dict, "The trial is scored again.")

        return search(self.rates_of(entry.stage), self.extend_rates, score_at)

    def trials_of(self, cell: str, stage: str = PRETRAIN) -> RateTrials | None:
        if not (file := self._home(cell, stage) / "rates.json").is_file():
            return None
        found = read_if_sound(file, functools.partial(schema.build, RateTrials), "The trials' own scores are used.")
        return found or self._trials_again(cell, stage)

    def _trials_again(self, cell: str, stage: str) -> RateTrials:
        home = self._home(cell, stage)
        remedy = f"So is {home / 'rates.json'}. Restore either from a copy, or delete that file's folder."

        def score_at(rate: float) -> TrialScore:
            if not (files := sorted((home / TRIALS / str(rate)).glob("*.score.json"))):
                raise UserError(f"The score of the trial of the learning rate {rate:g} is lost. {remedy}")
            return read_as(files[0], TrialScore.from_dict, remedy)

        found = search(self.rates_of(stage), self.extend_rates, score_at)
        return RateTrials.best_of({rate: score for rate, score in found.items() if score})

    def rate_trials(self, stage: str = PRETRAIN) -> dict[str, RateTrials]:
        """By cell. Empty unless the stage picks learning rates."""
        cells = dict.fromkeys(entry.cell for entry in self.entries)
        return {cell: found for cell in cells if (found := self.trials_of(cell, stage))}

    def save_overlap(self, overlap: dict[str, Any] | None, checked: dict[str, Any], skipped: str = "") -> None:
        """`checked` says what was compared, so that the check is repeated only when that changes."""
        record = {"overlap": overlap, "checked": checked, "skipped": skipped}
        write_record(self.path / "overlap.json", record, FORMAT_VERSION)

    def save_rate_trials(self, cell: str, trials: RateTrials, stage: str = PRETRAIN) -> None:
        write_record(self._home(cell, stage) / "rates.json", dataclasses.asdict(trials), FORMAT_VERSION)


def _whole_origins(record: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"command": list(map(str, x["command"])), "commit": str(x["commit"]), "processor": str(x["processor"])}
        for x in record["origins"]
    ]


def _whole_overlap(record: dict[str, Any]) -> dict[str, Any]:
    """Reads all that a report will, so that a part that is lacking shows here."""
    if found := record["overlap"]:
        counts = ("examples", "overlapping")
        sets = {name: x | {key: int(x[key]) for key in counts} for name, x in found["sets"].items()}
        found = found | {"n": int(found["n"]), "unit": str(found["unit"]), "sets": sets}
    return record | {"overlap": found or None, "checked": dict(record.get("checked") or {})}
