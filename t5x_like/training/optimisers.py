"""Optimisers and learning-rate schedules. The rate stays outside the compiled step, so any rate reuses it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from t5x_like.runtime.config import OptimizerConfig, TrainConfig


def make_optimiser(config: OptimizerConfig) -> optax.GradientTransformation:
    """Its updates are those for a learning rate of 1."""
    if config.name == "adafactor":
        descent = _adafactor()
    else:
        descent = optax.adam(1.0, config.beta1, config.beta2, config.epsilon)
    return optax.chain(
        optax.identity() if config.clip_norm is None else optax.clip_by_global_norm(config.clip_norm),
        descent,
        optax.add_decayed_weights(-config.weight_decay, lambda params: jax.tree.map_with_path(_decays, params)),
    )


def _adafactor() -> optax.GradientTransformation:
    """Gives the updates and state of `optax.adafactor()`, which are T5X's, in fewer passes over the weights."""

    def by_weight_size(update: jax.Array, weight: Any) -> jax.Array:
        # Optax takes this mean twice, so that it can be differentiated at zero.
        return update * jnp.maximum(jnp.sqrt(jnp.mean(weight * weight)), 1e-3)

    scaled = optax.stateless_with_tree_map(by_weight_size)
    return optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0), scaled, optax.scale(-1))


def _decays(path: tuple[Any, ...], weight: jax.Array) -> bool:
    """By shape, so that no norm's gain or bias is ever missed. Only experts' biases have more than one axis."""
    return weight.ndim > 1 and path[-1].key != "bias"


def learning_rate(config: TrainConfig, step: int, before: int = 0) -> float:
    """The rate of update `step`, counted from 1, in a run that carries on from `before` earlier ones."""
    step, last, warmup = before + step, before + config.steps, config.warmup_steps
    if step <= warmup:
        return config.learning_rate * (step / warmup if config.warmup == "linear" else 1)
    done = (step - 1 - warmup) / (last - warmup)  # Short of 1, so that the last update is not wasted.
    falling = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    if config.schedule == "inverse_sqrt":
        return config.learning_rate * math.sqrt(max(warmup, 1) / step)
    return config.learning_rate * (config.final_rate + (1 - config.final_rate) * falling[config.schedule])
