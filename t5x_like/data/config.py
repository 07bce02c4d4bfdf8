"""Where a run's data comes from, and how long its rows are."""

import dataclasses

from t5x_like.errors import UserError, at_least


@dataclasses.dataclass(frozen=True)
class DataConfig:
    path: str = ""  # A store, or several with weights: "web=3,books=1".
    task: str = ""  # A seqio Task or Mixture to run live, in place of a store.
    length: int = 128  # Tokens of one example of plain text: its inputs and targets together.
    input_length: int = 512  # This and the next: a row of packed pairs, for data that has inputs and targets.
    target_length: int = 128

    def __post_init__(self) -> None:
        at_least(2, self, "data.", "length", "input_length", "target_length")
        if self.path and self.task:
            raise UserError("data.path and data.task are both set. Keep one: a store, or a live seqio Task.")
