"""Runs every stage, cell and seed of a grid. Any number of processes may work on one folder at once."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

from t5x_like.config.stored_code import PortableCode
from t5x_like.errors import UserError
from t5x_like.evaluation.continuation import CHOICES, make_probe
from t5x_like.evaluation.sources import Data
from t5x_like.progress import each_message_once, log
from t5x_like.runtime import hosts
from t5x_like.runtime.mesh import make_mesh
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.grid import Grid, changed_grid
from t5x_like.study.probes.scoring import check_data
from t5x_like.study.sweep import agenda, lr_search, manifest, task_data
from t5x_like.study.sweep.agenda import Agenda
from t5x_like.study.sweep.folder import SweepFolder
from t5x_like.study.sweep.pool import Pool
from t5x_like.study.sweep.pool_size import check_workers, worker_count
from t5x_like.study.sweep.use_items import check_checkpoints, with_scoring
from t5x_like.study.sweep.work_items import Training, Trial, WorkItem, work_items_of
from t5x_like.study.sweep.worker import Worker
from t5x_like.study.uses.gaps import Gaps
from t5x_like.study.uses.record import INFILLING


class Outcome(NamedTuple):
    """How many runs a sweep trained or found finished, and why any failed or were skipped."""

    trained: int
    already_finished: int  # Earlier, or by other workers.
    failed: dict[str, str]  # Run folder to cause.
    skipped: dict[str, str]  # Stage to cause.


class SweepOptions(TypedDict, total=False):
    """The options of `sweep` that a dry run takes too."""

    config: str | None
    seeds: Sequence[int] | None
    limit: int | None
    data: Data
    stages: Sequence[str] | None


@overload
def sweep(
    grid: Grid | str | Path,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    setup_only: bool = False,
    wait: bool = True,
    overlap_check: bool = True,
    dry_run: Literal[False] = False,
    pool: Pool | None = None,
    **options: Unpack[SweepOptions],
) -> Outcome: ...
@overload
def sweep(
    grid: Grid | str | Path,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    dry_run: Literal[True],
    **options: Unpack[SweepOptions],
) -> dict[str, Any]: ...
def sweep(
    grid: Grid | str | Path,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    config: str | None = None,
    seeds: Sequence[int] | None = None,
    limit: int | None = None,
    data: Data = None,
    stages: Sequence[str] | None = None,
    workers: int | None = None,
    setup_only: bool = False,
    wait: bool = True,
    overlap_check: bool = True,
    dry_run: bool = False,
    pool: Pool | None = None,
) -> Outcome | dict[str, Any]:
    """Trains and evaluates every stage, cell and seed of a grid that `out` still lacks.

    A run that fails is recorded, and the others go on.

    Args:
        grid: A `Grid`, a grid's file, or a shipped name such as "wang2022:cpu".
        out: The sweep's folder.
        overrides: Config fields to change in every cell, by their dotted names.
        config: A base config, in the place of the grid's own config and sizes.
        seeds: In the place of the grid's.
        limit: Examples of each evaluation set, in the place of the grid's.
        data: A folder of task data, "hub" or "tfds". Without it, the stages that need some are skipped.
        stages: Only these, and those that they need. Evaluation on suites is the stage "evaluate".
        workers: How many processes share the runs on this machine's CPU. By default this process does them all.
        setup_only: Stops before the first run, with mixtures stored, suites checked and runs listed.
        wait: False returns as soon as other workers hold all that is left.
        overlap_check: False does not search the corpus for the suites' examples (contamination).
        dry_run: Returns the cells and their costs, and writes nothing. It refuses what `out`, if given, would.
        pool: Workers that the caller has made, in the place of `workers`.

    Example:
        grid = t5x_like.Grid({"model.mixer": ["full", "window"]}, overrides={"data.path": "store"})
        t5x_like.sweep(grid, "study")
    """
    asked, grid = grid, changed_grid(grid, config, seeds, limit)
    if dry_run:
        schedule = Agenda.of(grid, overrides or {}, data, stages)
        if out is not None:
            _check(schedule)
            earlier = manifest.earlier_sweep(path := RunFolder.named(out).path)
            manifest.listing(path, task_data.with_mixtures(schedule, data, path, store=False), earlier)
        return agenda.costs(schedule)
    if out is None:
        raise UserError("A sweep needs a folder. Name one with `out=`.")
    if workers is not None and workers < 1:
        raise UserError(f"`workers=` is {workers}. It must be at least 1.")
    schedule, path = Agenda.of(grid, overrides or {}, data, stages), RunFolder.named(out).path
    _check(schedule)
    if pool is None and workers and workers > 1 and not setup_only:
        own = SweepOptions(config=config, seeds=seeds, limit=limit, data=data, stages=stages)
        work = functools.partial(sweep, asked, out, overrides, wait=wait, overlap_check=overlap_check, **own)
        entries = (entry for recipe in schedule.due if recipe.job for entry in recipe.job.entries)
        pool = Pool(functools.partial(PortableCode.of(entries).call, work), workers)
    if not setup_only:  # Which may be done on a machine without the devices.
        _check_meshes(schedule)
        check_workers(pool.workers if pool else None)
    check_checkpoints(path, manifest.earlier_sweep(path), tuple(grid.checkpoints))
    with each_message_once():
        if without_data := [name for name, cause in schedule.skipped.items() if cause == agenda.NO_DATA]:
            log.warning(
                f"These stages need task data, and are skipped: {', '.join(without_data)}. To add them, now or later, "
                "give a folder as `data=`, or use `data='hub'`."
            )
        schedule = task_data.with_mixtures(schedule, data, path)
        for recipe in schedule.due:
            if recipe.job and recipe.rates:
                lr_search.check_can_be_judged(recipe.job, recipe.stage.name)
        folder = manifest.listing(path, schedule, manifest.earlier_sweep(path))
        stamp = task_data.check_suites(schedule, data, folder, overlap_check) if schedule.evaluates else ""
        manifest.keep(folder, schedule)
        if setup_only:
            return Outcome(0, 0, {}, schedule.skipped)

        def keep_listed(unit: WorkItem) -> None:
            """A worker with other seeds or stages lists only those of this one's runs that have begun."""
            if unit.entry not in SweepFolder.open(path).entries:
                manifest.keep(folder, schedule)

        units = with_scoring(work_items_of(folder, schedule, data, stamp), folder, grid.seeds[0])
        worker = Worker(units, keep_listed, wait)
        by_pool = 0
        if pool and hosts.count() == 1 and (count := worker_count(pool.workers, worker.left())) > 1:
            log.info(f"Starting {count} workers. `workers=` sets their number.")
            by_pool = pool.run(count)
        worker.work()  # After a pool, nothing is left unless all of its workers died.
    trained, finished, failed = hosts.on_leader(lambda: _tally(units, worker.causes))
    return Outcome(trained + by_pool, finished - by_pool, failed, schedule.skipped)


