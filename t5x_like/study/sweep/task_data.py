"""What a sweep does with task data ahead of training, so that a mistake in it costs no compute."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from t5x_like.data.sources import StoredDataSource
from t5x_like.data.tokenizers import Tokenizer
from t5x_like.data.tokenizers.added_tokens import has_added_tokens
from t5x_like.evaluation.limits import limit_of
from t5x_like.evaluation.overlap import overlap
from t5x_like.evaluation.parts import split_part
from t5x_like.evaluation.results import Settings
from t5x_like.evaluation.sources import Data, source_of, tasks_folder
from t5x_like.evaluation.suites import SUITES
from t5x_like.evaluation.tasks import TaskSources, load_suite, split_style, templates_beside
from t5x_like.finetuning.multitask import T0_SETS, prepare_multitask
from t5x_like.progress import log
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.storage.records import write_record
from t5x_like.study.stages import Finetune
from t5x_like.study.sweep import claims
from t5x_like.study.sweep.agenda import Agenda
from t5x_like.study.sweep.folder import FORMAT_VERSION, SweepFolder
from t5x_like.study.sweep.reading import read_if_sound
from t5x_like.study.sweep.recipes import Recipe
from t5x_like.training.resolving import resolve

_LIVE = "A live Task has no store to search."
_DECLINED = "The sweep was told not to check."


def with_mixtures(schedule: Agenda, data: Data, out: Path, store: bool = True) -> Agenda:
    """Stores the prompted sets in `out`, once for all stages that ask for the same, and puts their jobs on them.

    Without `store` it writes nothing, and uses those that are there.
    """
    mixtures: dict[str, Path] = {}
    open_data = functools.cache(StoredDataSource)

    def mixture(stage: Finetune, tokenizer: Tokenizer) -> str:
        key = repr((tokenizer.fingerprint, stage.sets and list(stage.sets), stage.limit, stage.allow_held_out))
        key += " with added tokens" if has_added_tokens(tokenizer) else ""
        if key not in mixtures:
            mixtures[key] = out / "mixtures" / hashlib.sha256(key.encode()).hexdigest()[:8]
            if store:
                _store_mixture(stage, tokenizer, schedule.grid.suites, data, mixtures[key])
        return str(mixtures[key])

    recipes: dict[tuple[str, str], Recipe] = {}
    for recipe in schedule.recipes:
        job, stage, parent = recipe.job, recipe.stage, recipes.get((recipe.stage.after, recipe.cell))
        if recipe.lacks_data and stage.name not in schedule.skipped:
            assert job and parent and isinstance(stage, Finetune)
            path = mixture(stage, job.loader.data_source.tokenizer)
            if store or RunFolder.named(path).has("store"):
                job = resolve(job.config.override({"data.path": path, "data.task": ""}), open_data(path), parent.job)
        recipes[stage.name, recipe.cell] = dataclasses.replace(recipe, job=job, parent=parent)
    return dataclasses.replace(schedule, recipes=list(recipes.values()))


def _store_mixture(stage: Finetune, tokenizer: Tokenizer, held_out: Sequence[str], data: Data, path: Path) -> None:
    out, stamp = path.parents[1], _stamp(data, stage.sets or T0_SETS, list(held_out))
    file = out / "mixtures.json"

    def stamps() -> dict[str, str]:
        return read_if_sound(file, lambda record: dict(record["stamps"]), "The mixtures are checked again.") or {}

    def store() -> None:
        sets, limit, allow = stage.sets, stage.limit, stage.allow_held_out
        prepare_multitask(data, tokenizer, path, sets=sets, limit=limit, held_out=held_out, allow_held_out=allow)
        write_record(file, {"stamps": stamps() | {path.name: stamp}}, FORMAT_VERSION)

    claims.once(out, "mixtures", lambda: stamps().get(path.name) == stamp and path.is_dir(), store)


def check_suites(schedule: Agenda, data: Data, folder: SweepFolder, overlap_check: bool) -> str:
    """Renders the suites and looks for their examples in the corpus, unless that was done. Returns their stamp."""
    grid = schedule.grid
    sets = [split_style(member)[1] for name in grid.suites for member in SUITES.get(name, [name])]
    # If the hub comes to supply another set, every run is scored on it: runs are compared only on the same sets.
    repositories = [source_of(name).hub for name in sets] if data == "hub" else []
    stamp = _stamp(data, sets, [list(grid.suites), grid.limit, *repositories])
    jobs = [recipe.job for recipe in schedule.recipes if recipe.job and not recipe.parent]
    skipped = _LIVE if any(job.config.data.task for job in jobs) else "" if overlap_check else _DECLINED
    corpora = {job.config.data.path: job.loader.data_source.fingerprint for job in jobs}
    wanted = {"corpora": list(corpora.values()), "stamp": stamp}

    def is_done() -> bool:
        return wanted.items() <= (folder.overlap_checked() or {}).items() and bool(skipped or folder.overlap())

    def search() -> None:
        suites = (load_suite(x, TaskSources(data), Settings(limit_of(grid.limit, x)))[0] for x in grid.suites)
        checked = wanted | {"tasks": [task.fingerprint for suite in suites for task in suite.values()]}
        found = folder.overlap() if (folder.overlap_checked() or {}) | {"stamp": stamp} == checked else None
        if not found and not skipped:
            found = overlap(",".join(corpora), grid.suites, data, limit=grid.limit)
        folder.save_overlap(found, checked, "" if found else skipped)

    claims.once(folder.path, "suites", is_done, search)
    if why := folder.overlap_skipped():
        log.warning(f"Overlap with the suites is not checked. {why}")
    return stamp


def _stamp(data: Data, sets: Iterable[str], settings: object) -> str:
    """Changes with the sets' files and prompts, wherever they lie, and costs far less than reading their rows."""
    tasks = tasks_folder(data)
    digest = hashlib.sha256(repr([settings, None if tasks else data]).encode())
    for name in sets:
        places = [Path(name).expanduser(), *([tasks / split_part(name)[0]] if tasks else [])]
        if places[0].is_file():
            places += templates_beside(places[0])
        if tasks and (prompts := source_of(name).prompts):
            places += [home / "prompts" / prompts for home in (tasks, tasks.absolute().parent, tasks.resolve().parent)]
        for file in (x for place in places for x in (place, *sorted(place.glob("*"))) if x.is_file()):
            with file.open("rb") as content:
                digest.update(f"{name}/{file.name}".encode() + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:16]
