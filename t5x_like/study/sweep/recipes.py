"""From a grid to a recipe for each stage of each cell, with budgets matched and nothing trained or written."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from t5x_like.config.data import DataConfig
from t5x_like.config.loading import load_config
from t5x_like.config.run import Config
from t5x_like.config.user_code import load_modules
from t5x_like.data.loader import open_data_source
from t5x_like.data.sources import DataSource
from t5x_like.errors import UserError
from t5x_like.evaluation.sources import Data, tasks_folder
from t5x_like.finetuning.tuning import Tuning
from t5x_like.planning.dummy_data import DummyDataSource
from t5x_like.progress import log, warn_once
from t5x_like.study.grid import Grid, cell_name
from t5x_like.study.scaling import FLOPS, Scaling
from t5x_like.study.stages import Branch, Budget, Downstream, Stage
from t5x_like.study.sweep import budgets
from t5x_like.study.sweep.folder import PRETRAIN
from t5x_like.training.branching import branch_step
from t5x_like.training.job import Job
from t5x_like.training.resolving import resolve
from t5x_like.training.schedules import decay_start, same_rates
from t5x_like.training.start import resume_offsets

_RATE = "train.learning_rate"
OpenData = Callable[[DataConfig, tuple[str, ...]], DataSource]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One stage of one cell, for any seed."""

    cell: str
    values: dict[str, Any]  # The cell's, in pretraining.
    stage: Stage
    parent: "Recipe | None" = None
    job: Job | None = None
    refusal: str = ""  # Why it has no job.
    examples: int = 0  # The batch size as it was given, which an adaptation's rows are counted from again.
    budget: int = 0  # Of pretraining. Later stages take a share of it.
    picked_rate: bool = False  # Whether it trains at the rate that its cell's trials of pretraining pick.
    rates: tuple[float, ...] = ()  # That it tries first, if it has trials of its own.
    tuning: Tuning | None = None  # What those are judged on, for a task.
    first_step: int = 0  # Of a branch: the steps that it takes over from pretraining.

    @property
    def rate_from(self) -> str:
        """The stage whose trials pick its learning rate, if any do. That may be its own."""
        if self.rates:
            return self.stage.name
        return self.stage.record.rate_from or (PRETRAIN if self.picked_rate else "")

    @property
    def lacks_data(self) -> bool:
        return self.job is not None and isinstance(self.job.loader.data_source, DummyDataSource)


def recipes_of(grid: Grid, overrides: Mapping[str, Any], data: Data = None) -> list[Recipe]:
    """Makes each stage's recipes. `overrides` apply to every cell, and to later stages that leave the field alone.

    Without `data`, a downstream task that lies there has no recipes.
    """
    open_data = functools.cache(_open_data)
    recipes = _some_can_train(_pretraining(grid, overrides, open_data), "")
    rates = tuple(sorted(map(float, grid.learning_rates)))
    recipes = [dataclasses.replace(x, rates=rates, picked_rate=bool(rates)) for x in recipes]
    lengths = {stage.name: _branch_lengths(recipes, stage) for stage in grid.every_stage if isinstance(stage, Branch)}
    recipes = [_saving_for_branches(x, [at[x.cell] for at in lengths.values() if x.cell in at]) for x in recipes]
    for stage in grid.every_stage:
        parents = {recipe.cell: recipe for recipe in recipes if recipe.stage.name == stage.after}
        cells = stage.select(list(parents))
        if isinstance(stage, Downstream) and stage.set:
            if not data:
                continue
            stage = _located(stage, data)
        if isinstance(stage, Branch):
            recipes += [_branch(parents[cell], stage, lengths[stage.name].get(cell, 0)) for cell in cells]
            continue
        if picker := stage.record.rate_from:
            tuned = [recipe.cell for recipe in recipes if recipe.stage.name == picker]
            if tuned and (others := [cell for cell in cells if cell not in tuned]):
                raise UserError(
                    f"The stage {stage.name} takes its learning rates from {picker}, which has no {others[0]}. "
                    "Add that cell there, or leave it out here."
                )
        later = [_later(parents[cell], stage, grid, open_data) for cell in cells]
        recipes += _some_can_train(later, f"In the stage {stage.name}: ")
    return recipes


def _located(stage: Downstream, data: Data) -> Downstream:
    """With the paths of its files in place of the names of its splits."""
    if (folder := tasks_folder(data)) is None:
        raise UserError(f"The stage {stage.name} reads files, and not {data}. Give `data=` a folder with {stage.set}.")

    def file_of(split: str) -> str:
        pattern = f"{split}.*"
        if len(files := sorted((folder / stage.set).glob(pattern))) != 1:
            raise UserError(
                f"The stage {stage.name} needs one file {pattern} in {folder / stage.set}, and found {len(files)}. "
                "Keep one there: JSONL, CSV or TSV."
            )
        return str(files[0])

    task = {**stage.task, **{field: file_of(stage.task.get(field, field)) for field in ("train", "validation")}}
    return dataclasses.replace(stage, task=task, tuning=stage.tuning and file_of(stage.tuning))


