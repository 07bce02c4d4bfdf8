"""Which cell to choose for each use of the pretrained models, and how sure that choice is."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from t5x_like.study.analysis.baseline import beats_baseline
from t5x_like.study.analysis.measures import Measure
from t5x_like.study.analysis.pooling import pooled_difference
from t5x_like.study.analysis.runs import Cell, Sweep
from t5x_like.study.analysis.statistics import Estimate, Score, crossed_estimate, estimate_over_examples, is_tie
from t5x_like.study.analysis.use_scores import UseRecords, examples_of, is_sound, scores_of, use_records
from t5x_like.study.sweep.folder import PRETRAIN, StageRecord
from t5x_like.study.uses.record import Serving, UseScore


@dataclasses.dataclass(frozen=True)
class Standing:
    """Holds one cell's result on one use."""

    cell: Cell  # Of pretraining.
    estimate: Estimate  # Over seeds and examples. One seed gives no margin.
    behind: Estimate | None  # How much worse than the best, paired. None for the best, or if they share no seed.
    method: str
    serving: Serving | None
    train_flops: float  # Of one run's pretraining.
    seeds: int = 1
    baseline: float = math.nan  # Its own: one that is fitted to a run's tokens differs between cells.
    beats_baseline: bool = False
    tied: bool = False  # It is not the best, but has the same mean.
    as_trained: Estimate | None = None  # The same mean, over examples only: of these models, and not of other seeds.


@dataclasses.dataclass(frozen=True)
class BudgetRanking:
    """Holds the ranking at one share of the budget. `pairs_agreeing` over `pairs` is the decision accuracy."""

    share: float
    standings: list[Standing]
    pairs: int  # Of the cells that have a score both here and at the largest budget.
    pairs_agreeing: int  # In the same order at both, or tied at both.
    match: str = ""  # What the cells have equal, if that is not what the grid matches. `share` is then 1.


@dataclasses.dataclass(frozen=True)
class Decision:
    """Holds the ranking of the cells on one use, and the recommendation that follows from it."""

    use: str
    measure: Measure
    standings: list[Standing]  # The best is first: the highest mean of those that beat the baseline, if any does.
    cannot: dict[Cell, str]
    baseline: float  # That of the best cell. It is NaN while no cell has a score.
    baseline_name: str
    scratch: dict[Cell, tuple[Estimate, Estimate]]  # The control's score, and how much better pretraining made it.
    public: dict[str, UseScore]  # Scores on the cells' examples, or why there can be none.
    budgets: list[BudgetRanking]  # Smallest first, with the whole budget among them. Empty without branches.
    unscored: dict[Cell, str] = dataclasses.field(default_factory=dict)  # Why a cell that could has no score.
    rematched: BudgetRanking | None = None  # With equal FLOPs in the place of equal tokens, or the other way round.

    @property
    def best(self) -> Standing | None:
        return self.standings[0] if self.standings else None

    @property
    def beats_baseline(self) -> bool:
        return bool(self.best and self.best.beats_baseline)

    @property
    def recommended(self) -> Cell | None:
        return self.best.cell if self.best and self.beats_baseline else None

    @property
    def contenders(self) -> list[Cell]:
        """The other cells that might be as good as the best."""
        return [x.cell for x in self.standings[1:] if x.tied or not (x.behind and x.behind.above_zero)]

    @property
    def best_or_level(self) -> set[Cell]:
        """The best cell and its contenders, whether or not they beat the baseline."""
        return {self.best.cell, *self.contenders} if self.best else set()

    @property
    def significant(self) -> bool:
        """The best leads every other cell. Two-sided intervals allow for its having been picked as the best."""
        return len(self.standings) > 1 and not self.contenders

    @property
    def pretraining_helped(self) -> bool | None:
        """Says whether the best cell significantly beats itself from random weights, or is None if that is untested."""
        if not self.best or self.best.cell not in self.scratch:
            return None
        _, gain = self.scratch[self.best.cell]
        return None if gain.margin is None else bool(gain.above_zero)


def decisions(sweep: Sweep) -> list[Decision]:
    """Decides each of the grid's uses, and then each downstream task. A grid without uses gives none."""
    if not sweep.folder.uses:
        return []
    stages = dict.fromkeys(sweep.folder.uses, sweep.stage(PRETRAIN))
    stages |= {stage.name: stage for stage in _tasks(sweep) if not sweep.folder.is_repeat(stage)}
    return [_decide(sweep, use, stage) for use, stage in stages.items()]


def _tasks(sweep: Sweep) -> list[StageRecord]:
    return [stage for stage in sweep.folder.stages if stage.kind == "downstream" and not stage.control_of]


