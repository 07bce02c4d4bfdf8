"""Makes the first weights of one architecture from those of another's trained decoder."""

import jax
import jax.numpy as jnp
import numpy as np

from t5x_like.batch import Architecture
from t5x_like.config.model import ModelConfig
from t5x_like.models.positions import relative_bucket
from t5x_like.training.new_tokens import FlatParams


def from_decoder(params: FlatParams, config: ModelConfig, architecture: Architecture) -> FlatParams:
    """Returns a decoder's weights under the names that they have in another architecture."""
    decoder = {path: value for path, value in params.items() if path[0] == "decoder"}
    if architecture == "encoder":
        others = {path: value for path, value in params.items() if path not in decoder}
        return others | _as_encoder(decoder, config)
    if architecture == "encoder_decoder":
        # Training reuses each weight's buffer, so no two may share one.
        return params | jax.tree.map(jnp.copy, _as_encoder(decoder, config) | _cross_attention(decoder))
    return params


def decoder_alone(params: FlatParams) -> FlatParams:
    """Returns an encoder-decoder's weights without its encoder and its cross-attention."""
    reading = ("encoder", "encoder_embedding", "source_encoder", "source_embedding")
    return {
        path: value
        for path, value in params.items()
        if path[0] not in reading and not any(name.startswith("cross_attention") for name in path)
    }


def _as_encoder(decoder: FlatParams, config: ModelConfig) -> FlatParams:
    return {
        ("encoder", *path[1:]): _for_both_sides(value, config) if "relative_bias" in path else value
        for path, value in decoder.items()
    }


def _for_both_sides(table: jax.Array, config: ModelConfig) -> jax.Array:
    """An encoder's buckets are twice as wide. Each starts with the decoder's bias for a token so far back."""
    buckets, farthest = config.relative_buckets, config.relative_max_distance
    distances = np.arange(-farthest, farthest + 1)
    new = relative_bucket(distances, buckets, farthest, bidirectional=True)
    old = np.zeros(buckets, int)
    old[new] = relative_bucket(-abs(distances), buckets, farthest, bidirectional=False)
    return table[old]


def _cross_attention(decoder: FlatParams) -> FlatParams:
    """It starts as a copy of self-attention whose output is zero, so the decoder computes what it did before."""
    copies = {}
    for path, value in decoder.items():
        if len(path) > 3 and path[2] in ("attention", "attention_norm", "attention_output_norm"):
            copies[*path[:2], f"cross_{path[2]}", *path[3:]] = jnp.zeros_like(value) if path[3] == "out" else value
    return copies
