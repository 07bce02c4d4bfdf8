"""Attention with gradients over packed prefix examples and T5's bias: fused, dense XLA and PyTorch's FlexAttention.

python benchmarks/attention.py

Prints one JSON object. FlexAttention has no backward pass on a CPU, and is left out there.
"""

import argparse
import functools
import json
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs some of the GPU too.

import jax
import jax.numpy as jnp
import numpy as np
from timing import median_seconds

from t5x_like import masks
from t5x_like.kernels.attention import attention
from t5x_like.kernels.fused_attention import Target, fused_attention
from t5x_like.models.config import ModelConfig

REACH, SIZE = 128, 64


def packed_prefixes(rows: int, length: int, examples: int) -> masks.Visibility:
    """Examples end at random places, and the first half of each is its prefix."""
    random, fields = np.random.default_rng(0), []
    for _ in range(rows):
        starts = np.sort([0, *1 + random.choice(length - 1, examples - 1, replace=False)])
        sizes = np.diff(starts, append=length)
        segment = np.repeat(np.arange(examples), sizes)
        fields.append([segment + 1, np.arange(length) - starts[segment], sizes[segment] // 2])
    return masks.prefix(*np.array(fields, np.int32).swapaxes(0, 1))


def ours(function: Callable[..., jax.Array], arrays: Any, visibility: Any, seconds: float) -> tuple[dict, list]:
    def run(query: Any, key: Any, value: Any, gradient: Any, bias: Any, visibility: Any) -> list[jax.Array]:
        out, pull = jax.vjp(lambda q, k, v, b: function(q, k, v, visibility, None, b), query, key, value, bias)
        return [out, *pull(gradient)]

    dtype = ModelConfig().compute_dtype
    given = *(jnp.asarray(x, dtype) for x in arrays[:4]), *jax.device_put((arrays[4], visibility))
    compiled = jax.jit(run).lower(*given).compile()
    spent = median_seconds(lambda: compiled(*given), jax.block_until_ready, seconds)
    return {"seconds": spent, "scratch_bytes": compiled.memory_analysis().temp_size_in_bytes}, compiled(*given)


def flex(arrays: Any, visibility: masks.Visibility, seconds: float) -> tuple[dict, list]:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    query, key, value, gradient = (torch.tensor(x, device="cuda").bfloat16().requires_grad_() for x in arrays[:4])
    bias = torch.tensor(arrays[4], device="cuda", requires_grad=True)
    segment, _, rank, horizon = (torch.tensor(x, device="cuda") for x in visibility[:4])

    def sees(row: Any, head: Any, asking: Any, asked: Any) -> Any:
        return (segment[row, asking] == segment[row, asked]) & (rank[row, asked] <= horizon[row, asking])

    def biased(score: Any, row: Any, head: Any, asking: Any, asked: Any) -> Any:
        return score + bias[head, (asked - asking).clamp(-REACH, REACH) + REACH]

    blocks, compiled = create_block_mask(sees, len(rank), None, *[rank.shape[1]] * 2), torch.compile(flex_attention)

    def run() -> list[Any]:
        out = compiled(query, key, value, biased, blocks, scale=1.0)
        return [out, *torch.autograd.grad(out, (query, key, value, bias), gradient)]

    spent = median_seconds(run, lambda _: torch.cuda.synchronize(), seconds)
    return {"seconds": spent}, [x.detach().float().cpu().numpy() for x in run()]


def main() -> None:
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--rows", type=int, default=1 if on_cpu else 4)
    parser.add_argument("--heads", type=int, default=4 if on_cpu else 12)
    parser.add_argument("--examples", type=int, default=4, help="in a row")
    parser.add_argument("--block", type=int, help="the side of a tile (default: as in training)")
    parser.add_argument("--seconds", type=float, default=5.0)
    args = parser.parse_args()

    random = np.random.default_rng(0)
    query, *rest = random.standard_normal((4, args.rows, args.heads, args.length, SIZE), np.float32)
    arrays = query / SIZE**0.5, *rest, random.standard_normal((args.heads, 2 * REACH + 1), np.float32)
    visibility, target = packed_prefixes(args.rows, args.length, args.examples), Target.found(args.length)
    fused = functools.partial(fused_attention, target=target._replace(block=args.block or target.block))
    found = {name: ours(f, arrays, visibility, args.seconds) for name, f in (("dense", attention), ("fused", fused))}
    if jax.default_backend() == "gpu":
        found["flex"] = flex(arrays, visibility, args.seconds)
    for figures, results in found.values():
        pairs = zip(*([np.asarray(x, np.float32) for x in side] for side in (results, found["dense"][1])), strict=True)
        figures["error_from_dense"] = max(float(abs(a - b).max() / abs(b).max()) for a, b in pairs)
        figures["fused_speed_up"] = figures["seconds"] / found["fused"][0]["seconds"]
    print(json.dumps({"device": jax.devices()[0].device_kind, **vars(args), **{n: f for n, (f, _) in found.items()}}))


if __name__ == "__main__":
    main()
