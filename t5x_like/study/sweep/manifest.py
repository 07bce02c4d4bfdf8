"""Keeps a sweep's list of runs true when the same folder is swept again, with other seeds, stages or data."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from t5x_like.errors import UserError
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.stages import EVALUATE
from t5x_like.study.sweep import budgets, claims, lr_search
from t5x_like.study.sweep.agenda import Agenda
from t5x_like.study.sweep.folder import PRETRAIN, RunEntry, RunLength, StageRecord, SweepFolder
from t5x_like.study.sweep.recipes import Recipe
from t5x_like.training import resuming
from t5x_like.training.job import Job


def entry_of(recipe: Recipe, seed: int) -> RunEntry:
    """Returns the entry that lists one seed of a recipe."""
    return RunEntry(recipe.cell, json.loads(json.dumps(recipe.values, default=str)), seed, recipe.stage.name)


def job_of(folder: SweepFolder, recipe: Recipe, seed: int) -> Job:
    """Returns a recipe's job for one seed: from that seed's earlier run, at the cell's rate once that is picked."""
    return job_at(folder, recipe, seed, picked_rate(folder, recipe))


def picked_rate(folder: SweepFolder, recipe: Recipe) -> float | None:
    """Returns the learning rate that trials have picked for a recipe, if any have."""
    trials = folder.trials_of(recipe.cell, recipe.rate_from) if recipe.rate_from else None
    return trials.picked if trials else None


def job_at(folder: SweepFolder, recipe: Recipe, seed: int, rate: float | None) -> Job:
    """Returns a recipe's job for one seed and learning rate. None is the config's own rate."""
    if recipe.job is None:
        raise UserError(recipe.refusal)
    changes: dict[str, object] = {"seed": seed}
    if recipe.parent and recipe.stage.inherits:
        changes["init_from"] = str(folder.run(entry_of(recipe.parent, seed)).path)
    if rate is not None:
        changes["train.learning_rate"] = rate
    return dataclasses.replace(recipe.job, config=recipe.job.config.override(changes)).with_word_rules(
        folder.word_rules
    )


def earlier_sweep(path: Path) -> SweepFolder | None:
    """Opens the sweep that a folder holds, if any, and refuses a run or a store."""
    if RunFolder(path).has("run") or RunFolder(path).has("store"):
        raise UserError(f"{path} is a run or a store, so it was left as it is. Give the sweep a folder of its own.")
    return SweepFolder.open(path) if RunFolder(path).has("sweep") else None


def listing(path: Path, schedule: Agenda, earlier: SweepFolder | None) -> SweepFolder:
    """Lists the runs that are due, and those begun earlier. It refuses a grid that disagrees with the folder."""
    grid = schedule.grid
    entries = [entry_of(recipe, seed) for recipe in schedule.due for seed in grid.seeds]
    stages = [StageRecord(PRETRAIN, description="Pretraining from scratch.")]
    stages += [stage.record for stage in grid.every_stage]
    suites_skipped = schedule.skipped.get(EVALUATE, "")
    if earlier:
        due = {earlier.run(entry) for entry in entries}
        begun = [entry for entry in earlier.entries if earlier.run(entry).has("run")]
        kept = [entry for entry in begun if earlier.run(entry) not in due]
        _check(earlier, schedule, begun, kept)
        entries += kept
        dropped = {entry.stage for entry in kept} - {stage.name for stage in stages}
        stages += [stage for stage in earlier.stages if stage.name in dropped]
        if earlier.suites == tuple(grid.suites) and not earlier.suites_skipped:
            suites_skipped = ""
    ran = {entry.stage for entry in entries}
    stages = [x if x.name in ran else dataclasses.replace(x, skipped=schedule.skipped[x.name]) for x in stages]
    about = grid.name, grid.description, grid.match
    findings = tuple(json.loads(json.dumps(list(grid.findings))))  # As they will be read back.
    suites = tuple(grid.suites), suites_skipped
    lengths = (earlier.lengths if earlier else {}) | {
        f"{x.stage.name}/{x.cell}": RunLength(x.job.config.train.steps, x.job.cost.flops_per_step, x.first_step)
        for x in schedule.due
        if x.job
    }
    tried = tuple(sorted(map(float, grid.learning_rates)))
    named: dict[str, Any] = {
        "uses": tuple(grid.uses),
        "checkpoints": tuple(grid.checkpoints),
        "statistics": grid.statistics,
        "extend_rates": grid.extend_rates,
    }
    rules = (earlier or SweepFolder).word_rules
    return SweepFolder(path, *about, tuple(entries), tuple(stages), *suites, findings, lengths, tried, rules, **named)


def keep(folder: SweepFolder, schedule: Agenda) -> None:
    """Saves a listing, made again if another worker has changed the list since."""

    def save() -> None:
        listing(folder.path, schedule, earlier_sweep(folder.path)).save()

    claims.once(folder.path, "list of runs", lambda: earlier_sweep(folder.path) == folder, save)


def _check(folder: SweepFolder, schedule: Agenda, begun: list[RunEntry], kept: list[RunEntry]) -> None:
    recipes = {(recipe.stage.name, recipe.cell): recipe for recipe in schedule.recipes}
    for recipe in schedule.recipes:
        if recipe.job and (not recipe.parent or recipe.stage.record.finetunes):
            trial = dataclasses.replace(recipe.job, tuning=recipe.tuning)
            lr_search.check_trials(
                folder, recipe.cell, trial, recipe.rates, recipe.stage.name, schedule.grid.extend_rates
            )
    for entry in kept:
        if entry.stage == PRETRAIN and (entry.stage, entry.cell) not in recipes:
            _check_dropped(folder.run(entry), entry, schedule)
    for entry in begun:
        if not (found := recipes.get((entry.stage, entry.cell))) or not found.job or folder.error_file(entry).exists():
            continue
        run, job = folder.run(entry), job_of(folder, found, entry.seed)
        was = run.record().config
        if found.parent and run.saved_steps() and was.init_step != job.config.init_step:
            raise UserError(
                f"The run that {run.path} starts from has another length: init_step was {was.init_step} and is now "
                f"{job.config.init_step}. Restore train.steps, or move each cell's folder {entry.stage} out of the "
                "sweep, and that stage is trained again."
            )
        if not found.lacks_data:
            resuming.check_resumable(run, job)
        if entry in kept and (was.train.steps, was.init_step) != (job.config.train.steps, job.config.init_step):
            raise UserError(
                f"{run.path} has another budget than the grid now gives it, and this sweep would leave it so. "
                "Restore train.steps, include its seed and stage, or choose another folder."
            )


def _check_dropped(run: RunFolder, entry: RunEntry, schedule: Agenda) -> None:
    """A cell that the grid no longer names stays in the report, which puts any gap down to the axes."""
    grid, (first, job) = schedule.grid, next((x, x.job) for x in schedule.recipes if x.job and not x.parent)
    record, axes = run.record(), [*entry.values, *grid.changes(first.values)]
    old = record.config
    changes = resuming.differences(old, job.config, ["seed", *axes, *budgets.fitted_fields(grid)])
    was, now = budgets.total(old.train.steps, record.cost, grid.match), budgets.spent(job, grid.match)
    if budgets.are_matched(grid, axes) and not budgets.agree(was, now):
        changes.append(f"its budget was {was:,} and is now {now:,}")
    if changes:
        raise UserError(
            f"{run.path} would be compared with cells that differ from it outside the axes: {'; '.join(changes)}. "
            "Restore the old values, or choose another folder."
        )
