"""A sweep's decisions as plain JSON."""

from typing import Any

from t5x_like.study.analysis.decision import Decision, Standing, decisions
from t5x_like.study.analysis.measures import Measure
from t5x_like.study.analysis.runs import Sweep


def recommendations(sweep: Sweep) -> dict[str, dict[str, Any]]:
    """Gives, for each use, the cell to choose, with its score, its costs and the baseline. Accuracies are fractions.

    `cell` is None unless the best cell beats the baseline. The figures are those of `best` either way.
    """
    return {decision.use: recommendation(decision) for decision in decisions(sweep)}


def recommendation(decision: Decision) -> dict[str, Any]:
    """Gives one use's entry of `recommendations`."""
    best = decision.best
    return {
        "cell": decision.recommended.name if decision.recommended else None,
        "best": best.cell.name if best else None,
        "metric": decision.measure.quantity if best else None,
        "lower_is_better": decision.measure.lower_is_better if best else None,
        "baseline": float(decision.baseline) if best else None,
        "baseline_name": decision.baseline_name if best else None,
        "beats_baseline": bool(decision.beats_baseline),
        "significant": bool(decision.significant),
        "level_with": [cell.name for cell in decision.contenders],
        "pretraining_helped": decision.pretraining_helped,
    } | figures(best, decision.measure)


def figures(standing: Standing | None, measure: Measure) -> dict[str, float | None]:
    """Gives a cell's score, the ends of its 95% confidence interval, and its costs. What is unknown is None."""
    found, serving = (standing.estimate, standing.serving) if standing else (None, None)
    low, high = map(float, measure.interval(found)) if found and found.margin is not None else (None, None)
    return {
        "score": float(found.mean) if found else None,
        "low": low,
        "high": high,
        "train_flops": float(standing.train_flops) if standing else None,
        "serve_flops": serving.flops if serving else None,
        "cache_bytes": serving.cache_bytes if serving else None,
        "latency_seconds": serving.seconds if serving else None,
    }
