"""From stored or live data, through an objective and a layout, to batches."""

import collections
import concurrent.futures
import itertools
from collections.abc import Generator, Iterator
from typing import TypeVar

import numpy as np

from t5x_like.batch import Architecture, Batch, Examples, InPlace, Pair, Ragged, RowShape
from t5x_like.data.config import DataConfig
from t5x_like.data.layouts import lay_out, row_shape
from t5x_like.data.supply import StoredSupply, Supply
from t5x_like.errors import UserError
from t5x_like.objectives import Lengths, Objective, Random

T = TypeVar("T")


def open_supply(config: DataConfig) -> Supply:
    if not config.task:
        return StoredSupply(config.path)
    from t5x_like.data.live import LiveSupply  # It imports TensorFlow.

    return LiveSupply(config)


class Loader:
    """Plain text goes through `objective`. Pairs are packed as they are, and need none."""

    def __init__(self, supply: Supply, config: DataConfig, architecture: Architecture, objective: Objective) -> None:
        self.supply, self.architecture, self.objective = supply, architecture, objective
        pairs = Lengths(0, config.input_length, config.target_length)
        self.lengths = pairs if supply.has_inputs else objective.lengths(config.length)
        self.shape: RowShape
        self.shape, self.examples_per_row = row_shape(architecture, self.lengths)

    def batches(self, rows: int, seed: int, first_row: int = 0, split: str = "train") -> Iterator[Batch]:
        """Endless. Row n of a run is the same whatever the batch size, and wherever the run was resumed."""
        for examples, row in self._examples(rows, seed, first_row, split):
            yield lay_out(self.architecture, examples, row, self.shape, self.supply.tokenizer.vocabulary.start)

    def _examples(self, rows: int, seed: int, first_row: int, split: str) -> Iterator[tuple[Examples, np.ndarray]]:
        if self.supply.has_inputs:
            yield from self.supply.pairs(split, seed, first_row, rows, (self.lengths.inputs, self.lengths.targets))
        first, count = first_row * self.examples_per_row, rows * self.examples_per_row
        text = self.supply.text(split, seed, first, count, self.lengths.raw, self.objective.document_ends)
        row = np.arange(count) // self.examples_per_row
        for start, tokens in zip(itertools.count(first, count), text):
            random = Random(seed, np.arange(start, start + count))
            examples = self.objective(tokens, random, self.supply.tokenizer.vocabulary)
            self._check(examples, row, ids=start == first)
            yield examples, row

    def _check(self, examples: Examples, row: np.ndarray, ids: bool) -> None:
        """An objective may be a user's own, and a wrong length would otherwise fail far from its cause."""
        name, size = type(self.objective).__name__, self.supply.tokenizer.vocabulary.size
        sides = examples[:1] if isinstance(examples, InPlace) else examples if isinstance(examples, Pair) else [None]
        for side in sides:
            if not isinstance(side, Ragged) or side.values.dtype.kind not in "iu" or len(side.values) != len(row):
                raise UserError(f"{name} must return a Pair or InPlace of Ragged integers, with a row for each it got.")
            if ids and (flat := side.flat).size and not 0 <= flat.min() <= flat.max() < size:
                raise UserError(f"{name} gave ids from {flat.min()} to {flat.max()}. Keep them under {size}.")
        if isinstance(examples, InPlace):
            found = examples.tokens.lengths, (examples.tokens.valid & (examples.weights > 0)).sum(axis=1)
        else:
            found = examples.inputs.lengths, examples.targets.lengths
        for field, lengths in zip(("inputs", "targets"), found, strict=True):
            if (longest := int(np.bincount(row, lengths).max())) > getattr(self.lengths, field):
                raise UserError(
                    f"{name} gave {field} of {longest} tokens, and its lengths() states at "
                    f"most {getattr(self.lengths, field)}. Make the two agree."
                )


def prefetch(items: Iterator[T], depth: int = 2) -> Generator[T, None, None]:
    """Keeps `depth` items of an endless iterator ready, from a thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        ahead = collections.deque(thread.submit(next, items) for _ in range(depth))
        while True:
            ahead.append(thread.submit(next, items))
            yield ahead.popleft().result()
