"""What cells are compared on."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from t5x_like.study.statistics import ratio_scores


@dataclasses.dataclass(frozen=True)
class Measure:
    key: str  # Its column in the CSV files.
    quantity: str
    format: str
    lower_is_better: bool

    @property
    def title(self) -> str:
        return f"{self.quantity}, {self.format}"

    @property
    def sign(self) -> int:
        """Times this, a smaller value is a better one."""
        return 1 if self.lower_is_better else -1

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.quantity == "Accuracy" else f"{value:.3f}"


BITS = Measure("bits_per_byte", "Bits per byte", "plain prompt", lower_is_better=True)
NATIVE_BITS = Measure("native_bits_per_byte", "Bits per byte", "own format", lower_is_better=True)
ACCURACY = Measure("accuracy", "Accuracy", "plain prompt", lower_is_better=False)
NATIVE_ACCURACY = Measure("native_accuracy", "Accuracy", "own format", lower_is_better=False)
MEASURES = (BITS, ACCURACY, NATIVE_BITS, NATIVE_ACCURACY)


class Score(NamedTuple):
    value: float
    stderr: float  # Over examples.
    per_example: np.ndarray  # Its mean is `value`.


def read_scores(evaluation: dict[str, Any]) -> dict[Measure, Score]:
    """The plain prompt is the own format of a model that has no other."""
    formats = evaluation["formats"]
    raw, native = formats["raw"], formats.get("native", formats["raw"])
    return {BITS: _bits(raw), ACCURACY: _accuracy(raw), NATIVE_BITS: _bits(native), NATIVE_ACCURACY: _accuracy(native)}


def _bits(scores: dict[str, Any]) -> Score:
    bits, size = (np.array(scores["per_example"][name], float) for name in ("bits", "bytes"))
    return Score(float(scores["bits_per_byte"]), scores["bits_per_byte_stderr"], ratio_scores(bits, size))


def _accuracy(scores: dict[str, Any]) -> Score:
    correct = np.array(scores["per_example"]["correct"], float)
    return Score(float(scores["accuracy"]), scores["accuracy_stderr"], correct)
