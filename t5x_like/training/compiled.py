"""The real training step, traced and compiled from shapes alone."""

from typing import Any

import jax

from t5x_like.runtime.mesh import batch_sharding, use_mesh
from t5x_like.training.job import Job
from t5x_like.training.step import Learner


def step_arguments(job: Job, learner: Learner) -> tuple[Any, ...]:
    """What `learner.step` takes, with shapes and shardings in place of arrays."""
    rows, sharding = job.config.train.batch_size, batch_sharding(learner.mesh)
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=sharding),
        next(job.loader.batches(rows=1, seed=0)),
    )
    return learner.abstract_state, batch, 0.0, 0, 1


def compile_step(job: Job, learner: Learner) -> jax.stages.Compiled:
    with use_mesh(learner.mesh):
        return learner.compile(*step_arguments(job, learner))


def compiled_bytes(step: jax.stages.Compiled) -> int:
    """What the compiler sets aside on each device. The new state takes the place of the old, so it counts once."""
    found: Any = step.memory_analysis()
    arrays = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return arrays + found.temp_size_in_bytes
