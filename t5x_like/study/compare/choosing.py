"""Prepares the text and the tasks, and chooses the grid that suits them, the machine and the time."""

import dataclasses
import json
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from t5x_like.config.loading import load_config
from t5x_like.data.store import Store
from t5x_like.errors import UserError
from t5x_like.progress import log
from t5x_like.runtime.mesh import make_mesh
from t5x_like.storage.remote_files import File
from t5x_like.study.compare import timing
from t5x_like.study.compare.axes import Axes
from t5x_like.study.compare.corpus import Corpora
from t5x_like.study.compare.plan import Plan
from t5x_like.study.compare.sizing import FIRST_SEEDS, MORE_RATES, RATES, Size, Work
from t5x_like.study.compare.tasks import UserTask
from t5x_like.study.grid import Grid
from t5x_like.study.sweep.recipes import recipes_of
from t5x_like.study.sweep.running import sweep
from t5x_like.study.uses.record import CONTINUATION, INFILLING, TRANSFER
from t5x_like.study.uses.transfer import transfer_stage
from t5x_like.training.job import Job

_RATE = "train.learning_rate"
_CONFIG = "modern"
# The middle rate for a run of 100 steps at a width of 128.
_PRETRAINING_RATE, _FINETUNING_RATE = 0.005, 0.002
_RECIPE = {
    **{"train.loggers": (), "checkpoint.keep": 1},
    **{"heldout.every": 0, "heldout.batches": 1, "heldout.prefix_bytes": 192},
}
_TEXT_FOR_RUNS = 8  # Times what one run reads, so that seeds see different text.
_CHARACTERS_A_TOKEN = 4
_PREPARING_SECONDS = 10
_MANY_EPOCHS = 4
_FEW_EXAMPLES = 1000  # To finetune on.
_BYTES_AN_EXAMPLE = 300  # A prefix and its continuation, and what is left over at a document's end.
_SECONDS_BETWEEN_SAVES = 300
_MORE_RATES_FOR_ANOTHER_OPTIMIZER = 5  # Adafactor's best rate may be a hundred times Muon's.


@dataclasses.dataclass(frozen=True)
class Request:
    """Holds what the user asked to compare, read and checked."""

    corpora: Sequence[str]
    files: Mapping[str, Sequence[File]]  # Of those, and of any others that are varied.
    tasks: Sequence[UserTask]
    axes: Axes
    overrides: Mapping[str, Any]
    reading: Mapping[str, Any]  # The options of `prepare` that say how the corpora's files are read.


