"""Runs a comparison to its report, in about the time that it was given."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from t5x_like.config.user_code import load_modules
from t5x_like.data.files.documents import Inputs
from t5x_like.data.files.hub_sets import Commits
from t5x_like.data.files.inputs import find_corpus
from t5x_like.errors import UserError
from t5x_like.progress import duration, each_message_once, log, log_only, progress, warn_once
from t5x_like.storage.paths import require_local
from t5x_like.storage.records import sole_writer, write_atomically
from t5x_like.storage.remote_files import File, size_of
from t5x_like.study.analysis.decision import decisions
from t5x_like.study.analysis.runs import open_study
from t5x_like.study.compare import timing
from t5x_like.study.compare.axes import Axes, Vary
from t5x_like.study.compare.choosing import Request, choose
from t5x_like.study.compare.grid_file import source_of
from t5x_like.study.compare.plan import RECORD, Plan
from t5x_like.study.compare.sizing import FIRST_SEEDS, RATES, seconds_in
from t5x_like.study.compare.tasks import files_of, read_tasks
from t5x_like.study.report import write_report
from t5x_like.study.sweep.recipes import recipes_of
from t5x_like.study.sweep.running import sweep

_MOST_SEEDS = 20
_LOCK, _CLOCK = ".compare.lock", "clock"
_SECONDS_BETWEEN_SAVES = 10


class Comparison(NamedTuple):
    """What `compare` found.

    Attributes:
        recommendations: For each use, its `cell` (None if none beats the baseline), the best `score`, the `baseline`,
            whether the lead over the other cells is `significant`, and more. Accuracies are fractions.
        report: The path of report.html.
        grid: The path of the grid that it chose.
        seeds: How many seeds the time allowed.
        seconds: The time that it took, over all the commands that worked on it.
        failed: The cause for each run that failed.
    """

    recommendations: dict[str, dict[str, Any]]
    report: Path
    grid: Path
    seeds: int
    seconds: float
    failed: dict[str, str]


def compare(
    corpus: Inputs,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    task: Inputs = (),
    time: str | float = "30m",
    vary: Vary = (),
    imports: str | Path | Sequence[str | Path] = (),
    task_field: Mapping[str, Any] | None = None,
    text_field: str | None = None,
    text_unit: str = "file",
    split_on: str | None = None,
    workers: int | None = None,
) -> Comparison:
    """Finds which architecture and objective to choose for each use, from raw files and in about a given time.

    It prepares the text, measures the machine, picks the sizes, trains seven cells with equal tuning, and writes a
    report. The same call again resumes, and one with a longer `time` adds seeds.

    Args:
        corpus: Files, folders or globs of text to pretrain on, or data sets on the hub, as `prepare` takes them.
        out: A new folder on a disk.
        overrides: Config fields to fix in every cell, by their dotted names.
        task: Files of your own tasks. Each one's kind and columns are inferred where they are plain.
        time: Such as "30m", "2h" or "1d", or a number of seconds.
        vary: Values to compare in the place of the seven cells, as in {"model.mixer": ["full", "window"]}. Beside
            config fields, it takes corpus, mixture, tokenizer and epochs.
        imports: Your own Python files, with the entries that `vary` names.
        task_field: What cannot be inferred of a task, as in {"news.target": "topic"}.
        text_field: The field or column of the corpus's text.
        text_unit: One document in a plain text file: the "file", a "paragraph" or a "line".
        split_on: Text that stands between documents.
        workers: How many processes share the runs. By default a CPU has one for each core.

    Example:
        found = t5x_like.compare("corpus/", "study", task="reviews.csv", time="30m")
        print(found.recommendations["reviews"]["cell"])
    """
    started, seconds = monotonic(), seconds_in(time)
    folder = require_local(
        out, f"A comparison works on a disk, and {out} is not on one. Copy it there afterwards."
    ).absolute()
    corpora, files, own = (
        _listed(corpus),
        _listed(task),
        _listed(imports.split(",") if isinstance(imports, str) else imports),
    )
    if not corpora or (workers is not None and workers < 1):
        raise UserError("Give at least one file or folder of text to pretrain on, and no fewer than one of `workers=`.")
    if folder.exists() and not (folder / RECORD).is_file() and {x.name for x in folder.iterdir()} - {_LOCK}:
        raise UserError(f"{folder} holds files and is no comparison, so it was left as it is. Choose a new folder.")
    load_modules(own := [str(Path(name).absolute()) if Path(name).is_file() else name for name in filter(None, own)])
    changes = dict(overrides or {}) | ({"imports": own} if own else {})
    axes, fields = Axes.of(vary, corpora, changes), task_field or {}
    reading = {"text_field": text_field, "text_unit": text_unit, "split_on": split_on}
    names = dict.fromkeys([*corpora, *axes.data.get("corpus", ())])
    begun = Plan.open(folder)
    commits = Commits(begun.request.get("revisions") if begun else None)
    texts = {name: _corpus_files(name, files_of(files, fields), folder, commits) for name in names}
    asked = reading | {
        "corpus": [[file.name, size_of(file)] for found in texts.values() for file in found],
        "task": [_digest(Path(file).expanduser()) for file in files],
        "vary": [list(axes.fields.items()), axes.data],
        "overrides": changes,
        "task_field": fields,
    }
    asked |= {"revisions": commits.used} if commits.used else {}
    plan = _plan_for(folder, json.loads(json.dumps(asked, default=str)))
    request = None if plan.grid else Request(corpora, texts, read_tasks(files, fields), axes, changes, reading)
    count = timing.worker_count(workers, axes.cells)

    folder.mkdir(parents=True, exist_ok=True)
    refusal = f"Another process is comparing in {folder}. Wait for it, or choose another folder."
    with sole_writer(folder / _LOCK, refusal), _clock(plan, folder, seconds, started) as spent, each_message_once():
        if request:
            plan.grid, plan.seeds = choose(request, folder, seconds, count, spent), FIRST_SEEDS
            plan.seconds_before = spent()
        failed = _sweep_until(plan, folder, seconds, count, spent)
        page, recommendations, _ = write_report(folder)
    return Comparison(recommendations, page, folder / "grid.py", plan.seeds, plan.seconds, failed)


def _listed(paths: Inputs) -> list[str]:
    return [str(paths)] if isinstance(paths, str | Path) else list(dict.fromkeys(map(str, paths)))


def _corpus_files(corpus: str, of_tasks: Sequence[Path], folder: Path, commits: Commits | None = None) -> list[File]:
    """A corpus's folder may also hold the tasks, which must not be pretrained on, and the comparison itself."""
    found = find_corpus(corpus, commits or Commits())
    found = [file for file in found if not (isinstance(file, Path) and file.resolve().is_relative_to(folder.resolve()))]
    judged_on = {file.resolve() for file in of_tasks}
    kept = [file for file in found if not (isinstance(file, Path) and file.resolve() in judged_on)]
    if not kept:
        raise UserError(
            f"{corpus} has no text but that of the tasks, which are judged on. Give other text to pretrain on."
        )
    if len(kept) < len(found):
        log.info(f"The tasks' own files in {corpus} are not pretrained on.")
    return kept


