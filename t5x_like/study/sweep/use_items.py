"""The work items that score a sweep's runs, and public checkpoints, on its uses."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from t5x_like.errors import UserError
from t5x_like.evaluation import continuation
from t5x_like.inference.loading import load, load_spec
from t5x_like.progress import log
from t5x_like.runtime import hosts
from t5x_like.runtime.model import Model
from t5x_like.runtime.run_folder import CONTINUATIONS, VALIDATION, RunFolder
from t5x_like.runtime.run_record import ResumeOffsets
from t5x_like.storage.records import write_record
from t5x_like.study.probes.scoring import PROBE_USES, probe_score
from t5x_like.study.sweep import claims
from t5x_like.study.sweep.folder import PRETRAIN, SweepFolder
from t5x_like.study.sweep.reading import FORMAT_VERSION, read_if_sound
from t5x_like.study.sweep.work_items import Training, WorkItem
from t5x_like.study.uses import public, serving, tasks
from t5x_like.study.uses.infilling import has_likelihood
from t5x_like.study.uses.record import CONTINUATION, INFILLING, PROBES, Serving, UseScore, read_uses, uses_of
from t5x_like.study.uses.text import BIGRAM, NO_TOKENS, HeldoutText, text_seen
from t5x_like.training import resuming
from t5x_like.training.job import Job
from t5x_like.training.loop import train
from t5x_like.training.resolving import resolve


class Texts:
    """Keeps the held-out text of each corpus, which all of its cells share."""

    def __init__(self) -> None:
        self._known: dict[Hashable, HeldoutText] = {}

    def of(self, job: Job) -> HeldoutText:
        key = job.loader.data_source.fingerprint, job.config.heldout, job.loader.word_rules
        if key not in self._known:
            self._known[key] = HeldoutText.of(job)
        return self._known[key]


@dataclasses.dataclass(eq=False)
class _Scoring(WorkItem):
    serves: bool  # Whether it also measures what a request costs.
    texts: Texts

    scores = True

    @property
    def name(self) -> str:
        return claims.name_of(self.folder.path, self.run.path, "uses")

    @property
    def uses(self) -> list[str]:
        return uses_of(self.folder, self.entry.stage)

    def _save(self, score: UseScore, step: int, serve: Callable[[], Serving]) -> None:
        cost = None
        try:
            cost = serve() if self.serves and not score.cannot else None
        except UserError as error:  # A user's mixer may be unable to decode.
            log.warning(f"The cost of serving {score.use} with {self.run.path} is not measured. {error}")
        if hosts.is_leader():
            dataclasses.replace(score, step=step, serving=cost).save(self.run.path)


class _TextScoring(_Scoring):
    def _baselines(self, job: Job, text: HeldoutText, carried: ResumeOffsets) -> dict[str, list[float]]:
        """Runs that saw the same tokens share one file, since counting them takes a pass over their data."""
        source, with_gaps = job.loader.data_source, INFILLING in self.uses
        rows = carried["rows"] + job.config.train.steps * job.config.train.batch_size
        key = source.fingerprint, carried.get("spent"), job.loader.reading(self.seed, rows), text.probe.fingerprint
        digest = hashlib.sha256(repr((key, with_gaps)).encode()).hexdigest()[:16]
        file = self.folder.path / ".baselines" / f"{digest}.json"
        sizes = {CONTINUATION: len(text.probe.pairs)} | ({INFILLING: len(text.gaps.weights)} if with_gaps else {})

        def parse(record: dict[str, Any]) -> dict[str, list[float]]:
            if any(len(record[use]) != size for use, size in sizes.items()):
                raise ValueError("it lacks some examples")
            return {use: list(map(float, record[use])) for use in sizes}

        if not (found := read_if_sound(file, parse, "The baseline is computed again.")):
            found = text.baselines(source.tokenizer, text_seen(job.after(carried), rows), with_gaps)
            write_record(file, found, FORMAT_VERSION)
        return found


def _with_bigram(score: UseScore, baselines: dict[str, list[float]]) -> UseScore:
    if score.cannot:
        return score
    return dataclasses.replace(score, baseline=BIGRAM, baseline_values=tuple(baselines[score.use]))


class TextScoring(_TextScoring):
    """Scores a pretrained run on continuation and infilling."""

    @property
    def uses(self) -> list[str]:
        return [use for use in super().uses if use not in PROBES]

    def _continuations(self) -> dict[str, Any] | None:
        """A model that predicts no tokens ends its run without these scores."""
        return self.run.read(CONTINUATIONS) if self.run.has(CONTINUATIONS) or self.job.model.predicts_tokens else None

    def _left(self) -> list[str]:
        saved, ending = read_uses(self.run.path), self._continuations()
        if ending is None:
            return [use for use in self.uses if use not in saved or saved[use].step != self.job.config.train.steps]
        wanted = ending["step"], ending["probe"]
        return [use for use in self.uses if use not in saved or (saved[use].step, saved[use].fingerprint) != wanted]

    def is_done(self) -> bool:
        return not self._left()

    def do(self) -> None:
        log.info(f"Scoring {self.run.path} on its uses")
        job, left = self.job, hosts.on_leader(self._left)
        text, objective, step = self.texts.of(job), job.loader.applied_objective, job.config.train.steps
        baselines = hosts.on_leader(lambda: self._baselines(job, text, self.run.record().carried))
        model = functools.cache(lambda: load(self.run.path, step=step, mesh=job.config.mesh))

        def serve(use: str) -> Serving:
            return text.serving(use, model(), objective)

        for use in left:
            if use == CONTINUATION:
                score = text.continuation(job.spec, hosts.on_leader(self._continuations))
            else:
                score = text.infilling(model(), objective)
            self._save(_with_bigram(score, baselines), step, functools.partial(serve, use))


class ProbeScoring(_Scoring):
    """Scores a pretrained run on the generated probes."""

    def _left(self) -> list[str]:
        saved, step = read_uses(self.run.path), self.job.config.train.steps
        return [use for use in self.uses if use in PROBES and (use not in saved or saved[use].step != step)]

    def is_done(self) -> bool:
        return not self._left()

    def do(self) -> None:
        log.info(f"Scoring {self.run.path} on its probes")
        config = self.job.config
        model = load(self.run.path, step=config.train.steps, mesh=config.mesh)
        for use in hosts.on_leader(self._left):
            serve = functools.partial(serving.of_writing, model, PROBE_USES[use].questions(model)[-1])
            score = probe_score(use, model) if model.module.predicts_tokens else UseScore(use, cannot=NO_TOKENS)
            self._save(score, config.train.steps, serve)


class TaskScoring(_Scoring):
    """Scores a finetuned run on its task, at its last step."""

    @property
    def finetuned(self) -> RunFolder:
        return self.run

    def _measured(self, job: Job) -> tuple[str, dict[str, Any]]:
        """The metric that cells are ranked on, and the scores that ended the run."""
        assert job.task
        ending, (wanted, *_) = self.finetuned.read(VALIDATION), self.folder.stage(self.entry.stage).metrics or ("loss",)
        return tasks.metric_among(ending["last"], wanted, job.task.task), ending

    def is_done(self) -> bool:
        if not (saved := read_uses(self.run.path).get(self.uses[0])):
            return False
        job = self.job
        assert job.task
        metric, ending = self._measured(job)
        wanted = ending["step"], metric, tasks.fingerprint(job.task.validation)
        return (saved.step, saved.metric, saved.fingerprint) == wanted

    def do(self) -> None:
        self._score(self.job)

    def _score(self, job: Job) -> None:
        log.info(f"Scoring {self.finetuned.path} on its task")
        data, step = job.task, job.config.train.steps
        assert data
        metric, ending = hosts.on_leader(lambda: self._measured(job))
        model = load(self.finetuned.path, step=step, mesh=job.config.mesh)
        score = tasks.task_score(self.uses[0], model, data, metric, ending["last"][metric])
        self._save(score, step, lambda: serving.of_task(model, data.task, data.validation))


class Refusal(WorkItem):
    """Stands in for the finetuning of a cell that cannot learn the task, and records why."""

    @property
    def _score(self) -> UseScore:
        return UseScore(uses_of(self.folder, self.entry.stage)[0], cannot=self.recipe.refusal)

    def is_done(self) -> bool:
        return read_uses(self.run.path).get(self._score.use) == self._score

    def do(self) -> None:
        with resuming.claim(self.run):  # It marks the folder as a run's, since a later grid may let it train there.
            hosts.on_leader(lambda: self._score.save(self.run.path))


@dataclasses.dataclass(eq=False)
class _Public(_Scoring):
    """Works on one of the grid's checkpoints, with the data and the settings of its recipe's cell."""

    number: int

    scores = False

    @property
    def checkpoint(self) -> str:
        return self.folder.checkpoints[self.number]

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.folder.path / "public" / str(self.number))

    @property
    def name(self) -> str:
        return claims.name_of(self.folder.path, self.run.path / self.entry.stage, "uses")

    @functools.cached_property
    def programs(self) -> Hashable:
        return self.checkpoint


class PublicTextScoring(_Public, _TextScoring):
    """Scores a public checkpoint on continuation and infilling, beside the baseline of its recipe's cell."""

    def is_done(self) -> bool:
        saved, probe = read_uses(self.run.path), self.texts.of(self.job).probe.fingerprint
        return all(use in saved and saved[use].fingerprint == probe for use in self.uses)

    def do(self) -> None:
        log.info(f"Scoring {self.checkpoint} on the uses")
        text, model = self.texts.of(self.job), load(self.checkpoint, mesh=self.job.config.mesh)
        objective = public.presumed_objective(model)
        baselines = hosts.on_leader(lambda: self._baselines(self.job, text, ResumeOffsets(steps=0, rows=0)))
        for use in self.uses:
            score = self._continuation(text, model) if use == CONTINUATION else text.infilling(model, objective)
            self._save(_with_bigram(score, baselines), 0, functools.partial(text.serving, use, model, objective))

    def _continuation(self, text: HeldoutText, model: Model) -> UseScore:
        if not has_likelihood(model):
            return text.continuation(model, None)
        found = continuation.evaluate(model, text.probe, public.presumed_objective(model), accuracy=False)
        return text.continuation(model, found)


