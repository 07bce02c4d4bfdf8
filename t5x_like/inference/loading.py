"""Opens a MODEL: a run folder, or a Hugging Face name or folder."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from t5x_like import schema
from t5x_like.data.config import TaskSpec
from t5x_like.data.store import open_tokenizer
from t5x_like.errors import UserError
from t5x_like.inference.model import Model, outline_here
from t5x_like.inference.spread import place
from t5x_like.interop import importing
from t5x_like.interop.pretrained import Pretrained
from t5x_like.models.config import ModelConfig
from t5x_like.models.transformer import Transformer
from t5x_like.paths import is_remote
from t5x_like.runtime import checkpoints, hosts
from t5x_like.runtime.compilations import keep_compilations
from t5x_like.runtime.config import Config
from t5x_like.runtime.mesh import make_mesh, platform_of, sharded_params, shardings_of
from t5x_like.runtime.run_folder import RunFolder


def as_run(name: str | Path) -> RunFolder | None:
    run = RunFolder.named(name)
    if run.has("sweep"):
        raise UserError(f"{name} is a sweep. Give one of its runs, such as {run.path / 'CELL' / 'seed-0'}.")
    if run.has("run"):
        return run
    if is_remote(name):
        raise UserError(f"There is no run at {name}. Check the path; a Hugging Face folder must be on a disk.")
    return None


def outline(name: str | Path) -> Pretrained:
    """All of a model but its weights."""
    if (run := as_run(name)) is None:
        return importing.outline(name)
    record = run.read("run")
    config, tokenizer = Config.from_dict(record["config"]), open_tokenizer(run.tokenizer)
    module = Transformer(config.model, config.architecture)
    if not (own := record.get("finetuned")):
        return outline_here(module, tokenizer, record.get("inputs_end"), record.get("document_ends", False))
    before, after = map(tuple, own["frame"])
    task = schema.build(TaskSpec, own["task"])
    return Pretrained(module, {}, tokenizer, (before, after), own["decoder_start"], own["generation"], task)


def finetuned_record(model: Pretrained) -> dict[str, Any]:
    """What `outline` needs of a finetuned run, beside its config and tokenizer."""
    assert model.task
    fields = {name: getattr(model, name) for name in ("frame", "decoder_start", "generation")}
    return fields | {"task": dataclasses.asdict(model.task)}


def load(name: str | Path, *, step: int | None = None, mesh: str | Mesh = "", dtype: str | None = None) -> Model:
    """Places a model on the devices. `step` picks a run's checkpoint, and `dtype` is that of the activations.

    By default a CPU computes in float32. So does an accelerator, if the model was stored or trained in float32.
    """
    keep_compilations()
    mesh, objective = make_mesh(mesh) if isinstance(mesh, str) else mesh, None
    hosts.check_mesh(mesh)
    if run := as_run(name):
        found, record = outline(name), run.read("run")
        like = {"params": sharded_params(found.module, mesh)}
        params = checkpoints.restore(run, checkpoints.agreed_step(run, step), like)["params"]
        if record.get("inputs_end") is None and not found.task:
            objective = record["config"]["objective"]
    elif step is not None:
        raise UserError(f"A step picks one of a run's checkpoints, and {name} is not a run folder. Leave the step out.")
    else:
        found = importing.import_model(name)
        params = jax.tree.map(place, found.params, shardings_of(sharded_params(found.module, mesh)))
    dtype = dtype or found.module.config.dtype
    if dtype == "auto" and platform_of(mesh) != "cpu":
        made_in_float32 = run.read("run")["device"] == "cpu" if run else importing.stored_in_full_precision(name)
        dtype = "float32" if made_in_float32 else "bfloat16"
    settings = dataclasses.asdict(found.module.config) | {"dtype": dtype}
    module = Transformer(schema.build(ModelConfig, settings), found.module.architecture)
    return dataclasses.replace(Model.of(found, params, mesh), module=module, objective=objective)
