"""The clock that the training benchmarks share."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def median_seconds(step: Callable[[], Any], wait: Callable[[Any], Any], seconds: float) -> float:
    """Of one step, over laps of about a second. Within a lap, steps are queued as in training."""

    def lap(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        wait(result)
        return (time.perf_counter() - start) / steps

    lap(2)
    steps = max(round(1 / (once := lap(1))), 1)
    return statistics.median(lap(steps) for _ in range(max(round(seconds / steps / once), 3)))
