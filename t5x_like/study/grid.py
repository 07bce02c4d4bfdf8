"""A grid: which configs to compare, over which seeds, and what their budgets have in common."""

import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from t5x_like.data.config import DataConfig
from t5x_like.data.loader import open_supply
from t5x_like.data.supply import Supply
from t5x_like.data.user_code import load_module
from t5x_like.errors import UserError, unknown
from t5x_like.runtime.config import Config, call_user_file, load_config, shipped
from t5x_like.training.job import Job

MATCHES = ("tokens", "flops", "parameters")
MAX_RUNS = 10_000


@dataclasses.dataclass(frozen=True)
class Grid:
    """Every combination of the axes' values is a cell.

    An axis is a dotted config field with its values, or a tuple of fields that move together with a tuple for each
    value. `exclude` drops the cells that have all the values of one of its mappings. The first cell sets the budget.
    """

    axes: Mapping[str | tuple[str, ...], Sequence[Any]]
    config: str = "tiny"
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For every cell.
    exclude: Sequence[Mapping[str, Any]] = ()
    seeds: Sequence[int] = (0, 1, 2)
    match: Literal["tokens", "flops", "parameters"] = "tokens"
    description: str = ""
    name: str = "grid"

    def cell_values(self) -> list[dict[str, Any]]:
        choices, runs = [], len(self.seeds)
        for axis, values in self.axes.items():
            fields = (axis,) if isinstance(axis, str) else axis
            if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                raise UserError(f"The axis {axis} is {values!r}. Give it a list of values.")
            rows = [(value,) if isinstance(axis, str) else value for value in values]
            if any(not isinstance(row, tuple | list) or len(row) != len(fields) for row in rows):
                raise UserError(f"The linked axis {axis} needs {len(fields)} values in each of its entries.")
            choices.append([dict(zip(fields, row, strict=True)) for row in rows])
            runs *= len(rows)
        if runs > MAX_RUNS:
            raise UserError(f"The grid has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
        cells = [{k: v for part in parts for k, v in part.items()} for parts in itertools.product(*choices)]
        if "seed" in cells[0]:
            raise UserError("The seed is not an axis. List the seeds in the grid's `seeds`.")

        def hits(rule: Mapping[str, Any], cell: dict[str, Any]) -> bool:
            return all(field in cell and cell[field] == value for field, value in rule.items())

        for rule in self.exclude:
            if not any(hits(rule, cell) for cell in cells):
                raise UserError(f"The exclusion {dict(rule)} matches no cell. Check its fields and values.")
        if not (cells := [cell for cell in cells if not any(hits(rule, cell) for rule in self.exclude)]):
            raise UserError("The exclusions leave no cell. Remove one.")
        return cells


class Cell(NamedTuple):
    name: str
    values: dict[str, Any]
    job: Job | None
    refusal: str = ""  # Why it has no job.


def load_grid(name: str | Path) -> Grid:
    """Reads a shipped name such as "wang2022" or "wang2022:cpu", or a Python file with `get_grid()`."""
    known = {path.parent.name: path for path in shipped("experiments").glob("*/grid.py")}
    if not isinstance(grid := call_user_file(str(name), "grid", known), Grid):
        raise UserError(f"get_grid() of {name} must return a t5x_like.Grid, not {type(grid).__name__}.")
    return dataclasses.replace(grid, name=Path(name).stem) if grid.name == Grid.name else grid


def cell_name(values: Mapping[str, Any]) -> str:
    """Safe in a path, and the same whatever other cells the grid has."""
    plain = ("architecture", "objective")
    parts = [str(value) if field in plain else f"{field.split('.')[-1]}={value}" for field, value in values.items()]
    name = "-".join(parts) or "base"
    if re.fullmatch(
        r"[a-z0-9][a-z0-9_.=+-]{0,119}", name.replace("True", "t").replace("False", "f").replace("None", "n")
    ):
        return name
    return (
        re.sub(r"[^A-Za-z0-9_=-]+", "_", name)[:100].lstrip("-") + "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
    )


def expand(grid: Grid, overrides: Mapping[str, Any]) -> list[Cell]:
    """The cells, with their budgets matched. `overrides` apply to all of them."""
    if grid.match not in MATCHES:
        raise unknown("budget to match", grid.match, MATCHES)
    all_values = grid.cell_values()
    if fixed := [field for field in overrides if field in all_values[0] or field == "seed"]:
        raise UserError(
            f"The grid varies {fixed[0]}, so --config.{fixed[0]} cannot fix it. Edit the grid, or use --seeds."
        )
    if len({cell_name(values) for values in all_values}) < len(all_values):
        raise UserError("The grid lists a cell twice. Remove the repeated value.")
    base, supply_of = {**grid.overrides, **overrides}, functools.cache(_supply)

    cells: list[Cell] = []
    for values in all_values:
        try:
            config = load_config(grid.config, base | values)
            job = Job.of(config, supply_of(config.data, config.imports))
            first = next((cell.job for cell in cells if cell.job), job)
            cells.append(Cell(cell_name(values), values, _matched(job, config, first, grid.match, values)))
        except UserError as error:
            cells.append(Cell(cell_name(values), values, None, str(error)))
    if not any(cell.job for cell in cells):
        raise UserError(cells[0].refusal)
    return cells


def _supply(data: DataConfig, imports: tuple[str, ...]) -> Supply:
    for name in imports:
        load_module(name)
    return open_supply(data)


def _matched(job: Job, config: Config, first: Job, match: str, values: Mapping[str, Any]) -> Job:
    """Gives a job the first cell's budget, by changing only fields that are not axes."""

    def changed(**fields: Any) -> Job:
        return Job.of(config.override(changes | fields), job.loader.supply)

    changes: dict[str, Any] = {}
    if "train.steps" in values:
        return job  # The budget is what this grid varies.
    # An encoder-decoder's prefix LM row holds two examples. Half the rows keep steps and schedule alike.
    rows, rest = divmod(config.train.batch_size, job.loader.examples_per_row)
    if not rest and "train.batch_size" not in values:
        changes["train.batch_size"] = rows
    if match == "parameters":
        changes |= _depth(lambda fields: changed(**fields).cost.non_embedding_parameters, job, first, values)
    per_step = "flops_per_step" if match == "flops" else "tokens_per_step"
    budget = first.config.train.steps * getattr(first.cost, per_step)
    return changed(**{"train.steps": max(round(budget / getattr(changed().cost, per_step)), 1)})


def _depth(count: Callable[[dict[str, int]], int], job: Job, first: Job, values: Mapping[str, Any]) -> dict[str, int]:
    """The layers that come nearest the first cell's parameters, then the feed-forward size that closes the gap."""
    target, fields = first.cost.non_embedding_parameters, {}
    if job.cost.non_embedding_parameters == target:
        return {}
    for field, value in (("model.layers", job.config.model.layers), ("model.mlp_size", job.config.model.mlp_size)):
        if field not in values:
            here, step = count(fields | {field: value}), 1 if field == "model.layers" else 8
            slope = count(fields | {field: value + step}) - here  # The count is linear in both.
            fields[field] = max(value + step * round((target - here) / slope), step)
    return fields
