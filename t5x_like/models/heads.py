"""From hidden states to logits, and from logits to the terms of a loss."""

from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from t5x_like.batch import Batch
from t5x_like.kernels.loss import cross_entropy
from t5x_like.models.config import ModelConfig
from t5x_like.models.initialisers import initialiser, on_axes
from t5x_like.models.layers import ACTIVATIONS, dense, norm


class Output(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, embedding: jax.Array) -> jax.Array:
        c = self.config
        if c.output_transform:
            x = ACTIVATIONS[c.activation](dense(c, c.width, ("embed", None), "mlp", "transform")(x))
            x = norm(c, "transform_norm")(x)
        if c.tie_embeddings:
            kernel = embedding.T
            x = x * c.width**-0.5 if c.scale_tied_logits else x
        else:
            init = on_axes(initialiser(c, "logits"), ("embed", "vocab"))
            kernel = self.param("kernel", init, (c.width, c.vocab_size))
        logits = jnp.dot(x, kernel.astype(x.dtype), preferred_element_type=jnp.float32)
        if c.output_bias:
            logits += self.param("bias", nn.initializers.zeros, (c.vocab_size,))
        return nn.with_logical_constraint(logits, ("batch", "length", "vocab"))


class Term(NamedTuple):
    """One part of a loss. It is divided once, by its weight over the global batch."""

    sum: jax.Array
    weight: jax.Array


Terms: TypeAlias = dict[str, Term]


def token_terms(logits: jax.Array, batch: Batch, label_smoothing: float = 0.0, z_loss: float = 0.0) -> Terms:
    losses, log_z = cross_entropy(logits, batch.labels, label_smoothing)
    weight = batch.weights.sum()
    terms = {"cross_entropy": Term((losses * batch.weights).sum(), weight)}
    if z_loss:
        terms["z_loss"] = Term(z_loss * (log_z**2 * batch.weights).sum(), weight)
    return terms