def choose(request: Request, out: Path, seconds: float, workers: int, spent: Callable[[], float]) -> dict[str, Any]:
    """Returns the grid of a `Plan`, with its stores and task files written in `out`."""
    axes, fixed = request.axes, {*request.overrides, *request.axes.fields}
    work = Work(seconds, workers, axes.cells, len(request.tasks) + 1, _RATE not in fixed)
    devices = make_mesh(str(request.overrides.get("mesh", ""))).size
    size = work.size(matmul_rate := timing.matmul_rate(), devices)
    work.check(guess := work.guess(size, matmul_rate), spent() + _PREPARING_SECONDS)
    grid = _first_grid(request, size, work)
    examples = load_config(_CONFIG, _unloaded(grid["overrides"])).heldout.examples

    for earlier in (*out.glob("store*"), *out.glob("text"), *out.glob("tasks")):  # Of a try that chose no grid.
        shutil.rmtree(earlier)
    characters = work.steps(guess, 0)[0] * size.tokens_a_step * _CHARACTERS_A_TOKEN
    corpora, store = _prepare(request, out, size, _TEXT_FOR_RUNS * characters, examples)
    characters_a_token = sum(corpora.characters[corpus] for corpus in request.corpora) / _tokens_in(store)
    grid["overrides"]["data.path"] = str(store.path)
    if "heldout.examples" not in fixed:  # As many again must be left to pick learning rates on.
        enough = store.sources[0].bytes["validation"] // (2 * _BYTES_AN_EXAMPLE)
        grid["overrides"]["heldout.examples"] = min(examples, max(enough - enough % 16, 16))
    if axes.data and "epochs" not in axes.data:
        _vary_data(grid, axes, axes.stores(corpora, request.corpora, store, out, math.inf))

    jobs = _jobs(grid)
    paces = timing.seconds_a_step(_as_grid(grid), recipes_of(_as_grid(grid), {}), out / "timing", workers)
    steps, finetuning_steps = _steps(work, jobs, paces, "train.steps" in fixed, spent())
    shortest = max(steps * min(job.config.train.steps for job in jobs) // jobs[0].config.train.steps // 20, 1)
    schedule = {"train.steps": steps, "train.warmup_steps": shortest, "train.log_every": shortest}
    schedule["checkpoint.every"] = max(int(_SECONDS_BETWEEN_SAVES / max(paces)), 1)
    grid["overrides"] |= {field: value for field, value in schedule.items() if field not in fixed}
    tokens = steps * jobs[0].cost.tokens_per_step
    if "epochs" in axes.data:
        _vary_data(grid, axes, axes.stores(corpora, request.corpora, store, out, tokens * characters_a_token))
    else:
        _warn_of_repeats(_jobs(grid))

    branches = not (fixed & {"train.schedule", "train.dropout_off"} or "train.steps" in axes.fields)
    grid |= {"uses": [CONTINUATION, INFILLING, TRANSFER], "budgets": work.budgets if branches else ()}
    grid["learning_rates"] = _rates(_PRETRAINING_RATE, steps, size.width) if work.tunes_pretraining else ()
    grid["extend_rates"] = _MORE_RATES_FOR_ANOTHER_OPTIMIZER if "train.optimizer.name" in fixed else MORE_RATES
    rows = devices * math.lcm(*(job.config.train.microbatches for job in jobs))
    budget = _Finetuning(finetuning_steps, size, 2 * examples, characters_a_token, rows)
    own = (budget.stage(task, out, number) for number, task in enumerate(request.tasks, 1))
    grid["stages"] = [budget.transfer(out), *own]
    grid["description"] = (
        f"Chosen by `compare`: {tokens:,} tokens of pretraining for the first cell, and "
        f"{finetuning_steps * size.tokens_a_step:,} for each finetuning."
    )
    sweep(_as_grid(grid), out, dry_run=True)  # Whatever a sweep would refuse must not be saved as the plan.
    log.info(
        f"Comparing {axes.cells} cells, of which the first has {jobs[0].cost.parameters:,} parameters and gets "
        f"{tokens:,} tokens, with {FIRST_SEEDS} seeds and then as many more as the time allows."
    )
    return json.loads(json.dumps(grid))


def _first_grid(request: Request, size: Size, work: Work) -> dict[str, Any]:
    """Has the axes and the sizes, and no data or budgets yet. A misspelled field or name is refused here."""
    examples = int(np.clip(2 ** round(math.log2(work.seconds * work.workers / work.cells)), 256, 4096))
    sized = _RECIPE | size.overrides | {"heldout.examples": examples}
    if size.width > 512:
        sized |= {"model.remat": "dots", "model.scan": True}
    fields = request.axes.fields
    overrides = {field: value for field, value in sized.items() if field not in fields} | dict(request.overrides)
    for values in Grid(fields).cell_values():
        load_config(_CONFIG, _unloaded(overrides | values))
    return {"name": "compare", "config": _CONFIG, "axes": [*fields.items()], "overrides": overrides, "stages": []}


def _unloaded(overrides: dict[str, Any]) -> dict[str, Any]:
    """A config that has imports leaves its names unchecked, and the user's files are loaded already."""
    return overrides | {"imports": ()}


def _vary_data(grid: dict[str, Any], axes: Axes, stores: Mapping[str, Store]) -> None:
    grid["axes"].append((axes.data_axis, list(stores)))
    grid["variants"] = {axes.data_axis: {name: {"data.path": str(each.path)} for name, each in stores.items()}}
    grid["match"] = "flops" if "tokenizer" in axes.data else "tokens"
    del grid["overrides"]["data.path"]


def _steps(work: Work, jobs: list[Job], paces: list[float], is_fixed: bool, spent: float) -> tuple[int, int]:
    """Gives the first cell's steps of pretraining, and every cell's of finetuning.

    Cells whose steps cost more get fewer of them in pretraining, if that is how their budgets are matched.
    """
    first, pace = jobs[0].config.train.steps, float(np.mean(paces))
    relative = (
        float(np.mean([job.config.train.steps / first * own for job, own in zip(jobs, paces, strict=True)])) / pace
    )
    work.check(pace, spent, first * relative if is_fixed else None)
    pretraining, finetuning = work.steps(pace, spent, first * relative if is_fixed else None)
    return first if is_fixed else max(int(pretraining / relative), 1), finetuning


def _tokens_in(store: Store) -> int:
    return len(store.sources[0].splits["train"]["targets"].tokens)


def _warn_of_repeats(jobs: list[Job]) -> None:
    def epochs(job: Job) -> float:
        return job.config.train.steps * job.cost.tokens_per_step / _tokens_in(job.loader.data_source.stores[0])

    if epochs(most := max(jobs, key=epochs)) > _MANY_EPOCHS:
        log.warning(
            f"A run on {most.config.data.path} reads its text {epochs(most):.0f} times, and may learn it by heart. "
            "Give more text."
        )


def _rates(rate: float, steps: int, width: int) -> list[float]:
    """A longer run or a wider model wants a lower rate. The search only starts here, as a list can grow."""
    middle = float(f"{rate * (100 / steps) ** 0.35 * (128 / width) ** 0.5:.1g}")
    return [float(f"{middle * 3.0 ** (n - RATES // 2):.2g}") for n in range(RATES)]


def _as_grid(grid: dict[str, Any]) -> Grid:
    return Plan({}, json.loads(json.dumps(grid))).to_grid()


def _jobs(grid: dict[str, Any]) -> list[Job]:
    """A cell that cannot be pretrained is refused, since it would leave the question half answered."""
    recipes = recipes_of(_as_grid(grid), {})
    if refused := next((recipe for recipe in recipes if recipe.refusal), None):
        raise UserError(f"The cell {refused.cell} cannot train. {refused.refusal}")
    return [recipe.job for recipe in recipes if recipe.job]


def _prepare(request: Request, out: Path, size: Size, characters: int, examples: int) -> tuple[Corpora, Store]:
    own = list(request.corpora)
    corpora = Corpora(out / "text", request.files, request.reading)
    held_out = 2 * examples * 2048
    total = max(sum(map(corpora.size_on_disk, own)), 1)
    each_alone = bool({"corpus", "mixture"} & request.axes.data.keys())
    shares = {corpus: 1 if each_alone else corpora.size_on_disk(corpus) / total for corpus in corpora.corpora}
    corpora.take(
        {corpus: int(share * max(characters + held_out, 6 * held_out)) for corpus, share in shares.items()},
        held_out,
        own,
    )
    taken = {corpus: corpora.characters[corpus] for corpus in own}
    return corpora, corpora.store(out / "store", taken, corpora.vocabulary(size.vocabulary, taken))


@dataclasses.dataclass(frozen=True)
class _Finetuning:
    """Gives every task the same budget in tokens, and every cell the same rates to try."""

    steps: int
    size: Size
    examples: int  # To judge on.
    characters_a_token: float
    multiple: int  # Of which the rows of a batch must be one.

    def _fields(self, input_length: int, target_length: int | None) -> dict[str, Any]:
        rows = self.multiple * max(
            round(self.size.tokens_a_step / (input_length + (target_length or 0)) / self.multiple), 1
        )
        overrides = {"train.steps": self.steps, "train.batch_size": rows, "data.input_length": input_length}
        overrides |= {"data.target_length": target_length} if target_length else {}
        schedule = {"train.schedule": "linear", "train.schedule_args": {}, "train.warmup_steps": self.steps // 10}
        quiet = {"model.dropout": 0.0, "heldout.every": 0, "train.log_every": max(self.steps // 10, 1)}
        rates = _rates(_FINETUNING_RATE, self.steps, self.size.width)
        return {"overrides": overrides | schedule | quiet, "learning_rates": rates}

    def transfer(self, out: Path) -> dict[str, Any]:
        rows = min(self.steps * self.size.tokens_a_step // 48, 50_000)
        stage = transfer_stage(out / "tasks" / TRANSFER, train_rows=rows, test_rows=self.examples)
        fields = self._fields(112, 16)
        fields["overrides"] = dict(stage.overrides) | fields["overrides"]
        kept = ("name", "description", "task", "tuning", "metrics", "title")
        return {name: getattr(stage, name) for name in kept} | fields

    def stage(self, task: UserTask, out: Path, number: int) -> dict[str, Any]:
        name = f"task_{number}_{re.sub('[^a-z0-9]+', '_', task.name.lower())[:40]}".rstrip("_")
        inputs, targets = (lengths * 1.1 / self.characters_a_token + 3 for lengths in task.lengths())

        def room(lengths: np.ndarray, least: int, most: int) -> int:
            return int(np.clip(16 * math.ceil(np.quantile(lengths, 0.95) / 16), least, most))

        writes = task.task.spec.as_text or not task.task.loss
        input_length = room(inputs, 64 if writes else self.size.length, 2 * self.size.length)
        fields = self._fields(input_length, room(targets, 16, self.size.length) if writes else None)
        read = math.ceil(self.steps * self.size.tokens_a_step / (inputs.mean() + targets.mean()))
        files = task.write(out / "tasks" / name, max(read, _FEW_EXAMPLES), self.examples)
        if read < _FEW_EXAMPLES:
            log.warning(
                f"In this time, a finetuning on {task.name} reads at most about {read:,} examples, which may be too "
                "few to tell the cells apart. A longer `time=`, with a new `out=`, gives it more."
            )
        described = {"name": name, "title": task.name, "metrics": [task.metric], "tuning": files.pop("tuning")}
        return described | {"task": task.fields | files} | fields