class PublicTaskScoring(_Public, TaskScoring):
    """Finetunes a public checkpoint as its recipe's cell is finetuned, and scores it."""

    @property
    def finetuned(self) -> RunFolder:
        return RunFolder(self.run.path / self.entry.stage)

    def is_done(self) -> bool:
        config = self.job.config  # Epochs take other steps with another tokenizer.
        return super().is_done() and bool(config.finetune.epochs or self.finetuned.is_finished(config.train.steps))

    def do(self) -> None:
        try:
            job = resolve(public.finetuning_like(self.job.config, self.checkpoint))
        except UserError as error:
            if hosts.is_leader():
                UseScore(self.uses[0], cannot=str(error)).save(self.run.path)
            return
        train(job, self.finetuned.path)
        self._score(job)


def _kind_of(use: str, is_task: bool) -> type[_Scoring]:
    return TaskScoring if is_task else ProbeScoring if use in PROBES else TextScoring


def with_scoring(units: list[WorkItem], folder: SweepFolder, first_seed: int) -> list[WorkItem]:
    """Adds the scoring of each run right after it, while its programs are at hand, and then that of the checkpoints."""
    found, texts, patterns = list[WorkItem](), Texts(), dict[str, WorkItem]()
    for unit in units:
        found.append(unit)
        if not isinstance(unit, Training) or not uses_of(folder, unit.entry.stage):
            continue
        recipe, stage = unit.recipe, folder.stage(unit.entry.stage)
        is_task = stage.kind == "downstream"
        if recipe.job:
            is_main = not folder.is_repeat(stage)
            serves = is_main and unit.seed == first_seed
            for kind in dict.fromkeys(_kind_of(use, is_task) for use in uses_of(folder, stage.name)):
                found.append(kind(folder, recipe, unit.seed, [unit], serves, texts))
            if is_main and (stage.name == PRETRAIN or stage.after == PRETRAIN):
                patterns.setdefault(stage.name, unit)
        elif is_task and recipe.parent and recipe.parent.job:
            found[-1] = Refusal(folder, recipe, unit.seed, [])
    for number in range(len(folder.checkpoints)):
        for name, unit in patterns.items():
            # A cell's finetuning has its learning rate only once its trials are over.
            public_kind, needs = (PublicTextScoring, []) if name == PRETRAIN else (PublicTaskScoring, [unit])
            found.append(public_kind(folder, unit.recipe, unit.seed, needs, True, texts, number))
    return found


def check_checkpoints(sweep: Path, earlier: SweepFolder | None, checkpoints: tuple[str, ...]) -> None:
    """Refuses a checkpoint that cannot be opened, or that would take the folder of another one's scores."""
    for number, name in enumerate(checkpoints):
        is_begun = (sweep / "public" / str(number)).exists()
        if is_begun and earlier and earlier.checkpoints[number : number + 1] != (name,):
            raise UserError(
                f"{sweep / 'public' / str(number)} holds the scores of another checkpoint than {name}. Add new "
                "checkpoints at the end of the grid's list, or delete that folder."
            )
        if not is_begun:
            load_spec(name)
