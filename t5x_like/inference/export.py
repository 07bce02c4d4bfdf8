"""Hands a model to transformers."""

from pathlib import Path

from t5x_like.inference.loading import load
from t5x_like.inference.model import Model
from t5x_like.interop.exporting import export_model
from t5x_like.interop.pretrained import Pretrained


def export(model_or_run: Model | str | Path, out: str | Path) -> str:
    """Writes a folder that transformers loads, into a new or empty `out`. Returns the class that loads it."""
    model = model_or_run if isinstance(model_or_run, Model) else load(model_or_run)
    return export_model(
        Pretrained(model.module, model.params, model.tokenizer, model.frame, model.decoder_start, model.generation), out
    )
