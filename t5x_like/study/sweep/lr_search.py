"""Picks a cell's learning rate: a whole run at each rate, judged on text or examples that no comparison uses."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from t5x_like.config.run import Config
from t5x_like.errors import UserError
from t5x_like.evaluation import continuation
from t5x_like.inference.loading import load
from t5x_like.progress import log
from t5x_like.runtime import hosts
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.storage import paths
from t5x_like.storage.records import write_record
from t5x_like.study.sweep.folder import FORMAT_VERSION, PRETRAIN, RunEntry, SweepFolder, failure_of, score_file
from t5x_like.study.sweep.rate_trials import RateTrials, TrialScore, search
from t5x_like.study.sweep.reading import read_as, read_if_sound
from t5x_like.training import resuming
from t5x_like.training.evaluators import TUNING
from t5x_like.training.job import Job
from t5x_like.training.loop import train
from t5x_like.training.recorder import Diverged
from t5x_like.training.schedules import decay_start


def spare_probe(job: Job) -> continuation.Probe:
    """Returns as many continuations as the report compares on, and none of the same."""
    config, data_source = job.config.heldout, job.loader.data_source
    cuts = config.prefix_bytes, config.continuation_bytes, job.loader.word_rules
    compared, both = (continuation.make_probe(data_source, times * config.examples, *cuts) for times in (1, 2))
    taken = set(compared.pairs if compared else ())
    spare = [pair for pair in both.pairs if pair not in taken] if both else []
    if both is None or len(spare) < continuation.CHOICES:
        raise UserError(
            "The validation text leaves nothing to pick a learning rate on, beside the examples that cells are "
            "compared on. Lower heldout.examples, or prepare more validation text."
        )
    return dataclasses.replace(both, pairs=spare)


def check_can_be_judged(job: Job, stage: str) -> None:
    """Refuses a stage whose trials would have no held-out loss. A task brings examples of its own."""
    if not job.task and not job.loader.data_source.has_validation:
        raise UserError(f"The data of the stage {stage} has no validation split to pick a learning rate on. Add one.")


def try_rate(trial: RunFolder, rate: float, job: Job, stage: str = PRETRAIN) -> None:
    """Trains a job at one learning rate, and records its score. A task's job has the examples to be judged on."""
    job = _at(rate, job)
    log.info(f"Trying the learning rate {rate:g}: {trial.path}")
    try:
        train(job, trial.path)
    except Diverged as error:
        log.warning(f"{trial.path}: {error}")
        scores: dict[str, float] = {}
    else:
        scores = _task_scores(job, trial) if job.tuning else {"score": _text_score(job, trial, stage)}
    record: dict[str, Any] = {"score": None}
    record |= {name: value for name, value in scores.items() if math.isfinite(value)}
    record |= _judged_by(job, stage) | {"config": job.config.to_dict(), "data": job.loader.data_source.fingerprint}
    if hosts.is_leader():
        write_record(score_file(trial), record, FORMAT_VERSION)


def is_scored(trial: RunFolder, rate: float, job_of: Callable[[], Job], stage: str = PRETRAIN) -> bool:
    """Says whether a trial has its score.

    The job is made only if there is a score to check, since waiting workers ask often.
    """

    def parse(record: dict[str, Any]) -> tuple[TrialScore, Config, str]:
        return TrialScore.from_dict(record), Config.from_dict(record["config"]), record["data"]

    if not (found := read_if_sound(score_file(trial), parse, "The trial is scored again.")):
        return False
    (score, old, data), job = found, _at(rate, job_of())
    same = old.heldout == job.config.heldout and data == job.loader.data_source.fingerprint
    same = same and _judged_by(job, stage).items() <= vars(score).items()
    return same and not resuming.differences(old, job.config)


