"""Attention that reads mask integers and a table of biases by distance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from t5x_like.masks import Visibility, attention_mask


def attention(
    query: jax.Array,  # [batch, heads, queries, size], already scaled
    key: jax.Array,  # [batch, kv_heads, keys, size]
    value: jax.Array,  # like key
    queries: Visibility,
    keys: Visibility | None = None,  # None when the keys are the queries' own tokens
    bias: jax.Array | None = None,  # [heads, 2 * reach + 1], by key position - query position, clipped to the reach
    dropout: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Returns [batch, heads, queries, size]. A query that sees no key gives zero."""
    batch, heads, length, size = query.shape
    kv_heads = key.shape[1]
    mask = attention_mask(queries, keys or queries)[:, None]

    # The query heads that share a key head are one longer run of queries, so keys are never repeated.
    query = query.reshape(batch, kv_heads, -1, size)
    logits = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
    logits = logits.reshape(batch, heads, length, -1)
    if bias is not None:
        logits += _dense_bias(bias, queries, keys)
    weights = jax.nn.softmax(jnp.where(mask, logits, -1e30)).astype(value.dtype)
    if dropout is not None:
        weights = dropout(weights)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights.reshape(batch, kv_heads, -1, key.shape[2]), value)
    return jnp.where(mask.any(axis=-1, keepdims=True), mixed.reshape(batch, heads, length, size), 0)


def _dense_bias(table: jax.Array, queries: Visibility, keys: Visibility | None) -> jax.Array:
    heads, reach = table.shape[0], table.shape[1] // 2

    def at(distance: jax.Array) -> jax.Array:
        return table[:, distance.clip(-reach, reach) + reach]

    if keys is not None or queries.branch is not None:
        return at((keys or queries).position[:, None, :] - queries.position[:, :, None]).swapaxes(0, 1)

    # A segment's tokens are adjacent, so one matrix serves every row, and it is constant along its diagonals.
    # Reading repeated rows at a stride one short builds it with no gather, whose gradient would be a slow scatter.
    n = queries.position.shape[1]
    repeated = jnp.tile(at(jnp.arange(1 - n, n + 1)), (1, n))
    return repeated[:, : n * (2 * n - 1)].reshape(heads, n, 2 * n - 1)[None, :, :, n - 1 :]
