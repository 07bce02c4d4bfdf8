"""What this machine offers, and whether the kernels give right answers on it."""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from t5x_like import masks
from t5x_like.kernels.attention import attention
from t5x_like.kernels.loss import cross_entropy
from t5x_like.models.config import ModelConfig
from t5x_like.runtime.mesh import make_mesh
from t5x_like.training.provenance import versions
from t5x_like.training.speed import peak_flops

_TOLERANCE = {"float32": 1e-2, "bfloat16": 1e-1}  # Accelerators multiply float32 matrices at lower precision.


def doctor() -> dict[str, Any]:
    dtype = ModelConfig().compute_dtype
    peak, source = peak_flops(dtype)
    errors = {"attention": _attention_error(dtype), "loss": _loss_error()}
    kernels = {
        name: {"back_end": "reference", "error": e, "ok": e < _TOLERANCE[dtype.name]} for name, e in errors.items()
    }
    return {
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "mesh": dict(make_mesh().shape),
        "dtype": dtype.name,
        "peak_flops": peak,
        "peak_flops_source": source,
        "versions": versions(),
        "seqio_tasks": all(importlib.util.find_spec(name) for name in ("seqio", "tensorflow")),
        "kernels": kernels,
    }


def _attention_error(dtype: jnp.dtype) -> float:
    """Against NumPy in float64, on two packed examples with a prefix and a bias."""
    random = np.random.default_rng(0)
    (query, key, value), table = random.normal(size=(3, 1, 2, 24, 8)) / 2, random.normal(size=(2, 9))
    segment, position = np.repeat([[1, 2]], 12, axis=1), np.tile(np.arange(12), (1, 2))
    visibility = masks.prefix(segment, position, 5)
    bias = table[:, np.clip(position - position.T, -4, 4) + 4]
    logits = np.where(masks.attention_mask(visibility, visibility), query @ key.swapaxes(2, 3) + bias, -np.inf)
    arrays = (jnp.asarray(x, dtype) for x in (query, key, value))
    found = jax.jit(attention)(*arrays, visibility, bias=jnp.asarray(table))
    return float(abs(np.asarray(found, float) - scipy.special.softmax(logits, axis=-1) @ value).max())


def _loss_error() -> float:
    logits, labels = np.random.default_rng(0).normal(size=(8, 50)), np.arange(8)
    found, _ = jax.jit(cross_entropy)(logits, labels)
    return float(abs(found + scipy.special.log_softmax(logits, axis=-1)[labels, labels]).max())
