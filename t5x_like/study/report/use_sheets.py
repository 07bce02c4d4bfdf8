"""The numbers behind the recommendations, as CSV."""

from collections.abc import Iterator, Sequence
from typing import Any

from t5x_like.study.analysis import words
from t5x_like.study.analysis.decision import Decision, Standing
from t5x_like.study.analysis.recommendations import figures, recommendation
from t5x_like.study.analysis.runs import Sweep
from t5x_like.study.analysis.statistics import Estimate
from t5x_like.study.report.spreadsheets import as_csv

Decided = Sequence[tuple[Sweep, Sequence[Decision]]]

_COSTS = ["train_flops", "serve_flops", "cache_bytes", "latency_seconds"]
_RECOMMENDATIONS = [
    *("sweep", "use", "cell", "best", "metric", "lower_is_better", "score", "low", "high", "baseline"),
    *("baseline_name", "beats_baseline", "significant", "level_with", *_COSTS, "pretraining_helped"),
]
_USES = [
    *("sweep", "use", "cell", "status", "budget_share", "metric", "seeds", "score", "low", "high", "baseline"),
    *("beats_baseline", "behind", "behind_low", "behind_high", "scratch", "gain", "gain_low", "gain_high"),
    *(*_COSTS, "pairs", "pairs_agreeing", "method", "reason", "equal"),
]


def recommendations(decided: Decided) -> str:
    """Writes a row for each use."""
    rows = [
        recommendation(decision)
        | {"sweep": sweep.label, "use": decision.use, "level_with": " ".join(x.name for x in decision.contenders)}
        for sweep, decisions in decided
        for decision in decisions
    ]
    return as_csv(_RECOMMENDATIONS, rows)


def uses(decided: Decided) -> str:
    """Writes a row for each cell on each use at each budget, and for each public model."""
    rows = [
        {"sweep": sweep.label, "use": decision.use, "metric": decision.measure.quantity} | row
        for sweep, decisions in decided
        for decision in decisions
        for row in _rows(decision)
    ]
    return as_csv(_USES, rows)


def _rows(decision: Decision) -> Iterator[dict[str, Any]]:
    for standing in decision.standings:
        row = _scored(decision, standing) | {"budget_share": 1}
        if standing.cell in decision.scratch:
            control, added = decision.scratch[standing.cell]
            row |= {"scratch": control.mean} | _gap("gain", decision, added)
        yield row
    for status, reasons in (("cannot", decision.cannot), ("unscored", decision.unscored)):
        yield from ({"cell": x.name, "status": status, "budget_share": 1, "reason": why} for x, why in reasons.items())
    for at in filter(None, [*(at for at in decision.budgets if at.share != 1), decision.rematched]):
        about: dict[str, Any] = {"pairs": at.pairs, "pairs_agreeing": at.pairs_agreeing}
        about |= {"equal": at.match} if at.match else {"budget_share": at.share}
        yield from (_scored(decision, standing) | about for standing in at.standings)
    for name, record in decision.public.items():
        row = {"cell": words.without_root(name), "status": "public", "method": record.method, "reason": record.cannot}
        yield row | ({} if record.cannot else {"score": sum(record.values) / sum(record.weights)})


def _scored(decision: Decision, standing: Standing) -> dict[str, Any]:
    row = {name: getattr(standing, name) for name in ("seeds", "baseline", "beats_baseline", "method")}
    row |= {"cell": standing.cell.name, "status": "scored"} | figures(standing, decision.measure)
    return row | (_gap("behind", decision, standing.behind) if standing.behind else {})


def _gap(name: str, decision: Decision, gap: Estimate) -> dict[str, float]:
    if gap.margin is None:
        return {name: gap.mean}
    low, high = decision.measure.interval(gap, is_gap=True)
    return {name: gap.mean, f"{name}_low": low, f"{name}_high": high}
