"""Answers the questions of a sweep's findings from its runs."""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from t5x_like.study.analysis.adaptations import same_loss
from t5x_like.study.analysis.measures import MEASURES, SUITE_MEASURES, Measure
from t5x_like.study.analysis.pairing import LOGGED, paired_curves
from t5x_like.study.analysis.pooling import PooledSpread, pooled_spread
from t5x_like.study.analysis.power import token_multiple
from t5x_like.study.analysis.runs import Cell, Sweep
from t5x_like.study.analysis.speedup import Curves, Speedup, final_speedup, reached_speedup
from t5x_like.study.analysis.statistics import Score, Spread, near_chance, spread
from t5x_like.study.analysis.suite_scores import SuiteScores
from t5x_like.study.analysis.verdicts import Judgment, PairedDifference, judge
from t5x_like.study.findings import CHANCE, HELDOUT, HOLM, SPEEDUP, Question, columns


class Answer(NamedTuple):
    """Holds the measured difference that answers one question."""

    lead: PairedDifference  # In the units shown. For a speed-up, how far it is above 1.
    seeds: int
    project: Callable[[int, float], PairedDifference]  # The lead with so many seeds, and so many times the examples.
    scores: tuple[float, ...] = ()  # Of first and second, over the seeds that they share.
    at_chance: tuple[bool, ...] = ()
    speedup: Speedup | None = None

    def ends(self, measure: Measure) -> tuple[float, float]:
        """The lead's interval, as far as it is possible: two percentages are at most 100 points apart."""
        most = 100 if measure.percent else math.inf
        return max(self.lead.low, -most), min(self.lead.high, most)


class _Unanswered(Exception):
    """Says why."""


