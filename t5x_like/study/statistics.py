"""Intervals over seeds, and over seeds and examples together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # Half the width of the interval. One seed gives none.

    @property
    def above_zero(self) -> bool:
        return self.margin is not None and self.mean > self.margin


def estimate(values: Sequence[float] | np.ndarray, confidence: float = 0.95) -> Estimate:
    """The mean of independent values, with Student's t-interval."""
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return Estimate(mean, None)
    return Estimate(mean, float(stdtrit(count - 1, (1 + confidence) / 2) * np.std(values, ddof=1) / math.sqrt(count)))


def crossed_estimate(scores: np.ndarray, confidence: float = 0.95) -> Estimate:
    """The mean of scores[seed, example], with an interval that allows for other seeds and other examples.

    The two margins add in quadrature, each with its own t. Pooling their degrees of freedom instead (Satterthwaite)
    covers too rarely with two or three seeds. For a paired comparison, pass the difference of two such arrays.
    """
    over_seeds, over_examples = estimate(scores.mean(axis=1), confidence), estimate(scores.mean(axis=0), confidence)
    if over_seeds.margin is None or over_examples.margin is None:
        return Estimate(over_seeds.mean, None)
    return Estimate(over_seeds.mean, math.hypot(over_seeds.margin, over_examples.margin))


def ratio_scores(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """A score for each example, whose mean is the ratio of the sums and whose spread is that ratio's (delta method)."""
    ratio = numerators.sum() / denominators.sum()
    return ratio + (numerators - ratio * denominators) / denominators.mean()
