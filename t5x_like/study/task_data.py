"""What a sweep does with task data ahead of training, so that a mistake in it costs no compute."""

import dataclasses
import functools
import hashlib
from pathlib import Path

from t5x_like.data.supply import StoredSupply
from t5x_like.evaluation.results import Settings
from t5x_like.evaluation.sources import Data
from t5x_like.evaluation.tasks import Library, load_suite
from t5x_like.study.plan import Recipe
from t5x_like.study.schedule import Schedule


def with_mixtures(schedule: Schedule, data: Data, out: Path) -> Schedule:
    return schedule


def check_overlap(schedule: Schedule, data: Data, folder) -> None:
    pass
