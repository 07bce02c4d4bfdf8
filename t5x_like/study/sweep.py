"""Runs every cell and seed of a grid, in one process, so that a cell's seeds share its compilations."""

import dataclasses
import json
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from t5x_like.errors import UserError
from t5x_like.progress import log, progress
from t5x_like.records import write_atomically
from t5x_like.runtime.mesh import make_mesh
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.grid import Cell, Grid, expand
from t5x_like.study.sweep_folder import Entry, SweepFolder
from t5x_like.training import provenance
from t5x_like.training.job import Job
from t5x_like.training.loop import is_finished, train


class Outcome(NamedTuple):
    trained: int
    already_finished: int
    failed: dict[str, str]  # Run folder to cause.


def dry_run(grid: Grid, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The cells and what they would cost."""
    cells = []
    for cell in expand(grid, overrides or {}):
        found: dict[str, Any] = {"cell": cell.name, "values": cell.values, "refused": cell.refusal or None}
        if cell.job:
            train, cost = cell.job.config.train, cell.job.cost
            found |= {"parameters": cost.parameters, "steps": train.steps, "batch_size": train.batch_size}
            found |= {"tokens": train.steps * cost.tokens_per_step, "flops": train.steps * cost.flops_per_step}
        cells.append(found)
    totals = {name: len(grid.seeds) * sum(cell.get(name, 0) for cell in cells) for name in ("tokens", "flops")}
    runs = len(grid.seeds) * sum(not cell["refused"] for cell in cells)
    return {"cells": cells, "seeds": list(grid.seeds), "runs": runs, **totals}


def sweep(grid: Grid, out: str | Path, overrides: Mapping[str, Any] | None = None) -> Outcome:
    """Trains what `out` still lacks. A run that fails is recorded, and the others go on."""
    cells = expand(grid, overrides or {})
    if any(cell.job and not cell.job.loader.supply.has_validation for cell in cells):
        raise UserError("Cells are compared on held-out text, and the data has no validation split. Give it one.")
    for mesh in {cell.job.config.mesh for cell in cells if cell.job}:
        make_mesh(mesh)  # A mistake that every run would meet stops the sweep at once.
    folder, runs = _open(grid, Path(out).expanduser(), cells)

    trained, failed = 0, {}
    todo = [(entry, cell, job) for entry, cell, job in runs if not (job and is_finished(folder.run(entry), job))]
    with progress("Runs", len(runs), len(runs) - len(todo)) as advance:
        for number, (entry, cell, job) in enumerate(todo, 1):
            path = folder.run(entry).path
            log.info(f"Run {number} of {len(todo)}: {path}")
            folder.error_file(entry).unlink(missing_ok=True)
            try:
                if job is None:
                    raise UserError(cell.refusal)
                train(job, path)
                trained += 1
            except Exception as error:
                cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
                failed[str(path)] = cause.partition("\n")[0]
                write_atomically(folder.error_file(entry), f"{cause}\n\n{traceback.format_exc()}")
                log.warning(f"{path} failed: {failed[str(path)]}")
            advance()
    return Outcome(trained, len(runs) - len(todo), failed)


def _open(grid: Grid, path: Path, cells: list[Cell]) -> tuple[SweepFolder, list[tuple[Entry, Cell, Job | None]]]:
    """Adds the grid's runs to the folder's list, after checking that they agree with those already there."""
    earlier = SweepFolder.open(path) if RunFolder(path).has("sweep") else None
    if RunFolder(path).has("run") or RunFolder(path).has("store"):
        raise UserError(f"{path} is a run or a store, so it was left as it is. Give the sweep a folder of its own.")

    # A whole seed comes before the next, so that a sweep stopped early still has every cell.
    runs = [
        (Entry(cell.name, json.loads(json.dumps(cell.values, default=str)), seed), cell, _seeded(cell.job, seed))
        for seed in dict.fromkeys(grid.seeds)
        for cell in cells
    ]
    folder = SweepFolder(path, grid.name, grid.description, grid.match, tuple(entry for entry, _, _ in runs))
    if earlier:
        jobs = {cell.name: cell.job for cell in cells}
        wanted = {(entry.cell, entry.seed) for entry in folder.entries}
        kept = [entry for entry in earlier.entries if (entry.cell, entry.seed) not in wanted]
        kept = [entry for entry in kept if earlier.run(entry).has("run")]
        for entry in earlier.entries:
            run, job = earlier.run(entry), _seeded(jobs.get(entry.cell), entry.seed)
            if job and not earlier.error_file(entry).exists():
                provenance.check_resumable(run, job)
            if job and entry in kept and run.read("run")["config"]["train"]["steps"] != job.config.train.steps:
                raise UserError(f"{run.path} has another train.steps. Include its seed, or choose another folder.")
        folder = dataclasses.replace(folder, entries=(*folder.entries, *kept))
    folder.save()
    return folder, runs


def _seeded(job: Job | None, seed: int) -> Job | None:
    return job and dataclasses.replace(job, config=dataclasses.replace(job.config, seed=seed))