def _open_data(data: DataConfig, imports: tuple[str, ...]) -> DataSource:
    load_modules(imports)
    return open_data_source(data)


def _some_can_train(recipes: list[Recipe], place: str) -> list[Recipe]:
    """A mistake that every cell of a stage meets stops the sweep at once."""
    blamed = [recipe for recipe in recipes if recipe.parent is None or recipe.parent.job]
    if blamed and not any(recipe.job for recipe in blamed):
        raise UserError(place + blamed[0].refusal)
    return recipes


def _pretraining(grid: Grid, overrides: Mapping[str, Any], open_data: OpenData) -> list[Recipe]:
    cells = grid.cell_values()
    axes = {field for values in cells for field in grid.changes(values)}
    if grid.learning_rates and _RATE in axes:
        raise UserError(f"The grid has both learning_rates to pick from and an axis {_RATE}. Keep one.")
    varied = {*axes, "seed", *([_RATE] if grid.learning_rates else [])}
    if fixed := [field for field in overrides if field in varied]:
        remedy = "Use `seeds=`" if fixed[0] == "seed" else "Edit the grid"
        raise UserError(f"The grid varies {fixed[0]}, so an override cannot fix it. {remedy}.")

    def job_of(config: Config) -> Job:
        return resolve(config, open_data(config.data, config.imports))

    if grid.scaling:
        grid.scaling.check_open((), list(overrides))
        return [_scaled(grid, grid.scaling, values, overrides, job_of) for values in cells]
    recipes, first, firsts = [], None, dict[int, Job]()
    size = functools.partial(budgets.size_of, grid=grid)
    for named in cells:
        recipe = Recipe(cell_name(named), named, Stage(PRETRAIN))
        values = grid.changes(named)
        try:
            config = load_config(grid.config, {**grid.overrides, **overrides, **values})
            job = budgets.with_rows(job_of(config), values, job_of)
            if first and grid.match in budgets.SIZE_UNITS:
                job = budgets.with_size(job, size(first), values, job_of, size)
                _compare(recipe, budgets.SIZE_UNITS[grid.match], size(job), size(first))
        except UserError as error:
            recipes.append(dataclasses.replace(recipe, refusal=str(error)))
            continue
        first = first or job
        budget = budgets.spent(job if "train.steps" in values else first, grid.match)
        job = budgets.with_steps(job, budget, grid.match, job_of)
        # An axis of steps leaves nothing to adjust, but cells that share a value of it should still cost the same.
        peer = firsts.setdefault(job.config.train.steps, job) if "train.steps" in values else first
        found, wanted = (budgets.spent(each, grid.match) for each in (job, peer))
        _compare(recipe, "FLOPs" if grid.match == "flops" else "tokens", found, wanted)
        recipes.append(dataclasses.replace(recipe, job=job, examples=config.train.batch_size, budget=budget))
    return recipes


def _scaled(
    grid: Grid, scaling: Scaling, values: dict[str, Any], overrides: Mapping[str, Any], job_of: budgets.JobOf
) -> Recipe:
    """The cell's own FLOPs set its steps, and those its warm-up and learning rate."""
    recipe = Recipe(cell_name(values), values, Stage(PRETRAIN))
    try:
        config = load_config(grid.config, {**grid.overrides, **overrides, **grid.changes(scaling.changes(values))})
        job = budgets.with_rows(job_of(config), grid.changes(values), job_of)
    except UserError as error:
        return dataclasses.replace(recipe, refusal=str(error))
    if (steps := round(values[FLOPS] / job.cost.flops_per_step)) < 1:
        cause = f"One step costs {job.cost.flops_per_step:.3g} FLOPs, and the budget is {values[FLOPS]:g}. Raise it."
        return dataclasses.replace(recipe, refusal=cause)
    job = job_of(job.config.override(scaling.schedule(steps, config.train.steps, config.train.learning_rate)))
    return dataclasses.replace(recipe, job=job, examples=config.train.batch_size, budget=budgets.spent(job, "flops"))


def _compare(recipe: Recipe, unit: str, found: int, wanted: int) -> None:
    if not budgets.agree(found, wanted):
        log.warning(f"{recipe.cell} has {found / wanted:.0%} of the first cell's {unit}, and can come no nearer.")


