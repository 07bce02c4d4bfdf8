"""Compares each fast back end with its reference, gradients included, on the device found."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_like import masks
from t5x_like.kernels.attention import attention
from t5x_like.kernels.chunked_loss import chunked_loss
from t5x_like.kernels.fused_attention import Target, fused_attention
from t5x_like.kernels.loss import Projection, whole_loss


class Check(NamedTuple):
    error: float | None  # The largest difference in any result, as a share of that result's largest value.
    fault: str = ""  # Empty if it passed.


@functools.cache
def check_attention(dtype: jnp.dtype, size: int, target: Target, reach: int = 128, learned: bool = True) -> Check:
    """Two packed examples with prefixes, padding, grouped queries, and both near and far biases."""
    random, first = np.random.default_rng(0), 3 * target.block + 5
    segment = np.repeat([[1, 2, 0]], [first, target.block, 3], axis=1)
    visibility = masks.prefix(segment, np.arange(segment.size)[None] - first * (segment == 2), first - 20)
    query, key, value = (random.normal(size=(1, heads, segment.size, size)) for heads in (2, 1, 1))
    arrays = [jnp.asarray(x, dtype) for x in (query / size**0.5, key, value)]
    bias = jnp.asarray(random.normal(size=(2, 2 * reach + 1)), jnp.float32) if reach else None
    return _compare(
        lambda q, k, v, b: fused_attention(q, k, v, visibility, None, b if learned else bias, target=target),
        lambda q, k, v, b: attention(q, k, v, visibility, None, b if learned else bias),
        (*arrays, bias if learned else None),
    )


def check_loss(dtype: jnp.dtype) -> Check:
    random = np.random.default_rng(0)
    hidden, kernel = jnp.asarray(random.normal(size=(2, 24, 16)), dtype), jnp.asarray(random.normal(size=(16, 50)) / 4)
    labels, weights = (jnp.asarray(random.integers(high, size=(2, 24))) for high in (50, 2))
    return _compare(
        lambda *arrays: chunked_loss(Projection(*arrays), labels, weights, 0.1, 1e-2, size=8)[0],
        lambda *arrays: whole_loss(Projection(*arrays), labels, weights, 0.1, 1e-2)[0],
        (hidden, kernel),
    )


def _compare(fast: Callable[..., jax.Array], reference: Callable[..., jax.Array], arguments: tuple[Any, ...]) -> Check:
    def results(function: Callable[..., jax.Array], *arguments: Any) -> list[jax.Array]:
        out, pull = jax.vjp(function, *arguments)
        return jax.tree.leaves((out, pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))))

    def run(function: Callable[..., jax.Array], arguments: Any) -> list[np.ndarray]:
        with jax.set_mesh(None):
            return [np.asarray(x, np.float32) for x in jax.jit(results, static_argnums=0)(function, *arguments)]

    with jax.default_matmul_precision("highest"):
        expected = run(reference, jax.tree.map(lambda x: np.asarray(x, np.float32), arguments))
    try:
        found = run(fast, arguments)
    except Exception as error:  # Compilers and drivers raise many types.
        return Check(None, f"it does not run here ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})")
    worst = float(np.max([abs(a - b).max() / abs(b).max() for a, b in zip(found, expected, strict=True)]))
    exact = arguments[0].dtype == jnp.float32 and jax.default_backend() == "cpu"  # Accelerators round their products.
    if worst < (1e-4 if exact else 0.04):
        return Check(worst)
    return Check(worst if np.isfinite(worst) else None, f"it differs from the reference by {worst:.1e}")
