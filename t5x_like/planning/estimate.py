"""What a run will take, found before it starts: sizes, memory, a mesh that fits, and time."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from t5x_like.config.run import Config
from t5x_like.errors import UserError, unknown
from t5x_like.models.cost import active_parameters, weights_of
from t5x_like.planning.compiling import compile_only_gpus, compile_step, compiled_bytes
from t5x_like.planning.dummy_data import DummyDataSource, job_to_plan
from t5x_like.progress import progress
from t5x_like.runtime.hardware import HARDWARE, Hardware
from t5x_like.runtime.mesh import (
    NODE_NAMES,
    batch_shards,
    check_experts,
    devices_per_node,
    make_mesh,
    mesh_sizes,
    slow_links,
)
from t5x_like.training.fitting import memory_of
from t5x_like.training.job import Job
from t5x_like.training.memory import MemoryEstimate, estimate_memory
from t5x_like.training.speed import peak_flops
from t5x_like.training.suggestion import HEADROOM, Suggestion, suggest

MOST_DEVICES = 2**16


@dataclasses.dataclass(frozen=True)
class Plan:
    """Memory and time are those of the config as it is, on `mesh`."""

    parameters: int
    non_embedding_parameters: int
    active_parameters: int  # Less the experts that a token does not take.
    trainable_parameters: int
    steps: int
    tokens_per_step: int
    flops_per_step: int
    tokens: int
    flops: int
    kind: str
    devices: int
    mesh: dict[str, int]
    bytes_per_device: int
    memory: MemoryEstimate  # The parts of `bytes_per_device`.
    device_bytes: int
    fits: bool
    suggestion: Suggestion | None  # None if nothing fits.
    seconds: float
    device_hours: float
    compiled_bytes_per_device: int | None
    assumptions: list[str]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "memory": self.memory._asdict(),
            "suggestion": self.suggestion and self.suggestion._asdict(),
        }


def plan(
    config: Config | Job,
    devices: int | None = None,
    *,
    kind: str | None = None,
    per_node: int | None = None,
    utilization: float = 0.4,
    pairs: bool = False,
    compile: bool = False,
) -> Plan:
    """Plans for `devices` of a `kind` in HARDWARE, by default for those at hand. It allocates no weights.

    `per_node` is how many share a GPU node or a TPU slice. `utilization` is the share of their peak FLOP/s to assume.
    With no data, rows are of plain text, or with `pairs` of inputs and targets. `compile` also asks the compiler,
    which for a `kind` of GPU needs no such device.
    """
    _check(devices, per_node, utilization)
    hardware, source = _named(kind) if kind else (None, "")
    job = config if isinstance(config, Job) else job_to_plan(config, pairs)
    devices = _count(job.config.mesh, devices, 1 if kind else jax.device_count())
    if hardware is None:
        hardware, source = _at_hand(job, devices)
    hardware = hardware._replace(per_node=(together := min(per_node or hardware.per_node, devices)))
    name = NODE_NAMES[hardware.platform]
    if devices % together:
        raise UserError(f"{devices} devices do not fill {name} of {together}. Change `devices=` or `per_node=`.")

    mesh, cost, steps = mesh_sizes(job.config.mesh, devices, together), job.cost, job.config.train.steps
    if (used := math.prod(mesh.values())) > together and used % together:  # As `make_mesh` refuses it.
        raise UserError(f"The mesh takes {used} devices, which do not fill {name} of {together}. Resize it.")
    check_experts(job.config.model.experts, mesh)
    frozen = job.frozen
    memory = estimate_memory(job.model, job.loader.shape, job.config.train, mesh, hardware.platform, frozen)
    suggestion = suggest(job, mesh, devices, hardware)
    device_seconds = steps * cost.flops_per_step / (hardware.peak_flops * utilization)
    return Plan(
        **cost._asdict(),
        active_parameters=active_parameters(job.model),
        trainable_parameters=sum(weight.size for weight in weights_of(job.model) if weight.name not in frozen),
        steps=steps,
        tokens=steps * cost.tokens_per_step,
        flops=steps * cost.flops_per_step,
        kind=hardware.name,
        devices=devices,
        mesh=mesh,
        bytes_per_device=memory.total,
        memory=memory,
        device_bytes=hardware.memory,
        fits=suggestion is not None and not suggestion.overrides,
        suggestion=suggestion,
        seconds=device_seconds / used,
        device_hours=device_seconds / 3600,
        compiled_bytes_per_device=_compiled(job, devices, hardware if kind else None) if compile else None,
        assumptions=list(_assumptions(job, hardware, source, utilization)),
        warnings=list(filter(None, _warnings(job, mesh, devices, hardware, named=bool(kind)))),
    )


def _check(devices: int | None, per_node: int | None, utilization: float) -> None:
    for name, count in (("`devices=`", devices), ("`per_node=`", per_node)):
        if count is not None and not 1 <= count <= MOST_DEVICES:
            raise UserError(f"{name} is {count}. It must be from 1 to {MOST_DEVICES:,}.")
    if not 0 < utilization <= 1:
        raise UserError(f"`utilization=` is {utilization}. It must be a share above 0 and at most 1, such as 0.4.")


def _count(spec: str, asked: int | None, default: int) -> int:
    needed = math.prod(mesh_sizes(spec.replace("-1", "1"), MOST_DEVICES, 1).values()) if spec.strip() else 1
    if asked and asked < needed:
        raise UserError(f"The mesh '{spec}' needs {needed} devices. Raise `devices=`, or leave out one of the two.")
    return asked or max(needed, default)


def _named(kind: str) -> tuple[Hardware, str]:
    if (name := "-".join(kind.lower().replace("_", " ").split())) not in HARDWARE:
        raise unknown("kind of device", kind, HARDWARE)
    return HARDWARE[name], "data sheet, bfloat16"


def _at_hand(job: Job, devices: int) -> tuple[Hardware, str]:
    first = jax.local_devices()[0]
    peak, source = peak_flops(job.config.model.compute_dtype)
    if (memory := memory_of(first)) is None:
        raise UserError(f"JAX does not say how much memory a {first.device_kind} has. Name its `kind=`.")
    if first.platform == "cpu":
        return Hardware("CPU", "cpu", peak * jax.local_device_count(), memory, devices), source
    return Hardware(first.device_kind, first.platform, peak, memory, devices_per_node(jax.devices())), source


def _compiled(job: Job, devices: int, named: Hardware | None) -> int:
    if not named and devices > jax.device_count():
        raise UserError(
            f"Compiling needs {devices} devices, and there are {jax.device_count()}. For virtual ones, set "
            f"JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES={devices}."
        )
    found = compile_only_gpus(named, devices) if named else jax.devices()[:devices]
    with progress("Compiling the step"):
        return compiled_bytes(compile_step(job, job.learner(make_mesh(job.config.mesh, found))))


def _warnings(job: Job, mesh: dict[str, int], devices: int, hardware: Hardware, named: bool) -> Iterator[str]:
    used = math.prod(mesh.values())
    yield job.batch_refusal(batch_shards(mesh))
    yield slow_links(mesh, max(used // hardware.per_node, 1), NODE_NAMES[hardware.platform])
    if used < devices:
        yield f"The mesh '{job.config.mesh}' uses {used} of the {devices} devices."
    if named and job.config.model.dtype == "float32":
        yield "model.dtype is float32 and the peak is for bfloat16, so the run will take longer."


def _assumptions(job: Job, hardware: Hardware, source: str, utilization: float) -> Iterator[str]:
    if isinstance(job.loader.data_source, DummyDataSource):
        rows = "inputs and targets" if job.loader.data_source.has_inputs else "plain text"
        yield f"With no data given, rows are of {rows}, and the embedding has {job.config.model.vocab_size:,} ids."
    rate = f"{utilization:.0%} of {hardware.peak_flops / 1e12:.4g} TFLOP/s a device ({source})"
    yield f"Time is the counted FLOPs at {rate}, without compiling or saving."
    if hardware.platform == "cpu":
        yield "Each device is a whole machine like this one. For an accelerator, name its kind, as in `kind='h100'`."
    else:
        yield f"Devices in each of the {NODE_NAMES[hardware.platform]}: {hardware.per_node}."
    yield f"A step fits if its estimate is within {HEADROOM:.0%} of the memory that JAX may use."
