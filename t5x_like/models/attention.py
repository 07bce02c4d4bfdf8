"""The attention layer: projections, positions and the KV cache round the kernel."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from t5x_like.kernels.attention import attention_in_blocks
from t5x_like.kernels.cpu_attention import training_attention
from t5x_like.kernels.fused_attention import Target, fused_attention
from t5x_like.masks import Order, Visibility
from t5x_like.models.config import ModelConfig
from t5x_like.models.initialisers import Role
from t5x_like.models.layers import dense, dropout
from t5x_like.models.positions import rotate


class Memory(NamedTuple):
    """An encoder's output."""

    values: jax.Array  # [batch, length, width]
    visibility: Visibility


class Slots(NamedTuple):
    """Asks a stack to keep what its mixers will need of these tokens in the "cache" collection.

    The first call reads a context, padded on the left. Each later one reads a single token, which sees all before it.
    A memory's keys and values are computed once, into "memory_cache".
    """

    visibility: Visibility  # [batch, capacity], this call's tokens included. An empty slot has segment 0.
    start: jax.Array | int  # The slot of this call's first token.


class Heads(NamedTuple):
    """[batch, heads, length, size] each. There may be fewer heads of keys and values."""

    query: jax.Array
    key: jax.Array
    value: jax.Array


class Attention(nn.Module):
    """Self-attention, or cross-attention when given a memory. Other kinds of attention replace `mix`."""

    config: ModelConfig

    honours: ClassVar[Order] = Order.ANY
    takes_bias: ClassVar[bool] = True
    float32_residual: ClassVar[bool] = False

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        visibility: Visibility,
        slots: Slots | None,
        bias: jax.Array | None = None,
        memory: Memory | None = None,
    ) -> jax.Array:
        c, shape = self.config, x.shape
        if memory is not None and len(memory.values) < len(x):
            # Neighbouring rows that share a memory, as beams do, are one longer row of queries to it.
            x, visibility = jax.tree.map(lambda y: y.reshape(len(memory.values), -1, *y.shape[2:]), (x, visibility))

        def project(x: jax.Array, heads: int, role: Role, name: str) -> jax.Array:
            y = dense(c, heads * c.head_dim, ("embed", "heads"), role, name)(x)
            y = y.reshape(*x.shape[:2], heads, c.head_dim).swapaxes(1, 2)
            return nn.with_logical_constraint(y, ("batch", "heads", "length", None))

        def keys_and_values(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return project(x, c.key_heads, "attention", "key"), project(x, c.key_heads, "attention", "value")

        query = project(x, c.heads, "query", "query")
        if c.scale_attention:
            query *= c.head_dim**-0.5
        if memory is None:
            key, value = keys_and_values(x)
            if c.positions == "rope" or (c.position_bias and not self.takes_bias):
                query, key = (rotate(y, visibility.position, c.rope_base) for y in (query, key))
            mixed = self.mix(Heads(query, key, value), visibility, slots, bias)
        else:
            if slots is None:
                key, value = keys_and_values(memory.values)
            else:
                key, value = self.variable("memory_cache", "both", keys_and_values, memory.values).value
            mixed = self._attend(Heads(query, key, value), visibility, memory.visibility, None)
        return dense(c, c.width, ("heads", "embed"), "attention_out", "out")(
            mixed.swapaxes(1, 2).reshape(*shape[:2], -1)
        )

    @nn.nowrap
    def mix(self, heads: Heads, visibility: Visibility, slots: Slots | None, bias: jax.Array | None) -> jax.Array:
        """Returns an array like the queries."""
        if slots is not None:
            return self._attend(self.with_earlier(heads, slots), visibility, slots.visibility, bias)
        # Named keys get their bias by position, which for a query of the second stream is not its column.
        keys = visibility if self.config.two_stream and bias is not None else None
        return self._attend(heads, visibility, keys, bias)

    @nn.nowrap
    def with_earlier(self, heads: Heads, slots: Slots) -> Heads:
        """Stores the keys and values, and gives those of every slot in their place."""

        def keep(name: str, new: jax.Array) -> jax.Array:
            shape = (*new.shape[:2], slots.visibility.segment.shape[1], new.shape[3])
            kept = self.variable("cache", name, jnp.zeros, shape, new.dtype)
            kept.value = jax.lax.dynamic_update_slice_in_dim(kept.value, new, slots.start, axis=2)
            return kept.value

        return Heads(heads.query, keep("keys", heads.key), keep("values", heads.value))

    @nn.nowrap
    def _attend(self, heads: Heads, queries: Visibility, keys: Visibility | None, bias: jax.Array | None) -> jax.Array:
        c = self.config
        if not self.has_rng("dropout"):  # Only a model that trains has that key.
            return attention_in_blocks(*heads, queries, keys, bias)
        if c.attention in ("auto", "reference"):  # A run settles "auto", and checks any other kernel, before it starts.
            drop = dropout(c, "attention") if c.dropout_at("attention") else None
            return training_attention()(*heads, queries, keys, bias, drop)
        assert not c.dropout_at("attention")
        target = Target.found(heads.key.shape[2])._replace(kernel=c.attention)
        return fused_attention(*heads, queries, keys, bias, target)

    @staticmethod
    def products(c: ModelConfig, length: int, keys: int | None = None) -> int:
        """As in PaLM's model FLOP utilisation, attention counts in full whatever the mask."""
        keys = keys or length
        return projections(c, length, keys) + 2 * length * keys * c.heads * c.head_dim

    @staticmethod
    def activations(c: ModelConfig, length: int) -> int:
        return vectors(c, length) + 2 * c.heads * length**2


def projections(c: ModelConfig, queries: int, keys: int) -> int:
    """The multiply-adds of the four dense layers."""
    return 2 * c.width * c.head_dim * (queries * c.heads + keys * c.key_heads)


def vectors(c: ModelConfig, length: int) -> int:
    """The numbers in a row's queries, keys, values and outputs."""
    return 2 * length * c.head_dim * (c.heads + c.key_heads)