def _tally(units: list[WorkItem], causes: dict[WorkItem, str]) -> tuple[int, int, dict[str, str]]:
    """A trial that fails counts through the runs that waited for it."""
    failed = {str(x.run.path): causes[x] for x in units if causes.get(x) and not isinstance(x, Trial)}
    fresh = [x.fresh for x in causes if isinstance(x, Training) and str(x.run.path) not in failed]
    return sum(fresh), len(fresh) - sum(fresh), failed


def _check(schedule: Agenda) -> None:
    """A mistake that every run would meet stops the sweep at once."""
    jobs = [recipe.job for recipe in schedule.due if recipe.job and not recipe.parent]
    if any(job.task for job in jobs):
        raise UserError("A grid's cells are pretrained. To compare them on a task, add a t5x_like.Downstream stage.")
    for job in jobs:
        check_data(schedule.grid.uses, job.loader.data_source.tokenizer)
    if not all(job.loader.data_source.has_validation for job in jobs):
        raise UserError("Cells are compared on held-out text, and the data has no validation split. Give it one.")
    for job in {(job.config.data, job.config.heldout): job for job in jobs}.values():
        heldout = job.config.heldout
        probe = make_probe(job.loader.data_source, heldout.examples, heldout.prefix_bytes, heldout.continuation_bytes)
        if probe and INFILLING in schedule.grid.uses:
            Gaps.of(probe)
        if not probe:
            raise UserError(
                f"Cells are compared on held-out text, and the validation split gives fewer than {CHOICES} examples. "
                "Prepare more validation text, or lower heldout.prefix_bytes and heldout.continuation_bytes."
            )
    for recipe in schedule.due:
        if recipe.refusal and (recipe.parent is None or recipe.parent.job):
            log.warning(f"{recipe.stage.name}/{recipe.cell} cannot train, and the others will. {recipe.refusal}")
    if schedule.grid.learning_rates:
        lr_search.spare_probe(jobs[0])


def _check_meshes(schedule: Agenda) -> None:
    jobs = [recipe.job for recipe in schedule.due if recipe.job and not recipe.parent]
    meshes = {mesh: make_mesh(mesh) for mesh in dict.fromkeys(job.config.mesh for job in jobs)}
    if not any(job.batch_suits(meshes[job.config.mesh]) for job in jobs):
        jobs[0].learner(meshes[jobs[0].config.mesh])  # Refuses, with the cause.
