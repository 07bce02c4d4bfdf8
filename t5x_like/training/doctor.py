"""What this machine offers, and whether the kernels give right answers on it."""

import importlib.util
from typing import Any

import jax

from t5x_like.kernels.checks import check_attention, check_loss
from t5x_like.kernels.fused_attention import Target
from t5x_like.models.config import ModelConfig
from t5x_like.runtime.mesh import make_mesh
from t5x_like.training.kernel_choice import FUSED_FROM
from t5x_like.training.provenance import versions
from t5x_like.training.speed import peak_flops


def doctor() -> dict[str, Any]:
    dtype, least = ModelConfig().compute_dtype, FUSED_FROM.get(jax.default_backend(), 0)
    peak, source = peak_flops(dtype)
    used = f"fused, for rows of {least:,} tokens or more" if least else "reference; fused (interpreted) on request"
    checks = {
        "attention": (used, check_attention(dtype, 64, Target.found(least))),
        "loss": ("chunked", check_loss(dtype)),
    }
    kernels = {name: {"back_end": kind, "ok": not c.fault, **c._asdict()} for name, (kind, c) in checks.items()}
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
