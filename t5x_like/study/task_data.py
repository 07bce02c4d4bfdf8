"""What a sweep does with task data ahead of training, so that a mistake in it costs no compute."""

import dataclasses
import functools
import hashlib
from pathlib import Path

from t5x_like.data.supply import StoredSupply
from t5x_like.data.tokenizers import Tokenizer
from t5x_like.evaluation.multitask import prepare_multitask
from t5x_like.evaluation.overlap import overlap
from t5x_like.evaluation.results import Settings
from t5x_like.evaluation.sources import Data
from t5x_like.evaluation.tasks import Library, load_suite
from t5x_like.progress import log
from t5x_like.study.plan import Recipe
from t5x_like.study.schedule import Schedule
from t5x_like.study.stages import Finetune
from t5x_like.study.sweep_folder import SweepFolder
from t5x_like.training.job import Job


def with_mixtures(schedule: Schedule, data: Data, out: Path) -> Schedule:
    """Stores the prompted sets in `out`, once for all stages that ask for the same, and puts their jobs on them."""
    mixtures: dict[str, Path] = {}
    supply_of = functools.cache(StoredSupply)

    def mixture(stage: Finetune, tokenizer: Tokenizer) -> str:
        key = repr((tokenizer.fingerprint, stage.sets and list(stage.sets), stage.limit, stage.allow_held_out))
        if key not in mixtures:
            mixtures[key] = path = out / "mixtures" / hashlib.sha256(key.encode()).hexdigest()[:8]
            held, allow = schedule.grid.suites, stage.allow_held_out
            prepare_multitask(
                data, tokenizer, path, sets=stage.sets, limit=stage.limit, held_out=held, allow_held_out=allow
            )
        return str(mixtures[key])

    recipes: dict[tuple[str, str], Recipe] = {}
    for recipe in schedule.recipes:
        job, stage, parent = recipe.job, recipe.stage, recipes.get((recipe.stage.after, recipe.cell))
        if recipe.lacks_data and stage.name not in schedule.skipped:
            assert job and parent and isinstance(stage, Finetune)
            path = mixture(stage, job.loader.supply.tokenizer)
            job = Job.of(job.config.override({"data.path": path, "data.task": ""}), supply_of(path), parent.job)
        recipes[stage.name, recipe.cell] = dataclasses.replace(recipe, job=job, parent=parent)
    return dataclasses.replace(schedule, recipes=list(recipes.values()))


def check_suites(schedule: Schedule, data: Data, folder: SweepFolder) -> None:
    """Renders the suites, and looks for their examples in the pretraining corpus unless that was done before."""
    grid = schedule.grid
    suites = (load_suite(name, Library(data), Settings(grid.limit))[0] for name in grid.suites)
    tasks = [task.fingerprint for suite in suites for task in suite.values()]
    jobs = [recipe.job for recipe in schedule.recipes if recipe.job and not recipe.parent]
    if any(job.config.data.task for job in jobs):
        log.warning("Overlap with the suites is not checked, because a live Task has no store to search.")
        return
    corpora = {job.config.data.path: job.loader.supply.fingerprint for job in jobs}
    checked = {"corpora": list(corpora.values()), "tasks": tasks}
    if folder.overlap_checked() != checked:
        folder.save_overlap(overlap(",".join(corpora), grid.suites, data, limit=grid.limit), checked)
