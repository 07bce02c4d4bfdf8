"""The pieces that a sweep's workers take one at a time: a trial of a learning rate, a run, a run's evaluation."""

import abc
import dataclasses
import functools
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar

from t5x_like.errors import UserError
from t5x_like.evaluation.evaluate import evaluate
from t5x_like.evaluation.limits import Limit, limit_of
from t5x_like.evaluation.sources import Data
from t5x_like.progress import log
from t5x_like.runtime import hosts
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.stages import Branch
from t5x_like.study.sweep import claims, lr_search, manifest
from t5x_like.study.sweep.agenda import Agenda
from t5x_like.study.sweep.folder import EVALUATED, RunEntry, SweepFolder
from t5x_like.study.sweep.rate_trials import rates_beyond
from t5x_like.study.sweep.reading import EXAMPLE_KEYS, is_damaged, read_if_sound
from t5x_like.study.sweep.recipes import Recipe
from t5x_like.training import branching, resuming
from t5x_like.training.job import Job
from t5x_like.training.loop import is_finished, train


@dataclasses.dataclass(eq=False)
class WorkItem(abc.ABC):
    """Stands for one piece of a sweep that a worker can claim."""

    folder: SweepFolder
    recipe: Recipe
    seed: int
    needs: list["WorkItem"]  # It starts once each of them is done or has failed.

    scores: ClassVar[bool] = False  # Whether it only scores the run that it needs, and so shares that one's failure.

    @functools.cached_property
    def entry(self) -> RunEntry:
        return manifest.entry_of(self.recipe, self.seed)

    @property
    def run(self) -> RunFolder:
        return self.folder.run(self.entry)

    @property
    def job(self) -> Job:
        """It is made again only when a learning rate has been picked, since waiting workers ask often."""
        if (rate := manifest.picked_rate(self.folder, self.recipe)) not in self._jobs:
            self._jobs[rate] = manifest.job_at(self.folder, self.recipe, self.seed, rate)
        return self._jobs[rate]

    @functools.cached_property
    def _jobs(self) -> dict[float | None, Job]:
        return {}

    @property
    def name(self) -> str:
        return claims.name_of(self.folder.path, self.run.path, "training")

    @functools.cached_property
    def programs(self) -> Hashable:
        """Equal for units that trace and compile the same programs."""
        job = self.recipe.job
        return job and (job.config.architecture, job.config.model, job.loader.shape, job.config.train.batch_size)

    @abc.abstractmethod
    def is_done(self) -> bool:
        """Asked often, and without a claim."""

    def prepare(self) -> bool:
        """What the leading host does first, by itself. Returns whether anything is left to do."""
        return True

    @abc.abstractmethod
    def do(self) -> None:
        """On every host."""

    def check_start(self) -> None:
        """Refuses to go on from a run that did not finish. That run is the first of `needs`."""
        if (parent := self.recipe.parent) and not self.needs[0].is_done():
            raise UserError(f"It starts from the stage {parent.stage.name}, whose run did not finish.")
        picker = self.recipe.stage.record.rate_from
        if picker and not self.folder.trials_of(self.recipe.cell, picker):
            raise UserError(f"It takes its learning rate from the stage {picker}, which has picked none.")


@dataclasses.dataclass(eq=False)
class Trial(WorkItem):
    """Trains a cell at one of the learning rates to pick from. One beyond the list may turn out to be needless."""

    rate: float

    @property
    def run(self) -> RunFolder:
        return self.folder.trial(self.entry, self.rate)

    @property
    def job(self) -> Job:
        return dataclasses.replace(super().job, tuning=self.recipe.tuning)

    def is_done(self) -> bool:
        if self.folder.trials_of(self.entry.cell, self.entry.stage):
            return True
        is_needed = self.rate in self.recipe.rates or self.rate in self.folder.scores_so_far(self.entry)
        return not is_needed or lr_search.is_scored(self.run, self.rate, lambda: self.job, self.entry.stage)

    def prepare(self) -> bool:
        if self.is_done():
            return False
        self.check_start()
        return True

    def do(self) -> None:
        lr_search.try_rate(self.run, self.rate, self.job, self.entry.stage)


