"""The clock and the summaries that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any


def median_seconds(step: Callable[[], Any], wait: Callable[[Any], Any], seconds: float) -> float:
    """Of one step, over three laps or more, of a second at most. Within a lap, steps are queued as in training."""

    def lap(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        wait(result)
        return (time.perf_counter() - start) / steps

    lap(2)
    steps = max(round(min(seconds / 3, 1) / (once := lap(1))), 1)
    return statistics.median(lap(steps) for _ in range(max(round(seconds / steps / once), 3)))


def spread(values: Iterable[float]) -> dict[str, Any]:
    """Summarizes one figure over a benchmark's rounds."""
    ordered = sorted(values)
    return {"median": statistics.median(ordered), "range": [ordered[0], ordered[-1]]}
