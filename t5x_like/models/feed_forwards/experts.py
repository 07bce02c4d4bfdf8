"""A mixture of experts: many feed-forward blocks, of which each token takes a few. No token is dropped.

The parameters are the dense block's with a leading axis of experts, and the router's kernel: [width, experts].
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from t5x_like.kernels.grouped import grouped, tile_size
from t5x_like.kernels.product import dot_general
from t5x_like.kernels.shards import platform, split
from t5x_like.masks import Visibility
from t5x_like.models.config import ModelConfig
from t5x_like.models.feed_forwards.dense import FeedForward
from t5x_like.models.feed_forwards.router import Router, Routes
from t5x_like.models.initialisers import Role, initialiser, on_axes
from t5x_like.models.layers import ACTIVATIONS, dropout


class Linear(NamedTuple):
    """A dense layer's weights, for all experts or for one."""

    kernel: Any
    bias: Any = None
    lora_a: Any = None
    lora_b: Any = None  # Already scaled.

    def __call__(self, x: jax.Array) -> jax.Array:
        y = dot_general(x, self.kernel)
        y = y if self.lora_a is None else y + x @ self.lora_a @ self.lora_b
        return y if self.bias is None else y + self.bias


class Stacked(nn.Module):
    """Holds one dense layer for each expert. Each starts as `layers.dense` would start it."""

    config: ModelConfig

    @nn.compact
    def __call__(self, shape: tuple[int, int], axes: tuple[str, str], role: Role) -> Linear:
        c, init = self.config, nn.initializers

        def each(name: str, one: Any, shape: tuple[int, ...], axes: tuple[str | None, ...]) -> jax.Array:
            def every(key: jax.Array, *_: Any, **__: Any) -> jax.Array:
                return jax.vmap(lambda key: one(key, shape))(jax.random.split(key, c.experts))

            return self.param(name, on_axes(every, ("expert", *axes))).astype(c.compute_dtype)

        found = Linear(each("kernel", initialiser(c, role), shape, axes))
        if c.biases:
            found = found._replace(bias=each("bias", init.zeros, shape[1:], axes[1:]))
        if c.lora_rank and self.name in c.lora_targets:
            a = each("lora_a", init.lecun_uniform(), (shape[0], c.lora_rank), (axes[0], None))
            b = each("lora_b", init.zeros, (c.lora_rank, shape[1]), (None, axes[1]))
            found = found._replace(lora_a=a, lora_b=b * (c.lora_alpha / c.lora_rank))
        return found


class Experts(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: jax.Array, visibility: Visibility) -> jax.Array:
        c, x = self.config, x.astype(self.config.compute_dtype)
        routes = Router(c, name="router")(x, visibility.segment != 0)
        names = ("up", "gate")[: 1 + c.gated]
        inward = [Stacked(c, name=name)((c.width, c.mlp_size), ("embed", "mlp"), "mlp") for name in names]
        down = Stacked(c, name="down")((c.mlp_size, c.width), ("mlp", "embed"), "mlp_out")
        kept = None
        if c.dropout_at("hidden") and self.has_rng("dropout"):
            kept = dropout(c, "hidden")(jnp.ones((*x.shape[:2], c.experts_per_token * c.mlp_size))) > 0
            kept = kept.reshape(*routes.gate.shape, c.mlp_size)

        y = _on_mesh(c, x, routes, kept, inward, down._replace(bias=None))
        if down.bias is None:
            return y
        gates = (jax.nn.one_hot(routes.expert, c.experts) * routes.gate[..., None]).sum(axis=2)
        return y + gates.astype(y.dtype) @ down.bias  # Here, so that it is added once and not by every device.

    @staticmethod
    def products(c: ModelConfig, length: int) -> int:
        return c.experts_per_token * FeedForward.products(c, length) + length * c.width * c.experts


def recomputes(c: ModelConfig, ways: int) -> bool:
    """Whether the hidden layer is redone in the backward pass, with the experts split `ways` ways.

    To keep it, each device would need room for the tokens of all that share its experts.
    """
    return c.remat != "none" or ways > 1


def _on_mesh(c: ModelConfig, x: jax.Array, routes: Routes, kept: Any, inward: list[Linear], down: Linear) -> jax.Array:
    """Tokens travel and weights stay: devices along `expert` pool their rows, and each runs its own experts."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return _mixture(c, x, routes, kept, inward, down)
    (rows, _), (expert, ways), (mlp, _) = split("pooled", len(x)), split("expert", c.experts), split("mlp", c.mlp_size)

    def part(x: jax.Array, routes: Routes, *rest: Any) -> jax.Array:
        first = jax.lax.axis_index(expert) * len(rest[-1].kernel) if expert else 0
        return _mixture(c, x, routes._replace(expert=routes.expert - first), *rest)[None]

    by_column = Linear(jax.P(expert, None, mlp), jax.P(expert, mlp), jax.P(expert), jax.P(expert, None, mlp))
    by_row = Linear(jax.P(expert, mlp), None, jax.P(expert, mlp), jax.P(expert))
    specs = jax.P(rows), jax.P(rows), jax.P(rows, None, None, mlp), [by_column] * len(inward), by_row
    parts = jax.P(tuple(filter(None, (expert, mlp))), rows)
    sharded = jax.shard_map(part, in_specs=specs, out_specs=parts, check_vma=False)
    if ways > 1:  # The backward pass pools the rows again, so that a device keeps only its own.
        sharded = jax.checkpoint(sharded)
    return sharded(x, routes, kept, inward, down).sum(axis=0)


def _mixture(c: ModelConfig, x: jax.Array, routes: Routes, kept: Any, inward: list[Linear], down: Linear) -> jax.Array:
    """What the experts at hand add to each token. Routes to any others sort last, and are never computed."""
    experts, expert = len(down.kernel), routes.expert.ravel()
    order = jnp.argsort(jnp.where(expert < 0, experts, expert))
    counts = (expert[:, None] == jnp.arange(experts)).sum(axis=0)

    def arranged(y: jax.Array, order: jax.Array) -> jax.Array:
        return y.reshape(len(order), -1).at[order].get(unique_indices=True, mode="promise_in_bounds")

    copies = jnp.repeat(x[:, :, None], c.experts_per_token, axis=2)
    rows, gate, kept = jax.tree.map(functools.partial(arranged, order=order), (copies, routes.gate, kept))

    def widen(inward: list[Linear], rows: jax.Array, _: None = None) -> list[jax.Array]:
        return [layer(rows) for layer in inward]

    def narrow(down: Linear, both: tuple[list[jax.Array], jax.Array], kept: jax.Array | None) -> jax.Array:
        (*up, activated), gate = both
        hidden = functools.reduce(jnp.multiply, up, ACTIVATIONS[c.activation](activated))
        hidden = hidden if kept is None else hidden * kept / (1 - c.dropout)
        return down(hidden * gate.astype(hidden.dtype))  # Gated before the product, whose result need not be kept.

    def whole(weights: tuple[list[Linear], Linear], both: tuple[jax.Array, jax.Array], kept: Any) -> jax.Array:
        return narrow(weights[1], (widen(weights[0], both[0]), both[1]), kept)

    size = tile_size(len(order), c.experts, platform())
    if recomputes(c, c.experts // experts):
        y = grouped(whole, size, (inward, down), (rows, gate), kept, counts, share=experts / c.experts)
    else:
        y = grouped(narrow, size, down, (grouped(widen, size, inward, rows, None, counts), gate), kept, counts)
    return arranged(y, jnp.argsort(order)).reshape(copies.shape).sum(axis=2)
