"""What a run's folder holds of each use: a file in uses/, which a report reads without JAX."""

import dataclasses
import functools
from pathlib import Path

from t5x_like.config import schema
from t5x_like.storage.records import write_record
from t5x_like.study.sweep.folder import PRETRAIN, SweepFolder
from t5x_like.study.sweep.reading import FORMAT_VERSION, read_if_sound

CONTINUATION, INFILLING, TRANSFER = "continuation", "infilling", "transfer"
PROBES = REVERSAL_FORWARD, REVERSAL_BACKWARD, RECALL = "reversal_forward", "reversal_backward", "recall"
HELD_OUT_TASK = "held_out_task"  # A validation file's column, if its rows are of tasks that were not trained on.


@dataclasses.dataclass(frozen=True)
class Serving:
    """Says what one request of a use costs."""

    request: str  # In words, such as "96 tokens in and 32 out".
    flops: float
    cache_bytes: int
    seconds: float  # The measured latency, in a batch of one.
    device: str


@dataclasses.dataclass(frozen=True)
class UseScore:
    """Holds one model's score on one use, and a baseline's, on each example or group of examples.

    A score is the sum of its values over the sum of the `weights`.
    """

    use: str
    step: int = 0
    cannot: str = ""  # Why the model cannot serve the use. It then has no score.
    metric: str = ""
    lower_is_better: bool = False
    percent: bool = False
    method: str = ""  # How this model was asked, in words.
    fingerprint: str = ""  # Of the examples. Only scores that share it are compared.
    examples: int = 0
    weights: tuple[float, ...] = ()
    values: tuple[float, ...] = ()
    baseline: str = ""  # What it is, in words.
    baseline_values: tuple[float, ...] = ()
    serving: Serving | None = None  # It is measured for one seed of a cell.

    def save(self, run: Path) -> None:
        write_record(use_file(run, self.use), dataclasses.asdict(self), FORMAT_VERSION)


def use_file(run: Path, use: str) -> Path:
    """Returns the path of a run's score on one use."""
    return run / "uses" / f"{use}.json"


def uses_of(folder: SweepFolder, stage: str) -> list[str]:
    """Names the uses that a stage's runs are scored on. A task's has the name of its stage, in a control's runs too."""
    record = folder.stage(stage)
    if record.kind == "downstream":
        return [record.control_of or stage] if folder.uses else []
    is_pretrained = stage == PRETRAIN or record.is_other_budget
    return [use for use in folder.uses if use in (CONTINUATION, INFILLING, *PROBES)] if is_pretrained else []


def read_uses(run: Path) -> dict[str, UseScore]:
    """Reads the scores in a run's folder, by the use's name. One that is damaged is left out, with a warning."""
    parse = functools.partial(schema.build, UseScore)
    found = (read_if_sound(file, parse, "A sweep scores it again.") for file in sorted((run / "uses").glob("*.json")))
    return {score.use: score for score in found if score}
