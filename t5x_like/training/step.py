"""The compiled functions of training. Equal learners share their compilations, across seeds and learning rates."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from t5x_like.batch import Batch
from t5x_like.models.heads import next_sentence_terms, token_terms
from t5x_like.models.terms import COLLECTION, Measure, Terms, sown_terms
from t5x_like.models.transformer import Params, Transformer, init_params
from t5x_like.runtime.config import OptimizerConfig
from t5x_like.runtime.mesh import platform_of, replicated, sharded_params, shardings_of
from t5x_like.training.optimisers import make_optimiser

_OVERLAP = "xla_gpu_enable_latency_hiding_scheduler"  # Gathers the next layer's weights while this one computes.


class State(NamedTuple):
    params: Params
    opt_state: Any


@dataclasses.dataclass(frozen=True)
class Learner:
    """Call its methods inside `use_mesh(mesh)`."""

    model: Transformer
    mesh: Mesh
    optimizer: OptimizerConfig
    microbatches: int = 1
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    chunk_loss: bool = True
    head_terms: Callable[[jax.Array, Batch], Terms] | None = None  # The loss of a task's head, in place of the tokens'.
    frozen: frozenset[str] = frozenset()  # Weights, as in "decoder/layer_0/mlp/up/kernel", that are left as they are.

    def learnt(self, params: Params) -> Params:
        """Only these have gradients and optimiser state."""
        named = flatten_dict(params, sep="/")
        return unflatten_dict({name: value for name, value in named.items() if name not in self.frozen}, sep="/")

    @functools.cached_property
    def abstract_state(self) -> State:
        """Shapes and shardings. An optimiser's array lies like the parameter that it mirrors; small ones are whole."""
        params = sharded_params(self.model, self.mesh)
        by_path = dict(jax.tree.leaves_with_path(params))

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            twin = by_path.get(tuple(key for key in path if isinstance(key, jax.tree_util.DictKey)))
            sharding = twin.sharding if twin is not None and twin.shape == leaf.shape else replicated(self.mesh)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        opt_state = jax.eval_shape(make_optimiser(self.optimizer).init, self.learnt(params))
        return State(params, jax.tree.map_with_path(place, opt_state))

    def _placed(self, state: State) -> State:
        return jax.lax.with_sharding_constraint(state, shardings_of(self.abstract_state))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
    def init(self, seed: int, params: Params | None = None) -> State:
        """Weights that `params` lacks start at random. No device ever holds more than its own shard."""
        if params is None or flatten_dict(params).keys() != flatten_dict(self.abstract_state.params).keys():
            params = overlaid(init_params(self.model, jax.random.key(seed)), params or {})
        return self._placed(State(params, make_optimiser(self.optimizer).init(self.learnt(params))))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(self, state: State, batch: Batch, rate: float, seed: int, step: int) -> tuple[State, dict[str, jax.Array]]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 1), step)
        metrics, grads = self.gradients(state.params, batch, key)
        learnt = self.learnt(state.params)
        updates, opt_state = make_optimiser(self.optimizer).update(grads, state.opt_state, learnt)
        params = overlaid(state.params, jax.tree.map(lambda value, update: value + rate * update, learnt, updates))
        return self._placed(State(params, opt_state)), metrics | {"grad_norm": optax.tree.norm(grads)}

    def compile(self, state: State, batch: Batch, rate: float, seed: int, step: int) -> jax.stages.Compiled:
        """Compiles `step` for arguments like these, with the compiler's options for the mesh's devices."""
        options: dict[str, str | bool] = {}
        if platform_of(self.mesh) == "gpu" and self.mesh.size > 1 and _OVERLAP not in os.environ.get("XLA_FLAGS", ""):
            options[_OVERLAP] = True
        return Learner.step.lower(self, state, batch, rate, seed, step).compile(options or None)

    def terms(self, params: Params, batch: Batch, key: jax.Array) -> Terms:
        method = "task" if self.head_terms else "heads"
        output, sown = self.model.apply(
            {"params": params}, batch, rngs={"dropout": key}, method=method, mutable=COLLECTION
        )
        if self.head_terms:
            return self.head_terms(output, batch) | sown_terms(sown)
        tokens = token_terms(output[0], batch, self.label_smoothing, self.z_loss, self.chunk_loss)
        return tokens | next_sentence_terms(output[1], batch) | sown_terms(sown)

    def gradients(self, params: Params, batch: Batch, key: jax.Array) -> tuple[dict[str, jax.Array], Params]:
        """Each term is divided by its weight over the whole batch, so splitting the batch changes nothing.

        Also returns the loss, with its terms if there are several.
        """
        # Weights depend on the batch alone, so XLA drops the rest of this call.
        whole = self.terms(params, batch, key) if self.microbatches > 1 else None

        @functools.partial(jax.grad, has_aux=True)
        def share(learnt: Params, part: Batch, key: jax.Array) -> tuple[Any, dict[str, Any]]:
            terms = self.terms(overlaid(params, learnt), part, key)
            weights = {name: term.weight for name, term in (whole or terms).items()}
            means = {name: terms[name].sum / jnp.where(weight > 0, weight, 1) for name, weight in weights.items()}
            loss = sum(mean for name, mean in means.items() if not isinstance(terms[name], Measure))
            return loss, {"loss": loss} | (means if len(means) > 1 else {})

        learnt = self.learnt(params)
        if whole is None:
            return share(learnt, batch, key)[::-1]

        def add(total: Any, part: tuple[Batch, jax.Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, share(learnt, *part)), None

        # A microbatch takes every n-th row, so that no row leaves its device.
        parts = jax.tree.map(lambda x: x.reshape(-1, self.microbatches, *x.shape[1:]).swapaxes(0, 1), batch)
        logged = ["loss", *whole] if len(whole) > 1 else ["loss"]
        zeros = jax.tree.map(jnp.zeros_like, learnt), dict.fromkeys(logged, jnp.zeros(()))
        return jax.lax.scan(add, zeros, (parts, jax.random.split(key, self.microbatches)))[0][::-1]


def overlaid(params: Params, others: Params) -> Params:
    return unflatten_dict(flatten_dict(params) | flatten_dict(others))


@functools.partial(jax.jit, static_argnums=0)
def heldout_terms(model: Transformer, params: Params, batch: Batch) -> Terms:
    """Plain cross-entropy: no dropout, smoothing or z-loss."""
    output: Any = model.apply({"params": params}, batch, method="projection")
    return token_terms(output, batch)


@jax.jit
def all_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()
