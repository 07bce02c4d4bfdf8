"""Runs every stage, cell and seed of a grid, in one process, so that runs of one shape share their compilations."""

import contextlib
import logging
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from t5x_like.errors import UserError
from t5x_like.evaluation.continuation import CHOICES, make_probe
from t5x_like.evaluation.evaluate import evaluate
from t5x_like.evaluation.sources import Data
from t5x_like.progress import log, progress
from t5x_like.records import sole_writer, write_atomically
from t5x_like.runtime.mesh import make_mesh
from t5x_like.study import ledger, rates, task_data
from t5x_like.study.grid import Grid
from t5x_like.study.plan import Recipe
from t5x_like.study.schedule import Schedule
from t5x_like.study.sweep_folder import SweepFolder
from t5x_like.training import provenance
from t5x_like.training.loop import is_finished, train


class Outcome(NamedTuple):
    trained: int
    already_finished: int
    failed: dict[str, str]  # Run folder to cause.
    skipped: dict[str, str]  # Stage to cause.


def sweep(
    grid: Grid,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    data: Data = None,
    stages: Sequence[str] | None = None,
) -> Outcome:
    """Trains and evaluates what `out` still lacks. A run that fails is recorded, and the others go on.

    `data` is a folder of task data, "hub" or "tfds"; without it, stages that need some are skipped.
    `stages` keeps only those stages and the ones that they start from. Evaluation on suites is the stage "evaluate".
    """
    schedule, path = Schedule.of(grid, overrides or {}, data, stages), Path(out).expanduser()
    _check(schedule)
    ledger.earlier_sweep(path)
    busy = f"Another sweep is running in {path}. Wait for it, or choose another folder."
    with sole_writer(path / ".sweep.lock", busy), _each_message_once():
        schedule = task_data.with_mixtures(schedule, data, path)
        folder = ledger.listing(path, schedule, ledger.earlier_sweep(path))
        if schedule.evaluates:
            task_data.check_suites(schedule, data, folder)
        folder.save()
        return _run_all(folder, schedule, data)


def _check(schedule: Schedule) -> None:
    """A mistake that every run would meet stops the sweep at once."""
    jobs = [recipe.job for recipe in schedule.due if recipe.job and not recipe.parent]
    if not all(job.loader.supply.has_validation for job in jobs):
        raise UserError("Cells are compared on held-out text, and the data has no validation split. Give it one.")
    for job in {(job.config.data, job.config.heldout): job for job in jobs}.values():
        heldout = job.config.heldout
        if not make_probe(job.loader.supply, heldout.examples, heldout.prefix_bytes, heldout.continuation_bytes):
            raise UserError(
                f"Cells are compared on held-out text, and the validation split gives fewer than {CHOICES} examples. "
                "Prepare more validation text, or lower heldout.prefix_bytes and heldout.continuation_bytes."
            )
    meshes = {mesh: make_mesh(mesh) for mesh in {job.config.mesh for job in jobs}}
    if not any(job.batch_suits(meshes[job.config.mesh]) for job in jobs):
        jobs[0].learner(meshes[jobs[0].config.mesh])  # Refuses, with the cause.
    if schedule.grid.learning_rates:
        rates.spare_probe(jobs[0])


def _run_all(folder: SweepFolder, schedule: Schedule, data: Data) -> Outcome:
    grid, failed, trained, finished = schedule.grid, dict[str, str](), 0, 0
    # Within a stage a whole seed comes before the next, so that a sweep stopped early still has every cell.
    names = dict.fromkeys(recipe.stage.name for recipe in schedule.due)
    runs = [(x, seed) for name in names for seed in grid.seeds for x in schedule.due if x.stage.name == name]
    with progress("Runs", len(runs)) as advance:
        for number, (recipe, seed) in enumerate(runs, 1):
            entry = ledger.entry_of(recipe, seed)
            path = folder.run(entry).path
            folder.error_file(entry).unlink(missing_ok=True)
            try:
                provenance.check_resumable(folder.run(entry), job := ledger.job_of(folder, recipe, seed))
                if fresh := not is_finished(folder.run(entry), job):
                    log.info(f"Run {number} of {len(runs)}: {path}")
                    _train(folder, recipe, seed, grid.learning_rates)
                if schedule.evaluates and recipe.stage.evaluate:
                    evaluate(path, grid.suites, data=data, limit=grid.limit, mesh=job.config.mesh)
                trained, finished = trained + fresh, finished + (not fresh)
            except Exception as error:
                if _interrupted(error):
                    raise KeyboardInterrupt(f"Interrupted, and {path} could not be saved: {error}") from error
                cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                failed[str(path)] = cause.partition("\n")[0]
                write_atomically(folder.error_file(entry), f"{cause}\n\n{traceback.format_exc()}")
                log.warning(f"{path} failed: {failed[str(path)]}")
            advance()
    return Outcome(trained, finished, failed, schedule.skipped)


def _train(folder: SweepFolder, recipe: Recipe, seed: int, learning_rates: Sequence[float]) -> None:
    entry = ledger.entry_of(recipe, seed)
    if parent := recipe.parent:
        if not is_finished(folder.run(ledger.entry_of(parent, seed)), ledger.job_of(folder, parent, seed)):
            raise UserError(f"It starts from the stage {parent.stage.name}, whose run did not finish.")
    elif recipe.picked_rate:
        rates.pick_rate(folder, entry, ledger.job_of(folder, recipe, seed), learning_rates)
    if not is_finished(folder.run(entry), job := ledger.job_of(folder, recipe, seed)):  # It may be a winning trial.
        train(job, folder.run(entry).path)


def _interrupted(error: BaseException | None) -> bool:
    """An error in the last save hides the interruption that led to it."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _interrupted(error.__context__))


@contextlib.contextmanager
def _each_message_once() -> Iterator[None]:
    """Every run meets the same missing sets and overlong examples."""
    seen = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in seen
        seen.add(record.getMessage())
        return not known

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
