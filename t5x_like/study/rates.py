"""Picks a cell's learning rate: a whole pretraining run at each rate, judged on text that no comparison uses."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from t5x_like.errors import UserError
from t5x_like.evaluation import continuation
from t5x_like.inference.loading import load
from t5x_like.progress import log
from t5x_like.study.stages import TRIALS
from t5x_like.study.sweep_folder import Entry, RateTrials, SweepFolder
from t5x_like.training.job import Job
from t5x_like.training.loop import Diverged, train


def spare_probe(job: Job) -> continuation.Probe:
    """As many continuations as the report compares on, and none of the same."""
    config, supply = job.config.heldout, job.loader.supply
    compared, both = (
        continuation.make_probe(supply, times * config.examples, config.prefix_bytes, config.continuation_bytes)
        for times in (1, 2)
    )
    taken = set(compared.pairs if compared else ())
    spare = [pair for pair in both.pairs if pair not in taken] if both else []
    if both is None or len(spare) < continuation.CHOICES:
        raise UserError(
            "The validation text leaves nothing to pick a learning rate on, beside the examples that cells are "
            "compared on. Lower heldout.examples, or prepare more validation text."
        )
    return dataclasses.replace(both, pairs=spare)


def pick_rate(folder: SweepFolder, entry: Entry, job: Job, rates: Sequence[float]) -> float:
    """Runs the trials with the entry's seed, unless the cell has had them. The winner becomes the entry's run."""
    if (trials := folder.trials_of(entry.cell)) is None:
        probe, rates = spare_probe(job), sorted(map(float, rates))
        scores = [_score(job, rate, _trial(folder, entry, rate), probe) for rate in rates]
        if not (finite := [(score, rate) for score, rate in zip(scores, rates, strict=True) if score is not None]):
            raise UserError(f"Training diverged at every one of the learning rates {rates}. Add lower ones.")
        trials = RateTrials(rates, scores, min(finite)[1], job.config.train.steps)
        folder.save_rate_trials(entry.cell, trials)
        log.info(f"{entry.cell} takes the learning rate {trials.picked:g}.")
        if len(rates) > 1 and trials.picked in (rates[0], rates[-1]):
            log.warning(f"The best learning rate of {entry.cell} is at the edge of those tried. One beyond may win.")
    winner, run = _trial(folder, entry, trials.picked), folder.run(entry).path
    if winner.exists() and not run.exists():
        winner.rename(run)
        winner.parent.rmdir()
    return trials.picked


def check_trials(folder: SweepFolder, cell: str, job: Job, rates: Sequence[float]) -> None:
    """Refuses to build on a rate that was picked in another way than the grid now asks."""
    trials = folder.trials_of(cell)
    was = (trials.rates, trials.steps) if trials else None
    if was is None and not any(entry.cell == cell and folder.run(entry).has("run") for entry in folder.entries):
        return
    now = (sorted(rates), job.config.train.steps) if rates else None
    if was != now:
        old, new = (f"picked from {how[0]} in trials of {how[1]:,} steps" if how else "fixed" for how in (was, now))
        raise UserError(
            f"The learning rate of {folder.path / cell} was {old}, and would now be {new}. "
            "Restore the old values, or choose another folder."
        )


def _trial(folder: SweepFolder, entry: Entry, rate: float) -> Path:
    return folder.path / entry.cell / TRIALS / str(rate) / f"seed-{entry.seed}"


def _score(job: Job, rate: float, path: Path, probe: continuation.Probe) -> float | None:
    log.info(f"Trying the learning rate {rate:g}: {path}")
    try:
        train(dataclasses.replace(job, config=job.config.override({"train.learning_rate": rate})), path)
    except Diverged as error:
        log.warning(f"{path}: {error}")
        return None
    objective = None if job.loader.supply.has_inputs else job.loader.objective
    formats = continuation.evaluate(load(path, mesh=job.config.mesh), probe, objective, accuracy=False)["formats"]
    score = formats.get("native", formats["raw"])["bits_per_byte"]  # A model is tuned for what it was trained to do.
    return score if math.isfinite(score) else None