def pick_rate(folder: SweepFolder, entry: RunEntry, job: Job, tried: Mapping[float, RunFolder]) -> None:
    """Workers that pick at once pick the same. The winning trial becomes the run of the entry that has its seed.

    `tried` has the trial of each rate that may have been needed.
    """

    def score_at(rate: float) -> TrialScore:
        if cause := failure_of(tried[rate]).partition("\n")[0]:
            raise UserError(f"The trial of the learning rate {rate:g} failed: {cause}")
        return read_as(score_file(tried[rate]), TrialScore.from_dict, "Sweep again.")

    if (trials := folder.trials_of(entry.cell, entry.stage)) is None:
        found = search(folder.rates_of(entry.stage), folder.extend_rates, score_at)
        trials = RateTrials.best_of({rate: score for rate, score in found.items() if score})
        folder.save_rate_trials(entry.cell, trials, entry.stage)
        name = entry.cell if entry.stage == PRETRAIN else f"{entry.stage}/{entry.cell}"
        log.info(f"{name} takes the learning rate {trials.picked:g}.")
        if len(trials.rates) > 1 and trials.at_edge:
            limit = f", after the {folder.extend_rates} more that extend_rates allows" if folder.extend_rates else ""
            log.warning(f"The best learning rate of {name} is at the edge of those tried{limit}. One beyond may win.")
    winner, run = folder.trial(entry, trials.picked), folder.run(entry)
    if winner.has("run") and not run.has("run"):
        paths.move(winner.path, run.path, last="run.json")  # It is that file that makes a folder a run.


def check_trials(
    folder: SweepFolder, cell: str, job: Job, rates: Sequence[float], stage: str = PRETRAIN, extend_rates: int = 0
) -> None:
    """Refuses to build on a rate that was picked in another way than the grid now asks."""
    # In this order, since another worker may be picking the rate and starting a run.
    begun = any((x.cell, x.stage) == (cell, stage) and folder.run(x).has("run") for x in folder.entries)
    trials, steps = folder.trials_of(cell, stage), job.config.train.steps
    if trials is None and not begun:
        return
    if trials and stage == PRETRAIN and trials.steps < steps and decay_start(job.config.train):
        steps = trials.steps  # An extension keeps the rate that its run has held.
    was = (trials.rates, trials.steps) if trials else None
    now = (list(search(rates, extend_rates, trials.score_at)) if trials else sorted(rates), steps) if rates else None
    place = folder.run(RunEntry(cell, {}, 0, stage)).path.parent
    if was != now:
        old, new = (f"picked from {how[0]} in trials of {how[1]:,} steps" if how else "fixed" for how in (was, now))
        raise UserError(
            f"The learning rate of {place} was {old}, and would now be {new}. "
            "Restore the old values, or choose another folder."
        )
    if trials and not _judged_by(job, stage).items() <= vars(trials).items():
        raise UserError(
            f"The learning rate of {place} was picked by {trials.metric}, and the first metric or the tuning examples "
            "have changed since. Restore them, or choose another folder."
        )


def _at(rate: float, job: Job) -> Job:
    return dataclasses.replace(job, config=job.config.override({"train.learning_rate": rate}))


def _is_judged_by_loss(job: Job, stage: str) -> bool:
    """Finetuning on a mixture has no text to continue, and some models predict no tokens."""
    return stage != PRETRAIN or not job.model.predicts_tokens


def _judged_by(job: Job, stage: str) -> dict[str, Any]:
    """The fields of a `TrialScore` that say how trials are judged, unless that is by bits per byte."""
    if not (tuning := job.tuning):
        return {"metric": "heldout_loss"} if _is_judged_by_loss(job, stage) else {}
    return {"metric": tuning.metric, "lower_is_better": tuning.lower_is_better, "examples": tuning.fingerprint}


def _task_scores(job: Job, trial: RunFolder) -> dict[str, float]:
    assert job.tuning
    row = hosts.on_leader(trial.last_metrics)
    return {"score": row[TUNING + job.tuning.metric], "loss": row.get(TUNING + "loss", math.nan)}


def _text_score(job: Job, trial: RunFolder, stage: str) -> float:
    """Gives bits per byte, or the held-out loss of what the run trained on."""
    if _is_judged_by_loss(job, stage):
        return hosts.on_leader(trial.last_metrics).get("heldout_loss", math.nan)
    model = load(trial.path, mesh=job.config.mesh)
    formats = continuation.evaluate(model, spare_probe(job), job.loader.applied_objective, accuracy=False)["formats"]
    return formats.get("native", formats["raw"])["bits_per_byte"]  # A model is tuned for what it was trained to do.