class Evidence:
    """Answers the questions of a sweep's findings from its runs."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep

    @functools.cached_property
    def judgments(self) -> dict[str, Judgment]:
        """By column."""
        findings, statistics = self.sweep.findings, self.sweep.statistics
        return {column: judge(findings, self._lead, column, statistics) for column in columns(findings)}

    def answer(self, question: Question, confidence: float) -> Answer | str:
        """Or why there is none."""
        try:
            return (self._race if question.source == SPEEDUP else self._compare)(question, confidence)
        except _Unanswered as reason:
            return str(reason)

    def tokens_needed(self, question: Question, lead: PairedDifference) -> float | str:
        """As a multiple of those trained, or why the runs cannot say."""
        if question.source != HELDOUT or (measure := measure_of(question)) not in LOGGED:
            return "measured only once a run"
        cells = [self._model(name) for name in (question.first, question.second)]
        if any(cell.record and not cell.record.open_ended for cell in cells):
            return "the rate decays, so a curve is not that of a longer run"
        if (curves := paired_curves(cells[0], cells[1], LOGGED[measure])) is None:
            return "not measured during training"
        first, second = curves
        if not math.isclose(first.tokens[-1], second.tokens[-1], rel_tol=0.02):
            return "the two differ in tokens"
        behind = np.array([np.interp(first.tokens, second.tokens, row) for row in second.losses])
        return token_multiple(lead, question.within, Curves(first.tokens, behind - first.losses))

    def _lead(self, question: Question, confidence: float) -> PairedDifference | None:
        found = self.answer(question, confidence)
        return found.lead if isinstance(found, Answer) else None

    def _race(self, question: Question, confidence: float) -> Answer:
        adapted, scratch = self._model(question.first), self._model(question.second)
        if not same_loss(adapted, scratch):
            raise _Unanswered("The two held-out losses are of different tasks.")
        if (curves := paired_curves(adapted, scratch)) is None:
            raise _Unanswered("No seed has a held-out loss for both.")
        read = functools.partial(final_speedup if question.measure == "final" else reached_speedup, *curves, confidence)

        def project(seeds: int, _: float) -> PairedDifference:
            found = read(seeds)
            return PairedDifference(found.value - 1, found.low - 1, found.high - 1)

        seeds = len(curves[0].losses)
        return Answer(project(seeds, 1), seeds, project, speedup=read())

    def _compare(self, question: Question, confidence: float) -> Answer:
        measure = measure_of(question)
        cells = [self._model(name) for name in (question.first, question.second) if name != CHANCE]
        if question.source == HELDOUT and len({cell.probe for cell in cells}) > 1:
            raise _Unanswered("The two were scored on different held-out texts.")
        sources = question.source, question.scope.against or question.source
        scored = (self._scores(cell, source, question) for cell, source in zip(cells, sources, strict=False))
        by_seed, levels = zip(*scored, strict=True)
        if not (seeds := sorted(set.intersection(*map(set, by_seed)))):
            raise _Unanswered("No seed has a score for both.")
        sides, chance = [[scores[seed] for seed in seeds] for scores in by_seed], levels[0]
        means = [float(np.mean([score.value for score in side])) for side in sides]
        at_chance = [chance is not None and near_chance(side, chance) for side in sides]
        if question.second == CHANCE:
            if chance is None:
                raise _Unanswered(f"{question.metric} has no chance level.")
            gaps, means, at_chance = [score - chance for score in sides[0]], [*means, chance], [*at_chance, False]
        else:
            gaps = [first - second for first, second in zip(*sides, strict=True)]

        leads = [-measure.sign * measure.scale * gap for gap in gaps]
        mean = float(np.mean([lead.value for lead in leads]))
        noise: Spread | PooledSpread | None = spread(leads)
        if self.sweep.statistics == HOLM and question.second != CHANCE:
            noise = pooled_spread(*([measure.scale * score for score in side] for side in sides))
        identical = not any(gap.value or gap.resampled.any() for gap in gaps)

        def project(count: int, times: float) -> PairedDifference:
            if noise is None:
                return PairedDifference(mean)
            margin = noise.margin(confidence, count, times)
            return PairedDifference(mean, mean - margin, mean + margin, all(at_chance), identical)

        return Answer(project(len(seeds), 1), len(seeds), project, tuple(means), tuple(at_chance))

    def _scores(self, cell: Cell, source: str, question: Question) -> tuple[dict[int, Score], float | None]:
        """By seed, with the chance level."""
        measure, scope = measure_of(question), question.scope
        if source == HELDOUT:
            if cell.probe is None:
                raise _Unanswered(f"The stage {cell.stage} has no held-out text.")
            choices = next(run.evaluation["choices"] for run in cell.finished if run.evaluation)
            return cell.scores(measure), 1 / choices if measure.percent else None
        shared = self._suite(question.source).sets.keys() & self._suite(scope.against or source).sets.keys()

        def on(names: Collection[str]) -> dict[int, Score]:
            if not (sets := shared.intersection(names)):
                raise _Unanswered(f"The sets to compare on are not among those of {source} that were scored.")
            runs = {run.entry.seed: run.suites[source].only(sets) for run in cell.finished if source in run.suites}
            if not (scores := {seed: x for seed, own in runs.items() if (x := own.score(measure, scope.prompts))}):
                raise _Unanswered(f"{cell.stage}/{cell.name} has no {source}/{measure.key}.")
            return scores

        scores = on(scope.sets or shared)
        if scope.minus:
            return {seed: scores[seed] - score for seed, score in on(scope.minus).items()}, None
        return scores, self._suite(source).only(shared.intersection(scope.sets or shared)).chance(measure)

    def _suite(self, name: str) -> SuiteScores:
        if (suite := self.sweep.suite(name)) is None:
            raise _Unanswered(f"The suite {name} was not evaluated.")
        return suite

    def _model(self, name: str) -> Cell:
        cells = self.sweep.named(name)
        if not cells:
            stage = name.partition("/")[0]
            ran = any(cell.stage == stage for cell in self.sweep.models)
            raise _Unanswered(f"The sweep has no {name}." if ran else f"The stage {stage} did not run.")
        if not (best := max(cells, key=lambda cell: len(cell.finished))).finished:
            raise _Unanswered(f"No run of {name} has finished.")
        return best


def measure_of(question: Question) -> Measure:
    """Returns the measure that a question asks about."""
    measures = MEASURES if question.source == HELDOUT else SUITE_MEASURES
    return next(measure for measure in measures if measure.key == question.measure)
