"""One run's results on a prompted suite, reduced to scores that can be paired with other runs'."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from t5x_like.evaluation.bootstrap import draws
from t5x_like.evaluation.results import Result, SetResult, aggregate, prompt_scores
from t5x_like.study.analysis.measures import (
    ANSWER_BITS,
    CHOICE_ACCURACY,
    NATIVE_PAIR_ACCURACY,
    PROBABILITY,
    SUITE_MEASURES,
    Measure,
)
from t5x_like.study.analysis.statistics import Score

_HAVE_CHANCE = (CHOICE_ACCURACY, NATIVE_PAIR_ACCURACY, PROBABILITY)


@dataclasses.dataclass(frozen=True)
class SetScores:
    """Holds one run's scores on one set of a suite."""

    scores: dict[Measure, Score]
    chance: float | None
    examples: int
    prompts: int
    over_prompts: dict[tuple[Measure, str], Score] = dataclasses.field(default_factory=dict)  # The mean, and the best.


@dataclasses.dataclass(frozen=True)
class SuiteScores:
    """A measure is averaged over the sets that have it: an open answer, say, has no share among choices."""

    name: str
    sets: dict[str, SetScores]
    fingerprint: tuple[tuple[str, str, int], ...]  # Two runs pair only if theirs agree.
    missing: tuple[str, ...]
    limit: int | None
    counts: dict[str, int]  # Such as of examples that were cut to fit.
    native_scorer: str = ""  # Only a suite of minimal pairs has one.

    def having(self, measure: Measure) -> list[SetScores]:
        return [found for found in self.sets.values() if measure in found.scores]

    def score(self, measure: Measure, prompts: str = "median") -> Score | None:
        scores = [x.over_prompts.get((measure, prompts), x.scores[measure]) for x in self.having(measure)]
        return _mean(scores) if scores else None

    def only(self, names: Collection[str]) -> "SuiteScores":
        """Leaves out all sets but these."""
        return dataclasses.replace(self, sets={name: found for name, found in self.sets.items() if name in names})

    def chance(self, measure: Measure) -> float | None:
        levels = [found.chance for found in self.having(measure) if found.chance is not None]
        known = measure in _HAVE_CHANCE and 0 < len(levels) == len(self.having(measure))
        return float(np.mean(levels)) if known else None

    @property
    def finite(self) -> bool:
        return all(math.isfinite(score.value) for found in self.sets.values() for score in found.scores.values())


def suite_scores(result: Result) -> SuiteScores:
    """Reduces a result to scores that can be paired with other runs'."""
    sets = {name: _set_scores(name, found) for name, found in result.sets.items()}
    fingerprint = tuple(sorted((name, found.fingerprint, len(found.ids)) for name, found in result.sets.items()))
    counts = sum((Counter(found.counts) for found in result.sets.values()), Counter[str]())
    about = result.missing, result.settings.limit, dict(counts), result.native_scorer
    return SuiteScores(result.name, sets, fingerprint, *about)


def _set_scores(name: str, result: SetResult) -> SetScores:
    """Each resample takes its own median over prompts, with the same examples under every prompt."""
    examples = len(result.ids)
    weights = {name: np.vstack([np.ones(examples), draws(name, examples)])}

    def score(table: np.ndarray, per: np.ndarray | None = None) -> Score:
        found = aggregate({name: table}, weights, None if per is None else {name: per})
        return Score(float(found[0]), found[1:], examples)

    scores = {measure: score(result.table(measure.key)) for measure in SUITE_MEASURES if result.has(measure.key)}
    if result.has("logprob"):
        scores[ANSWER_BITS] = score(-result.table("logprob") / math.log(2), result.table("bytes"))
    over_prompts = {}
    for measure in (x for x in _HAVE_CHANCE if x in scores and len(result.prompts) > 1):
        each = prompt_scores(result.table(measure.key), weights[name])
        for way, found in {"mean": np.nanmean(each, axis=-1), "best": np.nanmax(each, axis=-1)}.items():
            over_prompts[measure, way] = Score(float(found[0]), found[1:], examples)
    return SetScores(scores, result.chance, examples, len(result.prompts), over_prompts)


def _mean(scores: Sequence[Score]) -> Score:
    value, resampled = np.mean([x.value for x in scores]), np.mean([x.resampled for x in scores], axis=0)
    return Score(float(value), resampled, min(x.examples for x in scores))