def _digest(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _plan_for(folder: Path, asked: dict[str, Any]) -> Plan:
    """One that stopped before it had a grid starts over, since the user may have mended what it refused."""
    if not (plan := Plan.open(folder)) or not plan.grid:
        return Plan(asked)
    if changed := [name for name in asked if asked[name] != plan.request.get(name)]:
        raise UserError(
            f"{folder} holds a comparison that differs in its {changed[0]}. Restore that, or choose another folder."
        )
    log.info(f"Resuming the comparison in {folder}, which has had {duration(plan.seconds)}.")
    return plan


@contextlib.contextmanager
def _clock(plan: Plan, folder: Path, seconds: float, started: float) -> Iterator[Callable[[], float]]:
    """Shows the time that is left, and records what is gone, so that a comparison that resumes takes only the rest."""
    before, stop = plan.seconds, threading.Event()

    def spent() -> float:
        return before + monotonic() - started

    def save() -> None:
        plan.seconds = spent()
        plan.save(folder)

    def tick() -> None:
        with progress("Comparing, seconds:", math.ceil(seconds), shown := int(min(spent(), seconds))) as advance:
            while not stop.wait(1):
                now, left = int(min(spent(), seconds)), seconds - spent()
                advance(now - shown, f"about {duration(left)} left" if left > 0 else "finishing the runs that are due")
                shown = now
                if spent() - plan.seconds > _SECONDS_BETWEEN_SAVES:
                    save()

    save()
    (thread := threading.Thread(target=tick, name=_CLOCK, daemon=True)).start()
    try:
        yield spent
    finally:
        stop.set()
        thread.join()
        save()


def _is_warning_or_clock(record: logging.LogRecord) -> bool:
    """Hundreds of small runs would each say that they start and end. The clock, in its own thread, still speaks."""
    return record.levelno >= logging.WARNING or record.threadName == _CLOCK


def _sweep_until(plan: Plan, folder: Path, seconds: float, workers: int, spent: Callable[[], float]) -> dict[str, str]:
    """Sweeps with more seeds for as long as they fit. Only the clock decides their number, and never a result."""
    while True:
        grid, new = plan.to_grid(), plan.seeds - plan.seeds_done
        if new:
            log.info(f"Training and scoring with {plan.seeds} seeds. `t5x-like status` lists the runs.")
        _save_grid(plan, folder, source_of(grid))
        pool = timing.pool_for(recipes_of(grid, {}), functools.partial(sweep, grid, folder), workers)
        with log_only(_is_warning_or_clock):
            outcome = sweep(grid, folder, pool=pool)
        if new:  # The first seeds came with their trials.
            runs = new + (0 if plan.seeds_done else RATES - 1)
            plan.seconds_a_seed, plan.seeds_done = (spent() - plan.seconds_before) / runs, plan.seeds
        leaders = {
            stage: cell for stage, cell in _leaders(folder, plan).items() if cell not in plan.scratch.get(stage, ())
        }
        control = (
            len(leaders)
            * (plan.seeds + RATES)
            * plan.seconds_a_seed
            / (len(grid.cell_values()) * (1 + len(grid.stages)))
        )
        more = min(round((0.97 * seconds - spent() - control) / plan.seconds_a_seed), _MOST_SEEDS - plan.seeds)
        if more < 1 and not (leaders and spent() + control < 1.1 * seconds):
            if leaders:
                log.warning("No time is left to finetune the best cells from scratch. A longer `time=` adds that.")
            return outcome.failed
        plan.seconds_before, plan.seeds = spent(), plan.seeds + max(more, 0)
        for stage, cell in leaders.items():
            plan.scratch[stage] = [*plan.scratch.get(stage, ()), cell]


def _save_grid(plan: Plan, folder: Path, source: str) -> None:
    file = folder / "grid.py"
    if plan.grid_file and _digest(file) not in ("", plan.grid_file) and file.read_text("utf-8") != source:
        warn_once(f"{file} was edited, so it is left as it is. `compare` does not read it; `t5x-like sweep` does.")
        return
    write_atomically(file, source)
    plan.grid_file = _digest(file)


def _leaders(folder: Path, plan: Plan) -> dict[str, str]:
    """Names the best cell so far on each task, by the task's stage. It alone is worth a control from scratch."""
    stages = {stage.get("title") or stage["name"]: stage["name"] for stage in plan.grid["stages"]}
    with open_study([folder]) as study:
        found = decisions(study.sweeps[0])
    return {stages[each.use]: each.best.cell.name for each in found if each.use in stages and each.best}
