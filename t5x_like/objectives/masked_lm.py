"""BERT's objective (Devlin et al. 2019), with fresh masks on each pass."""

import numpy as np

from t5x_like.batch import InPlace, Ragged
from t5x_like.errors import UserError
from t5x_like.objectives.contract import Lengths, Objective, register
from t5x_like.objectives.random import Random
from t5x_like.vocabulary import Vocabulary


@register("masked_lm")
class MaskedLanguageModelling(Objective):
    """A row is `[CLS] text [SEP]`. Of the picked tokens 80% are masked, 10% random and 10% kept."""

    rate: float = 0.15

    document_ends = False

    def __post_init__(self) -> None:
        if not 0 < self.rate < 1:
            raise UserError(f"objective_args.rate is {self.rate}. It must be between 0 and 1.")

    def lengths(self, length: int) -> Lengths:
        if length < 3:
            raise UserError(f"masked_lm needs a data.length of at least 3, not {length}.")
        return Lengths(raw=length - 2, inputs=length, targets=min(max(1, round(self.rate * length)), length - 2))

    def __call__(self, tokens: np.ndarray, random: Random, vocabulary: Vocabulary) -> InPlace:
        if vocabulary.mask is None or vocabulary.cls is None or vocabulary.sep is None:
            raise UserError(
                "masked_lm needs mask, class and separator tokens. Let `t5x-like prepare` train a vocabulary."
            )
        rows, raw = tokens.shape
        labels = np.pad(tokens, ((0, 0), (1, 1)), constant_values=(vocabulary.cls, vocabulary.sep))
        count = self.lengths(raw + 2).targets
        picked = np.arange(rows)[:, None], 1 + random.choose(raw, count)
        action, any_token = random.uniform(count), random.integers(0, vocabulary.size, count)
        corrupted, weights = labels.copy(), np.zeros(labels.shape, np.float32)
        corrupted[picked] = np.select([action < 0.8, action < 0.9], [vocabulary.mask, any_token], labels[picked])
        weights[picked] = 1
        return InPlace(Ragged.full(corrupted), labels, weights)