def _decide(sweep: Sweep, use: str, stage: StageRecord) -> Decision:
    records = use_records(sweep, stage, use)
    sample = records.sample or UseScore(use)
    measure = Measure(use, sample.metric, "", sample.lower_is_better, sample.percent)
    standings = _standings(records, measure, _flops(sweep, sweep.stage(PRETRAIN)))

    scratch: dict[Cell, tuple[Estimate, Estimate]] = {}
    for control in (x for x in sweep.folder.stages if x.control_of == stage.name):
        scratch |= _added(records, use_records(sweep, control, use, sample), measure)
    others = []
    for branch, repeat in _branches(sweep, stage):
        found = _standings(use_records(sweep, repeat, use, sample), measure, _flops(sweep, branch))
        others.append(BudgetRanking(branch.share or 1.0, found, *agreement(found, standings), branch.match))
    early = sorted((at for at in others if not at.match), key=lambda at: at.share)
    public = {name: _comparable(uses[use], sample) for name, uses in sweep.public.items() if use in uses}
    return Decision(
        use=stage.title or use,
        measure=measure,
        standings=standings,
        cannot=records.cannot,
        baseline=standings[0].baseline if standings else math.nan,
        baseline_name=sample.baseline,
        scratch=scratch,
        public=public,
        budgets=[*early, BudgetRanking(1.0, standings, *agreement(standings, standings))] if early else [],
        rematched=next((at for at in others if at.match), None),
        unscored=records.unscored,
    )


def _comparable(public: UseScore, like: UseScore) -> UseScore:
    if public.cannot or (is_sound(public) and examples_of(public) == examples_of(like)):
        return public
    return UseScore(public.use, cannot="It has no score on the same examples as the cells.")


def _flops(sweep: Sweep, pretraining: StageRecord) -> dict[str, float]:
    """Gives what each cell's pretraining cost at one of its budgets, by the cell's name."""
    stage, share = (PRETRAIN, pretraining.share) if pretraining.share else (pretraining.name, 1)
    return {cell.name: share * cell.budget["flops"] for cell in sweep.models if cell.stage == stage and cell.record}


def _standings(records: UseRecords, measure: Measure, flops: Mapping[str, float]) -> list[Standing]:
    scores = {cell: scores_of(seeds) for cell, seeds in records.scored.items()}
    found = []
    for cell, seeds in records.scored.items():
        baselines = scores_of(seeds, baseline=True)
        estimate = crossed_estimate(own := list(scores[cell].values()))
        baseline = float(np.mean([score.value for score in baselines.values()]))
        beats = beats_baseline([measure.sign * (baselines[seed] - scores[cell][seed]) for seed in seeds], len(scores))
        standing = Standing(
            cell,
            estimate,
            behind=None,
            method=next(iter(seeds.values())).method,
            serving=next((record.serving for record in seeds.values() if record.serving), None),
            train_flops=flops.get(cell.name, math.nan),
            seeds=len(seeds),
            baseline=baseline,
            beats_baseline=beats and not is_tie(estimate.mean, baseline),
            as_trained=estimate_over_examples(own),
        )
        found.append(standing)
    if not found:
        return []

    order = sorted(found, key=lambda x: measure.sign * x.estimate.mean)
    top = next((x for x in order if x.beats_baseline), order[0])
    # Rounding must not settle a tie, so the grid's order does.
    best = next(x for x in found if _order(x, top) == 0 and x.beats_baseline == top.beats_baseline)

    def placed(other: Standing) -> Standing:
        behind = _lead(scores[best.cell], scores[other.cell], measure)
        return dataclasses.replace(other, behind=behind, tied=_order(best, other) == 0)

    return [best, *(placed(other) for other in order if other is not best)]


def _lead(first: Mapping[int, Score], second: Mapping[int, Score], measure: Measure) -> Estimate | None:
    """How much better the first is, on the seeds that both have."""
    if not (seeds := [seed for seed in first if seed in second]):
        return None
    ahead, behind = ([-measure.sign * side[seed] for seed in seeds] for side in (first, second))
    return pooled_difference(ahead, behind)


def _order(first: Standing, second: Standing) -> int:
    one, other = first.estimate.mean, second.estimate.mean
    return 0 if is_tie(one, other) else 1 if one > other else -1


def _added(pretrained: UseRecords, controls: UseRecords, measure: Measure) -> dict[Cell, tuple[Estimate, Estimate]]:
    after = {cell: scores_of(seeds) for cell, seeds in pretrained.scored.items()}
    before = {cell: scores_of(seeds) for cell, seeds in controls.scored.items()}
    return {
        cell: (crossed_estimate(list(scores.values())), added)
        for cell, scores in before.items()
        if (added := _lead(after.get(cell, {}), scores, measure))
    }


def _branches(sweep: Sweep, stage: StageRecord) -> list[tuple[StageRecord, StageRecord]]:
    """Pairs each of pretraining's other budgets with the stage that repeats `stage` at it."""
    if stage.kind != "downstream":
        return [(x, x) for x in sweep.folder.stages if x.is_other_budget]
    repeats = [x for x in _tasks(sweep) if (x.title or x.name) == (stage.title or stage.name)]
    return [(sweep.stage(x.after), x) for x in repeats if sweep.folder.is_repeat(x)]


def agreement(small: Sequence[Standing], large: Sequence[Standing]) -> tuple[int, int]:
    """Counts the pairs of cells that two rankings share, and those of them that they put in the same order."""
    later = {x.cell: x for x in large}
    pairs = list(itertools.combinations([x for x in small if x.cell in later], 2))
    return len(pairs), sum(_order(a, b) == _order(later[a.cell], later[b.cell]) for a, b in pairs)
