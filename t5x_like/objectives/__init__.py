"""Objectives turn rows of text into examples. They know no architecture, and need NumPy alone."""

from t5x_like.batch import InPlace, Pair, Ragged
from t5x_like.objectives import language_modelling, masked_lm, span_corruption  # noqa: F401  (They register.)
from t5x_like.objectives.contract import Lengths, Objective, get_objective, register
from t5x_like.objectives.random import Random

__all__ = ["InPlace", "Lengths", "Objective", "Pair", "Ragged", "Random", "get_objective", "register"]
