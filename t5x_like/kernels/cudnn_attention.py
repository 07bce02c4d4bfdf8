"""cuDNN's flash attention, through JAX's public call. It needs an NVIDIA GPU from Ampere on, and 16-bit activations.

With a mask it reads dense arrays of length x length and skips no tile, but it keeps no attention weights and does not
need Pallas's Triton back end. Rows that each hold one causal sequence need neither array.
"""

import jax
import jax.numpy as jnp

from t5x_like.kernels.tiling import diagonals
from t5x_like.masks import Visibility, attention_mask

MULTIPLE = 8  # What cuDNN asks of the head size. Lengths must be even.


def masked(
    query: jax.Array, key: jax.Array, value: jax.Array, queries: Visibility, keys: Visibility, bias: jax.Array | None
) -> jax.Array:
    """Serves any mask and a relative bias. Lengths and the head size must be multiples of `MULTIPLE`."""
    mask = attention_mask(queries, keys)[:, None]
    sees_any = mask.any(axis=-1, keepdims=True)
    if bias is not None:  # In another type than the queries', cuDNN gives it a gradient of NaN.
        bias = diagonals(bias, query.shape[2])[None].astype(query.dtype)
    # A softmax over no keys would be NaN, so such a query reads them all, and its result is dropped.
    return jnp.where(sees_any, _call(query, key, value, bias, mask | ~sees_any, is_causal=False), 0)


def causal(
    query: jax.Array, key: jax.Array, value: jax.Array, queries: Visibility, keys: Visibility, bias: None
) -> jax.Array:
    """Serves rows of one causal sequence and then padding. cuDNN never sees the mask, so any other row gives NaN."""
    assert bias is None
    real, column = queries.segment > 0, jnp.arange(query.shape[2])
    in_place = (queries.segment == queries.segment[:, :1]) & (keys.rank == column) & (queries.horizon == column)
    plain = (in_place | ~real).all(axis=1) & (real[:, 1:] <= real[:, :-1]).all(axis=1)
    mixed = jnp.where(real[:, None, :, None], _call(query, key, value, None, None, is_causal=True), 0)
    return jnp.where(plain[:, None, None, None], mixed, jnp.nan)


def _call(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array | None, mask: jax.Array | None, is_causal: bool
) -> jax.Array:
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    mixed = jax.nn.dot_product_attention(
        query, key, value, bias, mask, scale=1.0, is_causal=is_causal, implementation="cudnn"
    )
    return mixed.swapaxes(1, 2)
