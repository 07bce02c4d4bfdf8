"""Saving and restoring arrays with Orbax. A checkpoint has two parts, `params` and `opt_state`."""

from typing import Any, TypeAlias

from orbax.checkpoint import v1 as ocp

from t5x_like.errors import UserError
from t5x_like.runtime.config import CheckpointConfig
from t5x_like.runtime.run_folder import RunFolder

Writer: TypeAlias = ocp.training.Checkpointer


def writer(run: RunFolder, config: CheckpointConfig) -> Writer:
    """Only the process that trains may open one: it clears away saves that were cut off."""
    policies = ocp.training.preservation_policies
    keep = policies.AnyPreservationPolicy([policies.LatestN(config.keep), policies.CustomSteps(config.milestones)])
    return Writer(run.checkpoints.absolute(), preservation_policy=keep, cleanup_tmp_directories=True)


def saved_steps(run: RunFolder) -> list[int]:
    """The whole checkpoints. Orbax gives a folder its plain number only once it is complete."""
    return sorted(int(path.name) for path in run.checkpoints.glob("*") if path.name.isdecimal())


def pick_step(run: RunFolder, step: int | None) -> int:
    """`step` if it is saved, and the latest for None."""
    if not (steps := saved_steps(run)):
        raise UserError(f"{run.path} has no checkpoint yet. Train it further, or lower checkpoint.every.")
    if step is not None and step not in steps:
        raise UserError(f"{run.path} has no checkpoint of step {step}. It has {', '.join(map(str, steps))}.")
    return steps[-1] if step is None else step


def restore(run: RunFolder, step: int, like: dict[str, Any]) -> dict[str, Any]:
    """Reads the parts that `like` has, straight into its shardings, whatever mesh wrote them."""
    path = run.checkpoints.absolute() / str(step)
    try:
        return ocp.load_checkpointables(path, like)
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise UserError(
            f"Cannot read the checkpoint {path}: {str(error).splitlines()[0][:200]}. If it is damaged, restore it from "
            "a copy, or move it away to use the one before."
        ) from error