class Training(WorkItem):
    """Trains one run."""

    fresh = False  # Whether this worker found it unfinished.

    def is_done(self) -> bool:
        if is_damaged(self.run.path / "example.json", EXAMPLE_KEYS):  # `train` writes it again.
            return False
        return self.run.has("run") and is_finished(self.run, self.job)

    def prepare(self) -> bool:
        resuming.check_resumable(self.run, self.job)
        if self.is_done():
            return False
        self.fresh = True
        self.check_start()
        if trials := {unit.rate: unit.run for unit in self.needs if isinstance(unit, Trial)}:
            lr_search.pick_rate(self.folder, self.entry, self.job, trials)
        if isinstance(self.recipe.stage, Branch) and not self.run.saved_steps():
            branching.begin_branch(self.needs[0].run, self.run, self.job.config)
        return not self.is_done()  # It may be a winning trial.

    def do(self) -> None:
        log.info(f"Training {self.run.path}")
        train(self.job, self.run.path)


@dataclasses.dataclass(eq=False)
class Evaluation(WorkItem):
    """Scores one run on the suites."""

    data: Data
    limit: Limit
    stamp: str  # Of the suites and their data.

    scores = True

    @property
    def name(self) -> str:
        return claims.name_of(self.folder.path, self.run.path, "evaluation")

    @functools.cached_property
    def programs(self) -> Hashable:
        job = self.recipe.job
        return job and (job.config.architecture, job.config.model)

    def is_done(self) -> bool:
        def is_current(record: dict[str, Any]) -> bool:
            return record["stamp"] == self.stamp and set(record["files"]) <= self._files()

        current = read_if_sound(self.run.path / f"{EVALUATED}.json", is_current, "The run is evaluated again.")
        return bool(current) and not self._damaged()

    def prepare(self) -> bool:
        for file in self._damaged():
            file.unlink()
        return True

    def _damaged(self) -> list[Path]:
        return [file for file in (self.run.path / "evaluation").glob("*.json") if is_damaged(file)]

    def do(self) -> None:
        log.info(f"Evaluating {self.run.path}")
        if self.job.model.predicts_tokens:
            limits = {suite: limit_of(self.limit, suite) for suite in self.folder.suites}
            for limit in dict.fromkeys(limits.values()):
                suites = [suite for suite in limits if limits[suite] == limit]
                evaluate(self.run.path, suites, data=self.data, limit=limit, mesh=self.job.config.mesh)
        else:
            log.warning(f"{self.run.path} is left out of the suites, since its objective never has it predict a token.")
        if hosts.is_leader():
            self.run.write(EVALUATED, {"stamp": self.stamp, "files": sorted(self._files())})

    def _files(self) -> set[str]:
        return {file.name for file in (self.run.path / "evaluation").glob("[!.]*.json")}


def _trials(folder: SweepFolder, recipe: Recipe, seed: int, start: list[WorkItem]) -> list[WorkItem]:
    """Lists every trial that may be needed. One beyond the list waits for those that decide whether it is."""
    trials = list[WorkItem](Trial(folder, recipe, seed, start, rate) for rate in recipe.rates)
    listed = start + trials
    for side in rates_beyond(recipe.rates, folder.extend_rates):
        before = listed
        for rate in side:
            trials.append(Trial(folder, recipe, seed, before, rate))
            before = [*before, trials[-1]]
    return trials


def work_items_of(folder: SweepFolder, schedule: Agenda, data: Data, stamp: str) -> list[WorkItem]:
    """Lists a sweep's work, each item after those that it needs. In a stage, a whole seed comes before the next."""
    grid, units = schedule.grid, list[WorkItem]()
    needed: dict[Hashable, list[WorkItem]] = {}
    for stage in dict.fromkeys(recipe.stage.name for recipe in schedule.due):
        for seed, recipe in ((seed, x) for seed in grid.seeds for x in schedule.due if x.stage.name == stage):
            start = needed[recipe.stage.after, recipe.cell, seed] if recipe.parent else []
            if (key := (stage, recipe.cell)) not in needed:
                needed[key] = _trials(folder, recipe, seed, start) if recipe.job else []
                units += needed[key]
            # It is a run of the tuned stage that makes the pick, once the trials are over.
            pick = needed.get((recipe.stage.record.rate_from, recipe.cell, seed), [])
            needed[*key, seed] = run = list[WorkItem]([Training(folder, recipe, seed, start + needed[key] + pick)])
            units += run
            if schedule.evaluates and recipe.stage.evaluate:
                units.append(Evaluation(folder, recipe, seed, run, data, grid.limit, stamp))
    return units
