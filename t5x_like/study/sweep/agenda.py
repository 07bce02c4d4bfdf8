"""Which of a grid's stages one sweep runs, and what they cost."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from t5x_like.errors import UserError
from t5x_like.evaluation.sources import Data, tasks_folder
from t5x_like.evaluation.tasks import is_users_file
from t5x_like.launch.command import Round
from t5x_like.progress import log
from t5x_like.runtime.mesh import make_mesh, mesh_sizes
from t5x_like.study.grid import Grid
from t5x_like.study.stages import EVALUATE, Downstream, chosen
from t5x_like.study.sweep.folder import PRETRAIN
from t5x_like.study.sweep.recipes import Recipe, recipes_of
from t5x_like.study.uses.choosing import with_uses

NO_DATA = "Task data is needed, and the sweep was given none."
NOT_CHOSEN = "The sweep's choice of stages left it out."


@dataclasses.dataclass(frozen=True)
class Agenda:
    """Holds a grid's recipes, and which of its stages this sweep leaves out."""

    grid: Grid
    recipes: list[Recipe]  # Of every stage, skipped or not.
    skipped: dict[str, str]  # Why, by stage. Evaluation counts as one.

    @classmethod
    def of(cls, grid: Grid, overrides: Mapping[str, Any], data: Data, stages: Sequence[str] | None) -> "Agenda":
        if isinstance(stages, str):
            raise UserError(f"`stages=` is {stages!r}. Give a list of names.")
        grid = with_uses(grid)
        tasks_folder(data)  # A wrong path must not wait until after pretraining.
        wanted, recipes, skipped = chosen(grid.every_stage, stages), recipes_of(grid, overrides, data), dict[str, str]()
        users = {recipe.stage.name for recipe in recipes if recipe.lacks_data}
        users |= {stage.name for stage in grid.every_stage if isinstance(stage, Downstream) and stage.set}
        for stage in grid.every_stage:
            if stage.name not in wanted:
                skipped[stage.name] = NOT_CHOSEN
            elif skipped.keys() & stage.record.waits_for or (not data and stage.name in users):
                skipped[stage.name] = NO_DATA
        if grid.suites and not (EVALUATE in wanted and (data or all(map(is_users_file, grid.suites)))):
            skipped[EVALUATE] = NO_DATA if EVALUATE in wanted else NOT_CHOSEN
        if impossible := [name for name in stages or () if name in skipped]:
            raise UserError(
                f"The stage {impossible[0]} needs task data. Give a folder as `data=`, or use `data='hub'`."
            )
        if data and not grid.suites and not users:
            raise UserError(
                "The grid has no suites and no stage on task data, so it has no use for `data=`. Remove it."
            )
        return cls(grid, recipes, skipped)

    @property
    def due(self) -> list[Recipe]:
        return [recipe for recipe in self.recipes if recipe.stage.name not in self.skipped]

    @property
    def evaluates(self) -> bool:
        return bool(self.grid.suites) and EVALUATE not in self.skipped


def dry_run(
    grid: Grid, overrides: Mapping[str, Any] | None = None, *, data: Data = None, stages: Sequence[str] | None = None
) -> dict[str, Any]:
    """Lists what `sweep` would train in an empty folder. A cell's figures are of one run, and the totals of all."""
    return costs(Agenda.of(grid, overrides or {}, data, stages))


def costs(schedule: Agenda) -> dict[str, Any]:
    """Lists the cells that are due, with their costs."""
    grid, cells = schedule.grid, []
    for recipe in schedule.due:
        found: dict[str, Any] = {"stage": recipe.stage.name, "cell": recipe.cell, "values": recipe.values}
        if job := recipe.job:
            # The winning trial is kept as the first seed's run.
            trials, more = len(recipe.rates[1:]), grid.extend_rates if recipe.rates else 0
            steps, cost = job.config.train.steps - recipe.first_step, job.cost
            found |= {"runs": len(grid.seeds) + trials, "parameters": cost.parameters, "steps": steps}
            found |= {"batch_size": job.config.train.batch_size, "tokens": steps * cost.tokens_per_step}
            found |= {"flops": steps * cost.flops_per_step, "possible_trials": more, "refused": None}
        else:
            found |= {"runs": 0, "possible_trials": 0, "refused": recipe.refusal}
        cells.append(found)
    _try_meshes(schedule)
    evaluated = sum(recipe.stage.evaluate for recipe in schedule.due if recipe.job) if schedule.evaluates else 0
    return {
        "cells": cells,
        "seeds": list(grid.seeds),
        "skipped": schedule.skipped,
        "runs": sum(cell["runs"] for cell in cells),
        "evaluations": evaluated * len(grid.seeds),
        **{name: sum(cell["runs"] * cell.get(name, 0) for cell in cells) for name in ("tokens", "flops")},
        # The most that extending the lists of learning rates can add.
        "possible_trials": sum(cell["possible_trials"] for cell in cells),
        "possible_flops": sum(cell["possible_trials"] * cell.get("flops", 0) for cell in cells),
    }


def _try_meshes(schedule: Agenda) -> None:
    """A dry run may be of a sweep that is meant for other devices, so only a mesh that suits none is refused."""
    for mesh in dict.fromkeys(recipe.job.config.mesh for recipe in schedule.due if recipe.job):
        mesh_sizes(mesh, sys.maxsize, 1)
        try:
            make_mesh(mesh)
        except UserError as error:
            log.warning(f"On this machine the sweep would be refused. {error}")


def rounds(
    grid: Grid, overrides: Mapping[str, Any] | None = None, *, data: Data = None, stages: Sequence[str] | None = None
) -> list[Round]:
    """Splits a sweep into rounds: pretraining, then the stages that start from it, then those that start from them."""
    schedule, depths = Agenda.of(grid, overrides or {}, data, stages), {PRETRAIN: 0}
    for stage in schedule.grid.every_stage:
        if stage.name not in schedule.skipped:
            depths[stage.name] = max(depths[name] for name in stage.record.waits_for) + 1
    found = []
    for depth in range(max(depths.values()) + 1):
        names = [name for name in depths if depths[name] <= depth] + [EVALUATE] * schedule.evaluates
        due = [recipe for recipe in schedule.due if depths[recipe.stage.name] == depth]
        found.append(Round(names, sum(max(len(grid.seeds), len(recipe.rates)) for recipe in due)))
    return found
