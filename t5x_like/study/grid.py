"""A grid: which configs to compare, over which seeds and stages, and what their budgets have in common."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from t5x_like.config.loading import call_user_file, shipped
from t5x_like.errors import UserError, unknown
from t5x_like.evaluation.limits import Limit, check_limit
from t5x_like.study.findings import check_statistics, read_findings
from t5x_like.study.scaling import FLOPS, Scaling
from t5x_like.study.stages import BRANCH_MATCHES, Branch, Budget, Stage, check_chain, check_rates

MATCHES = ("tokens", "flops", "parameters", "inference")
MAX_RUNS = 10_000
MAX_EXTRA_RATES = 10


@dataclasses.dataclass(frozen=True)
class Grid:
    """Describes a comparison: every combination of the axes' values is a cell, which is trained once for each seed.

    An axis is a dotted config field with its values, or a tuple of fields that move together with a tuple for each
    value, in which `...` leaves a field as it is. `exclude` drops the cells that have all the values of one of its
    mappings. The first cell sets the budget.

    Example:
        t5x_like.Grid({"model.mixer": ["full", "mamba"], "train.learning_rate": [0.01, 0.03]}, seeds=[0, 1, 2])
    """

    axes: Mapping[str | tuple[str, ...], Sequence[Any]]
    config: str = "tiny"
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For every cell.
    exclude: Sequence[Mapping[str, Any]] = ()
    seeds: Sequence[int] = (0, 1, 2)
    match: Literal["tokens", "flops", "parameters", "inference"] = "tokens"
    learning_rates: Sequence[float] = ()  # Each cell pretrains with the one that does best on held-out text.
    stages: Sequence[Stage] = ()  # What follows pretraining.
    suites: Sequence[str] = ()  # Or single tasks. Every run is evaluated on them when there is task data.
    limit: Limit = None  # Examples of each evaluation set. As a mapping, it gives each suite its own.
    findings: Sequence[Mapping[str, Any]] = ()  # Claims for the report to test, as plain JSON.
    description: str = ""
    name: str = "grid"
    scaling: Scaling | None = None  # Trains every cell at several sizes and FLOP budgets.
    # For an axis that is no config field, what each value changes: {"corpus": {"web": {"data.path": "store"}, ...}}.
    variants: Mapping[str, Mapping[str, Mapping[str, Any]]] = dataclasses.field(default_factory=dict)

    uses: Sequence[str] = ()  # What every pretrained model is scored on, for the report to recommend a cell for each.
    checkpoints: Sequence[str] = ()  # Public models to score on the uses, beside the cells.

    budgets: Sequence[float] = ()  # Shares of the budget, at each of which every run also gives a finished model.
    extend_rates: int = 0  # How many more learning rates a cell may try, while its best is at the edge of the list.

    statistics: Literal["holm", "bonferroni"] = "holm"  # How the verdicts on findings are kept to their error rate.

    request: tuple[int, int] = (96, 32)  # The tokens in and out whose cost match="inference" makes equal.

    also_match: Literal["tokens", "flops"] | None = None  # Every run also gives a model with the first cell's of these.

    def __post_init__(self) -> None:
        for field in ("axes", "overrides", "variants"):
            if not isinstance(values := getattr(self, field), Mapping):
                raise UserError(f"The grid's {field} is {values!r}. Give a dict whose keys are config fields.")
        if not isinstance(self.config, str | Path):
            raise UserError(
                f"The grid's config is a {type(self.config).__name__}. Give a shipped name, a file or a run, and put "
                "your changes in `overrides`."
            )
        if not isinstance(self.exclude, Sequence) or not all(isinstance(rule, Mapping) for rule in self.exclude):
            raise UserError(f"The grid's exclude is {self.exclude!r}. Give a list of dicts.")
        if "seed" in self.overrides:
            raise UserError("The seed is not an override. List the seeds in the grid's `seeds`.")
        for field, kind in (("seeds", int), ("learning_rates", int | float), ("stages", Stage), ("suites", str)):
            values = getattr(self, field)
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise UserError(f"The grid's {field} is {values!r}. Give a list.")
            if wrong := [value for value in values if not isinstance(value, kind)]:
                raise UserError(f"The grid's {field} cannot hold {wrong[0]!r}. See docs/sweeps.md.")
            if len({getattr(value, "name", value) for value in values}) < len(values):
                raise UserError(f"The grid's {field} has one entry twice. Remove the repeat.")
        if not self.seeds or not all(0 <= seed < 2**31 for seed in self.seeds):
            raise UserError(f"The seeds are {list(self.seeds)}. Give at least one, each from 0 to {2**31 - 1}.")
        self._check_rates()
        self._check_budgets()
        self._check_variants()
        if self.match not in MATCHES:
            raise unknown("budget to match", str(self.match), MATCHES)
        check_limit(self.limit, "The grid's", self.suites)
        if self.scaling is not None and not isinstance(self.scaling, Scaling):
            raise UserError(f"The grid's scaling is {self.scaling!r}. Give a t5x_like.Scaling.")
        if self.scaling and self.match != "flops":
            raise UserError("A grid with scaling has budgets in FLOPs. Give it match='flops'.")
        check_chain(self.every_stage)
        read_findings(self.findings)
        check_statistics(self.statistics)
        try:
            json.dumps(list(self.findings))
        except (TypeError, ValueError) as error:
            raise UserError(f"The grid's findings must be plain JSON: {error}.") from error

    def _check_rates(self) -> None:
        check_rates(self.learning_rates, "The grid's learning_rates")
        if type(self.extend_rates) is not int or not 0 <= self.extend_rates <= MAX_EXTRA_RATES:
            raise UserError(
                f"The grid's extend_rates is {self.extend_rates!r}. Give a whole number from 0 to {MAX_EXTRA_RATES}."
            )
        lists = [self.learning_rates, *(stage.record.learning_rates for stage in self.stages)]
        has_none = not any(lists) and not self.uses  # A use may bring a tuned stage of its own.
        if self.extend_rates and (has_none or 1 in map(len, lists)):
            raise UserError(
                "extend_rates continues a list of learning_rates by the ratio of the two at its edge. Give each list "
                "at least two rates, or set extend_rates to 0."
            )

    def _check_budgets(self) -> None:
        shares, request = self.budgets, self.request
        if not isinstance(shares, Sequence) or not all(isinstance(x, float) and 0.001 <= x < 1 for x in shares):
            raise UserError(
                f"The grid's budgets are {shares!r}. Give a list of shares from 0.001 to under 1, such as (0.25, 0.5)."
            )
        if len(set(shares)) < len(shares):
            raise UserError("The grid's budgets have one entry twice. Remove the repeat.")
        if self.also_match not in (None, *BRANCH_MATCHES):
            raise unknown("second budget to match", str(self.also_match), BRANCH_MATCHES)
        if self.scaling and (shares or self.also_match or any(isinstance(x, Branch) for x in self.stages)):
            raise UserError("A grid with scaling has its budgets there. Remove the grid's own `budgets` and branches.")
        if not (isinstance(request, Sequence) and len(request) == 2 and all(type(x) is int and x > 0 for x in request)):
            raise UserError(f"The grid's request is {request!r}. Give the tokens in and out, such as (96, 32).")

    def _check_variants(self) -> None:
        axes = [field for axis in self.axes for field in (axis if isinstance(axis, tuple) else (axis,))]
        for axis, variants in self.variants.items():
            if axis not in axes:
                raise UserError(f"The grid has variants of {axis!r}, which is not an axis. Add it to `axes`.")
            if not isinstance(variants, Mapping) or not all(
                isinstance(changes, Mapping) and all(isinstance(field, str) for field in changes)
                for changes in variants.values()
            ):
                raise UserError(
                    f"The variants of {axis} are {variants!r}. Give a dict from each value to its config changes, "
                    "as in {'web': {'data.path': 'store'}}."
                )
            if any("seed" in changes for changes in variants.values()):
                raise UserError(f"A variant of {axis} sets the seed. List the seeds in the grid's `seeds`.")

    @property
    def every_stage(self) -> list[Stage]:
        """What follows pretraining: the grid's stages, and those that their fields ask for."""
        branches = [Budget.at(share) for share in sorted(self.budgets)]
        branches += [Budget.equal(self.also_match)] if self.also_match else []
        return [*branches, *(each for stage in self.stages for each in (stage, *stage.controls))]

    def changes(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the config changes that a cell's values stand for."""
        changes: dict[str, Any] = {}
        for axis, value in values.items():
            if axis in self.variants and value not in list(self.variants[axis]):
                raise unknown(f"variant of {axis}", str(value), list(map(str, self.variants[axis])))
            own = self.variants[axis][value] if axis in self.variants else {axis: value}
            if clashes := [field for field in own if changes.get(field, own[field]) != own[field]]:
                raise UserError(f"Two axes give {cell_name(values)} different values of {clashes[0]}. Keep it in one.")
            changes |= own
        return changes

    def cell_names(self) -> list[str]:
        return [cell_name(values) for values in self.cell_values()]

    def cell_values(self) -> list[dict[str, Any]]:
        choices, runs, seen = [], len(self.seeds), set[str]()
        for axis, values in self.axes.items():
            fields = axis if isinstance(axis, tuple) else (axis,)
            if not all(isinstance(field, str) for field in fields):
                raise UserError(f"An axis is named {axis!r}. Name it after a config field, or a tuple of them.")
            if twice := seen.intersection(fields):
                raise UserError(f"{twice.pop()} is in two axes of the grid. Keep it in one.")
            seen.update(fields)
            if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                raise UserError(f"The axis {axis} is {values!r}. Give it a list of values.")
            rows = [(value,) if isinstance(axis, str) else value for value in values]
            if any(not isinstance(row, tuple | list) or len(row) != len(fields) for row in rows):
                raise UserError(f"The linked axis {axis} needs {len(fields)} values in each of its entries.")
            choices.append([{k: v for k, v in zip(fields, row, strict=True) if v is not ...} for row in rows])
            runs *= len(rows)
        if self.scaling:
            self.scaling.check_open(sorted(seen), ())
            choices.append(self.scaling.points())
            runs *= len(choices[-1])
        if runs > MAX_RUNS:
            raise UserError(f"The grid has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
        cells = [{k: v for part in parts for k, v in part.items()} for parts in itertools.product(*choices)]
        if "seed" in seen:
            raise UserError("The seed is not an axis. List the seeds in the grid's `seeds`.")

        def hits(rule: Mapping[str, Any], cell: dict[str, Any]) -> bool:
            return all(field in cell and cell[field] == value for field, value in rule.items())

        for rule in self.exclude:
            if not any(hits(rule, cell) for cell in cells):
                raise UserError(f"The exclusion {dict(rule)} matches no cell. Check its fields and values.")
        if not (cells := [cell for cell in cells if not any(hits(rule, cell) for rule in self.exclude)]):
            raise UserError("The exclusions leave no cell. Remove one.")
        if len({cell_name(cell) for cell in cells}) < len(cells):
            raise UserError("The grid lists a cell twice. Remove the repeated value.")
        return cells


def load_grid(name: str | Path) -> Grid:
    """Reads a shipped name such as "wang2022" or "wang2022:cpu", or a Python file with `get_grid()`."""
    known = {path.parent.name: path for path in shipped("experiments").glob("*/grid.py")}
    if not isinstance(grid := call_user_file(str(name), "grid", known), Grid):
        raise UserError(f"get_grid() of {name} must return a t5x_like.Grid, not {type(grid).__name__}.")
    return dataclasses.replace(grid, name=Path(name).stem) if grid.name == Grid.name else grid


def changed_grid(grid: Grid | str | Path, config: str | None, seeds: Sequence[int] | None, limit: int | None) -> Grid:
    """Returns a grid, or loads one, with whichever of these are given in the place of its own."""
    if not isinstance(grid, Grid | str | Path):
        raise UserError(f"The grid is a {type(grid).__name__}. Give a t5x_like.Grid, a grid's file or a shipped name.")
    found = grid if isinstance(grid, Grid) else load_grid(grid)
    if config:
        found = dataclasses.replace(found, config=config, overrides={}, description="")
    return dataclasses.replace(found, seeds=found.seeds if seeds is None else seeds, limit=limit or found.limit)


def cell_name(values: Mapping[str, Any]) -> str:
    """Names a cell so that it is safe in a path, and the same whatever other cells the grid has."""
    plain = ("architecture", "objective")
    values = {
        field: f"{value:g}" if field == FLOPS and isinstance(value, float) else value for field, value in values.items()
    }
    parts = [str(value) if field in plain else f"{field.split('.')[-1]}={value}" for field, value in values.items()]
    name = "-".join(parts) or "base"
    lowered = name.replace("True", "t").replace("False", "f").replace("None", "n")
    if re.fullmatch(r"[a-z0-9][a-z0-9_.=+-]{0,119}", lowered):
        return name
    stem = re.sub(r"[^A-Za-z0-9_=-]+", "_", name)[:100].lstrip("-")
    return f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
