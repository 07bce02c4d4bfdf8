"""What a grid can do with its models after pretraining."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from t5x_like.config.model import RUN_TIME_FIELDS
from t5x_like.config.run import Config
from t5x_like.errors import UserError, unknown
from t5x_like.evaluation.limits import Limit, check_limit
from t5x_like.study.sweep.folder import PRETRAIN, TRIALS, Kind, Reference, StageRecord

EVALUATE = "evaluate"
BRANCH_MATCHES = {"tokens": "tokens", "flops": "FLOPs"}
_EXTRA = "finetune.extra_metrics"
_SET_ASIDE = 0.1  # Of a training file, to tune on.
_SET_BY_THE_SWEEP = ("seed", "init_from", "init_step")


@dataclasses.dataclass(frozen=True)
class Stage:
    """More training of the runs of the stage `after`, with their config but for the changes given here.

    `cells` are names or patterns such as "*-span_corruption". As a mapping, it gives each its own changes.
    `share` is the budget, as a share of pretraining's. As a mapping, it gives each name or pattern its own.
    """

    name: str
    _: dataclasses.KW_ONLY
    share: float | Mapping[str, float] = 1.0
    after: str = PRETRAIN
    cells: Sequence[str] | Mapping[str, Mapping[str, Any]] = ("*",)
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For all of its cells.
    evaluate: bool = True  # On the grid's suites.
    description: str = ""

    kind: ClassVar[Kind] = "pretrain"
    defaults: ClassVar[Mapping[str, Any]] = {}
    inherits: ClassVar[bool] = True  # Whether its runs take the last weights of the earlier stage's.

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", self.name):
            raise UserError(f"A stage is named {self.name!r}. Use lower-case letters, digits and underscores.")
        if isinstance(self.cells, str) or not self.cells:
            raise UserError(f"The cells of the stage {self.name} are {self.cells!r}. Give a list of names.")
        if not all(_is_finite(share) and share > 0 for share in self._shares.values()):
            raise UserError(f"The share of the stage {self.name} is {self.share!r}. It must be a number above 0.")
        if not all(isinstance(changes, Mapping) for changes in (self.overrides, *self._cells.values())):
            raise UserError(f"Give the overrides of the stage {self.name} as dicts whose keys are config fields.")
        for field in (field for changes in (self.overrides, *self._cells.values()) for field in changes):
            shapes = field.startswith("model.") and field.removeprefix("model.") not in RUN_TIME_FIELDS
            if shapes or field in _SET_BY_THE_SWEEP:
                raise UserError(f"The stage {self.name} takes {field} from the run that it starts from. Remove it.")

    @property
    def _cells(self) -> Mapping[str, Mapping[str, Any]]:
        return self.cells if isinstance(self.cells, Mapping) else {pattern: {} for pattern in self.cells}

    @property
    def _shares(self) -> Mapping[str, float]:
        return self.share if isinstance(self.share, Mapping) else {"*": self.share}

    @property
    def record(self) -> StageRecord:
        return StageRecord(self.name, self.after, self.kind, self.description, evaluate=self.evaluate)

    @property
    def controls(self) -> list["Stage"]:
        """The stages that come with this one, to be compared with it."""
        return []

    def select(self, cells: Sequence[str]) -> list[str]:
        """Those of the earlier stage's `cells` that go on to this one."""
        for pattern in (*self._cells, *self._shares):
            if not fnmatch.filter(cells, pattern):
                raise UserError(f"In the stage {self.name}: {unknown(f'cell of {self.after}', pattern, cells)}")
        return [cell for cell in cells if _matching(self._cells, cell)]

    def changes(self, cell: str) -> dict[str, Any]:
        # Milestones count a run's own steps, so those of the run before would fall in the wrong places.
        changes = {"checkpoint.milestones": (), **self.defaults, **self.overrides}
        for pattern in _matching(self._cells, cell):
            changes |= self._cells[pattern]
        # The options of the run before belong to its own objective and schedule.
        return {f"{field}_args": {} for field in ("objective", "train.schedule") if field in changes} | changes

    def share_of(self, cell: str) -> float:
        if not (patterns := _matching(self._shares, cell)):
            raise UserError(f"The stage {self.name} has no share for {cell}. Add one, or '*' for all the others.")
        return self._shares[patterns[0]]


class Adapt(Stage):
    """Pretrains further, under another mask or objective or the same. The optimizer, schedule and data carry on."""

    kind = "adapt"
    defaults: ClassVar = {"train.carry_state": True}