def _branch_lengths(pretraining: Sequence[Recipe], stage: Branch) -> dict[str, int]:
    """Gives the steps of a branch, for each of its cells that can train."""
    jobs = {recipe.cell: recipe.job for recipe in pretraining if recipe.job}

    def share(cell: str) -> float:
        if isinstance(stage, Budget) and stage.match:
            return budgets.spent(next(iter(jobs.values())), stage.match) / budgets.spent(jobs[cell], stage.match)
        return stage.share_of(cell)

    cells = [cell for cell in stage.select([recipe.cell for recipe in pretraining]) if cell in jobs]
    return {cell: max(round(share(cell) * jobs[cell].config.train.steps), 1) for cell in cells}


def _leaves_at(job: Job, steps: int) -> int:
    """Gives the step at which a branch of so many steps leaves pretraining."""
    return branch_step(job.config.train, steps, resume_offsets(job)["steps"])


def _saving_for_branches(recipe: Recipe, lengths: Sequence[int]) -> Recipe:
    if not (lengths and (job := recipe.job)):
        return recipe
    train, before = job.config.train, resume_offsets(job)["steps"]
    if not (decay_start(train, before) or same_rates(train, 2 * train.steps, train.steps, before)):
        warn_once(
            "The learning rate falls from the warm-up on, so each branch trains nearly all of its own steps. To share "
            "them, set train.schedule=wsd, with more steps than its warm-up and its decay take."
        )
    steps = {*job.config.checkpoint.milestones, *(_leaves_at(job, length) for length in lengths)} - {0}
    config = job.config.override({"checkpoint.milestones": tuple(sorted(steps))})
    return dataclasses.replace(recipe, job=dataclasses.replace(job, config=config))


def _branch(parent: Recipe, stage: Branch, steps: int) -> Recipe:
    """Its config is that of an unbroken run of its length."""
    recipe = dataclasses.replace(parent, stage=stage, parent=parent, rates=())
    if (job := parent.job) is None:
        return recipe
    if resume_offsets(job)["steps"] + steps <= job.config.train.warmup_steps:
        warn_once(f"The {steps:,} steps of {stage.name} end in the warm-up, with no decay. Lower train.warmup_steps.")
    config = job.config.override({"train.steps": steps, "checkpoint.milestones": ()})
    return dataclasses.replace(recipe, job=dataclasses.replace(job, config=config), first_step=_leaves_at(job, steps))


def _later(parent: Recipe, stage: Stage, grid: Grid, open_data: OpenData) -> Recipe:
    changes, share = stage.changes(parent.cell), stage.share_of(parent.cell)
    picked, rates = parent.picked_rate and _RATE not in changes, stage.record.learning_rates
    recipe = dataclasses.replace(
        parent, stage=stage, parent=parent, job=None, picked_rate=picked, rates=rates, first_step=0
    )
    if (start := parent.job) is None:
        return dataclasses.replace(recipe, refusal=parent.refusal)

    own_data = bool({"data.path", "data.task"} & set(changes))
    # The mixture is for the first finetuning. One that follows it keeps the store, if that was the grid's own.
    on_mixture = stage.kind == "finetune" and not own_data and (parent.stage.kind != "finetune" or parent.lacks_data)

    def job_of(config: Config) -> Job:
        if stage.kind == "downstream":
            return resolve(config, start=start)
        if not on_mixture:
            return resolve(config, open_data(config.data, config.imports), start)
        if config.architecture == "encoder":
            raise UserError("An encoder cannot write the answers of prompted sets. Leave its cell out of this stage.")
        # The rows of a multitask mixture have a known size before there is any task data.
        return resolve(config, DummyDataSource(start.loader.data_source.tokenizer, pairs=True), start)

    origin = {"init_from": f"{parent.cell}/{parent.stage.name}", "init_step": start.config.train.steps}
    origin |= {"train.batch_size": parent.examples} | ({"data.path": "", "data.task": ""} if own_data else {})
    try:
        config = start.config.override(origin | changes)
        job = budgets.with_rows(job_of(config), grid.changes(parent.values), job_of)
        if isinstance(stage, Downstream) and job.task and rates:
            recipe = dataclasses.replace(recipe, tuning=Tuning.of(job.task.task, stage.tuning, stage.metrics[0]))
    except UserError as error:
        return dataclasses.replace(recipe, refusal=str(error))
    if "train.steps" not in changes and job.config.finetune.epochs is None:
        job = budgets.with_steps(job, share * parent.budget, grid.match, job_of)
    if not stage.inherits:  # It has taken the model's shape and the tokenizer, and takes no weights.
        job = dataclasses.replace(job, config=job.config.override({"init_from": "", "init_step": None}))
    return dataclasses.replace(recipe, job=job, examples=config.train.batch_size)