class Branch(Stage):
    """Finishes pretraining at `share` of its steps, from the last checkpoint that the two lengths have in common.

    Example:
        t5x_like.Branch("early", share=0.9, cells=["*-span_corruption"], evaluate=False)
    """

    inherits = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.after != PRETRAIN or self.overrides or any(self._cells.values()):
            raise UserError(
                f"The branch {self.name} is pretraining at another length. Remove its `after` and its overrides, or "
                "make it an Adapt stage."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget(Branch):
    """A branch of every cell, at which the report ranks them again. A grid's `budgets` and `also_match` give these."""

    match: str = ""  # What each cell gets as much of as the first one has, in the place of a share.

    @classmethod
    def at(cls, share: float) -> "Budget":
        percent = f"{100 * share:g}"
        description = f"Pretraining, finished at {percent}% of the budget."
        return cls(f"budget_{percent.replace('.', '_')}", share=share, description=description)

    @classmethod
    def equal(cls, match: str) -> "Budget":
        description = f"Pretraining, finished at the first cell's {BRANCH_MATCHES[match]}."
        return cls(f"equal_{match}", match=match, description=description)

    @property
    def record(self) -> StageRecord:
        return dataclasses.replace(super().record, share=None if self.match else self._shares["*"], match=self.match)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Finetuning(Stage):
    """Trains with a fresh optimizer, at a learning rate that each cell may pick."""

    learning_rates: Sequence[float] = ()  # Each cell finetunes with the one that does best on examples set aside.
    rate_from: str = ""  # An earlier stage with learning_rates, whose pick for the same cell this one takes.

    defaults: ClassVar = {
        "model.dropout": 0.1,
        "train.learning_rate": 0.001,
        "train.schedule": "constant",
        "train.warmup_steps": 0,
        "train.carry_state": False,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rates(self.learning_rates, f"The learning_rates of the stage {self.name}")
        is_fixed = any("train.learning_rate" in changes for changes in (self.overrides, *self._cells.values()))
        ways = {"learning_rates": self.learning_rates, "rate_from": self.rate_from, "train.learning_rate": is_fixed}
        if len(given := [way for way, value in ways.items() if value]) > 1:
            raise UserError(f"The stage {self.name} has both {given[0]} and {given[1]}. Keep one.")

    @property
    def _is_tuned(self) -> bool:
        return bool(self.learning_rates or self.rate_from)

    @property
    def record(self) -> StageRecord:
        rates = tuple(sorted(map(float, self.learning_rates)))
        return dataclasses.replace(super().record, learning_rates=rates, rate_from=self.rate_from)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finetune(_Finetuning):
    """Finetunes on many prompted sets at once, with the recipe of Wang et al. 2022 and a fresh optimizer."""

    share: float | Mapping[str, float] = 10_000 * 1_310_720 / (131_072 * 1_282_048)  # 13B tokens after 168B.
    sets: Sequence[str] | None = None  # None is every set of T0's mixture that the task data has.
    limit: Limit = None  # Examples of each set. As a mapping, it gives each name or pattern its own.
    allow_held_out: bool = False  # Train on sets that the grid's suites hold out.

    kind: ClassVar = "finetune"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_limit(self.limit, f"In the stage {self.name}, the")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Downstream(_Finetuning):
    """Finetunes on one task, which the report compares the cells on. `task` holds the config's `finetune` fields.

    With `set`, the task's files lie in that folder of the sweep's task data, and `train` and `validation` name splits.
    """

    task: Mapping[str, Any]
    set: str = ""
    metrics: Sequence[str] = ("loss",)  # For the report, which ranks the cells on the first.
    reference: Reference | None = None
    share: float | Mapping[str, float] = 0.1
    evaluate: bool = False
    tuning: str = ""  # A file of examples to pick the rate on. By default they are set aside from the training file.
    scratch: Sequence[str] = ()  # Cells, or patterns, that are also finetuned from random weights, as a control.
    title: str = ""  # The use's name in the report, if the stage's own cannot spell it.

    kind: ClassVar = "downstream"
    defaults: ClassVar = {**_Finetuning.defaults, "train.dropout_off": 0.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        needed = ["kind"] if self.set else ["kind", "train", "validation"]
        if lacking := [name for name in needed if not (isinstance(self.task, Mapping) and self.task.get(name))]:
            raise UserError(f"The task of the stage {self.name} has no '{lacking[0]}'. See docs/sweeps.md.")
        if isinstance(self.metrics, str) or not self.metrics or not all(isinstance(x, str) for x in self.metrics):
            raise UserError(f"The metrics of the stage {self.name} are {self.metrics!r}. Give a list of names.")
        if self.reference is not None:
            scores = self.reference.scores if isinstance(self.reference, Reference) else None
            if not isinstance(scores, Mapping) or not all(_is_finite(score) for score in scores.values()):
                raise UserError(f"Give the stage {self.name} a t5x_like.Reference, with a number for each cell's name.")
        for field in ("tuning", "title"):
            if not isinstance(value := getattr(self, field), str):
                raise UserError(f"The {field} of the stage {self.name} is {value!r}. Give a string.")
        if self.tuning and not self._is_tuned:
            raise UserError(f"The stage {self.name} has `tuning` examples and nothing to tune. Give it learning_rates.")
        patterns = self.scratch
        if isinstance(patterns, str) or not isinstance(patterns, Sequence) or {*map(type, patterns)} - {str}:
            raise UserError(f"The scratch of the stage {self.name} is {patterns!r}. Give a list of cells' names.")

    @property
    def controls(self) -> list[Stage]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields |= {"name": f"{self.name}_scratch", "reference": None, "control_of": self.name}
        fields |= {"description": f"The stage {self.name} from random weights, as a control."}
        return [Control(**fields)] if self.scratch else []

    @property
    def record(self) -> StageRecord:
        metrics = tuple(self.metrics)
        return dataclasses.replace(super().record, metrics=metrics, reference=self.reference, title=self.title)

    def select(self, cells: Sequence[str]) -> list[str]:
        for name in self.reference.scores if self.reference else ():
            if name not in cells:
                raise UserError(f"In the reference of the stage {self.name}: {unknown('cell', name, cells)}")
        return super().select(cells)

    def changes(self, cell: str) -> dict[str, Any]:
        changes = {f"finetune.{field}": value for field, value in self.task.items()} | super().changes(cell)
        if self._is_tuned:  # The other seeds are measured as the winning trial is: once, at the end.
            changes.setdefault("heldout.every", 0)
        if self._is_tuned and not self.tuning:
            changes.setdefault("finetune.set_aside", _SET_ASIDE)
        others = Config().override({_EXTRA: changes.get(_EXTRA, ())}).finetune.extra_metrics
        return changes | {_EXTRA: tuple(dict.fromkeys([*(x for x in self.metrics if x != "loss"), *others]))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Control(Downstream):
    """Repeats a downstream stage from random weights, for its `scratch` cells. That shows what pretraining added."""

    control_of: str

    inherits: ClassVar = False

    @property
    def controls(self) -> list[Stage]:
        return []

    @property
    def record(self) -> StageRecord:
        return dataclasses.replace(super().record, control_of=self.control_of)

    def select(self, cells: Sequence[str]) -> list[str]:
        cells = super().select(cells)
        for pattern in self.scratch:
            if not fnmatch.filter(cells, pattern):
                raise UserError(f"In the scratch of the stage {self.control_of}: {unknown('cell', pattern, cells)}")
        return [cell for cell in cells if _matching(self.scratch, cell)]


def check_rates(rates: Sequence[float], name: str) -> None:
    """Refuses anything but a list of different learning rates."""
    if isinstance(rates, str) or not isinstance(rates, Sequence):
        raise UserError(f"{name} are {rates!r}. Give a list.")
    if not all(_is_finite(rate) and rate > 0 for rate in rates):
        raise UserError(f"{name} are {list(rates)}. Each must be above 0, and a finite number.")
    if len(set(rates)) < len(rates):
        raise UserError(f"{name} have one entry twice. Remove the repeat.")


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _matching(patterns: Iterable[str], cell: str) -> list[str]:
    return [pattern for pattern in patterns if fnmatch.fnmatchcase(cell, pattern)]


def check_chain(stages: Sequence[Stage]) -> None:
    """Refuses stages that cannot follow one another."""
    earlier, tuned = {PRETRAIN: Stage.kind}, list[str]()
    for stage in stages:
        if stage.name in (EVALUATE, TRIALS, *earlier):
            raise UserError(f"The name '{stage.name}' is taken. Give the stage another.")
        if stage.after not in earlier:
            raise UserError(f"In the stage {stage.name}: {unknown('earlier stage', stage.after, earlier)}")
        if stage.kind == "adapt" and earlier[stage.after] == "finetune":
            raise UserError(f"The stage {stage.name} cannot carry on pretraining after finetuning. Put it before.")
        if earlier[stage.after] == "downstream":
            raise UserError(f"The stage {stage.name} cannot follow a downstream task. Start it where that one starts.")
        if (picker := stage.record.rate_from) and picker not in tuned:
            cause = unknown("earlier stage with learning_rates", picker, tuned)
            raise UserError(f"In the rate_from of the stage {stage.name}: {cause}")
        earlier[stage.name] = stage.kind
        tuned += [stage.name] if stage.record.learning_rates else []


def chosen(stages: Sequence[Stage], names: Sequence[str] | None) -> set[str]:
    """Returns `names`, the stages that they wait for, and their controls. None is all of them."""
    known = [PRETRAIN, *(stage.name for stage in stages), EVALUATE]
    found = {PRETRAIN, *(known if names is None else names)}
    for name in names or ():
        if name not in known:
            raise unknown("stage", name, known)
    for stage in reversed(stages):
        if stage.name in found:
            found.update(stage.record.waits_for)
    return found | {stage.name for stage in stages if stage.record.control_of in found}
