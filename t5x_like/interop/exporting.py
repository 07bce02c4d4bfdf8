"""From our stack to a folder that transformers loads."""

import contextlib
import dataclasses
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from t5x_like.config.model import ModelConfig
from t5x_like.errors import UserError
from t5x_like.interop import delimiters, modeling_file
from t5x_like.interop.family import Json
from t5x_like.interop.files import PRETRAINING, WEIGHTS, write_json
from t5x_like.interop.heads import task_settings, write_task
from t5x_like.interop.matching import Match, best_match, scales
from t5x_like.interop.tensors import tensor_map
from t5x_like.interop.tokenizer_files import write_tokenizer
from t5x_like.models.lora import merged
from t5x_like.models.transformer import Params, Transformer
from t5x_like.progress import log, progress
from t5x_like.runtime.model import CLEAN_UP, PIPELINE_SETTINGS, Model


class Exported(NamedTuple):
    """Says how a written folder is loaded."""

    model_class: str
    loader: str  # The class to call, with its package.
    arguments: Json  # What `from_pretrained` needs beside the folder.


def export_model(model: Model, out: str | Path) -> str:
    """Writes weights, config and tokenizer into a new or empty folder. Returns the class that loads them."""
    return write_model(model, out).model_class


def write_model(model: Model, out: str | Path) -> Exported:
    """Does what `export_model` does, and says in full how the folder is loaded."""
    model = _plain(model)
    whole = delimiters.joined(model) if model.module.config.added_ids["delimiters"] else model
    match = best_match(whole)
    name, has_own_code = match.family.model_class, match.family.model_type == modeling_file.MODEL_TYPE
    ids = {key: value for key, value in match.theirs.items() if key.endswith("_token_id") and value is not None}
    settings = {key: value for key, value in model.generation.items() if key == PIPELINE_SETTINGS}
    if model.objective:  # It tells `fill-mask` how the model reads a gap, when the folder is loaded here.
        settings[PRETRAINING] = {"objective": model.objective, "fills_gaps": model.fills_gaps}
    with whole_folder(out, last="config.json") as folder:
        write_tokenizer(model, folder)
        write_tensors(folder / WEIGHTS, _their_tensors(whole, match))
        write_task(folder, model, name)
        if has_own_code:
            modeling_file.write_modeling_file(folder)
        write_json(folder / "generation_config.json", ids | _generation(model))
        write_json(folder / "config.json", match.theirs | settings | task_settings(model))
    if has_own_code:
        return Exported(name, f"transformers.{modeling_file.auto_class(name)}", {"trust_remote_code": True})
    return Exported(name, f"transformers.{name}", kernel_arguments(match.config))


def kernel_arguments(config: ModelConfig) -> Json:
    """Asks transformers for plain attention where its default kernel would leave out a soft cap."""
    return {"attn_implementation": "eager"} if config.attention_soft_cap else {}


@contextlib.contextmanager
def whole_folder(out: str | Path, last: str) -> Iterator[Path]:
    """Gives a folder whose files then move to `out`. Nothing loads without `last`, so a folder that has it is whole."""
    out = Path(out).expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose another, or remove it.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
        yield (partial := Path(name))
        for path in sorted(partial.iterdir(), key=lambda path: path.name == last):
            if path.suffix == ".safetensors":  # safetensors lets only the owner read it.
                shutil.copymode(partial / last, path)
            path.rename(out / path.name)


def write_tensors(file: Path, tensors: dict[str, np.ndarray]) -> None:
    """Writes tensors as a safetensors file for PyTorch."""
    safetensors.numpy.save_file(tensors, file, metadata={"format": "pt"})


def _generation(model: Model) -> Json:
    """A model that was finetuned to write decodes as `predict` does, since transformers would stop after 20 tokens."""
    own = {key: value for key, value in model.generation.items() if key not in (CLEAN_UP, PIPELINE_SETTINGS)}
    if not model.task or model.module.config.head:
        return own
    length = min(model.task.target_length, (model.module.config.max_positions or math.inf) - 1)
    return {"max_new_tokens": length} | ({} if model.task.chat_template else {"num_beams": model.task.beams}) | own


def _plain(model: Model) -> Model:
    """Returns the same function for the model's task, in layers that transformers may have."""
    config, params = model.module.config, model.params
    for option, part in {"prompt_tokens": "a learned prompt", "source_layers": "a new source encoder"}.items():
        if value := getattr(config, option):
            raise UserError(
                f"No transformers class has {part} (model.{option}={value}), and it cannot be merged into other "
                "weights. Use the run with `t5x-like predict`, or finetune with model.lora_rank, which can be merged."
            )
    config, params = merged(config, params)
    if not model.module.predicts_tokens:
        raise UserError(
            f"No transformers class has the pretraining head '{config.pretraining_head}', and this model has learned "
            "no other output. Finetune it on a task, and export that run."
        )
    config = dataclasses.replace(config, pretraining_head="", pretraining_head_args={})  # It has no part in the logits.
    if config.head and not model.task:
        log.warning("This model has a task's head and no task. It is exported without that head.")
        config = dataclasses.replace(config, head=None)
    return model.with_config(without_output_layer(config) if config.head else config).with_params(params)


def without_output_layer(config: ModelConfig) -> ModelConfig:
    """Takes away pretraining's heads, which no class for a task has."""
    unused: Json = dict.fromkeys(("output_transform", "output_bias", "next_sentence"), False)
    return dataclasses.replace(config, tie_embeddings=True, **unused)


def folded(nested: Params, ours: ModelConfig, target: ModelConfig) -> dict[str, np.ndarray]:
    """Returns the weights by path, holding the constant factors that `target` has otherwise than `ours`."""
    params = {path: np.asarray(leaf, np.float32) for path, leaf in flatten_dict(nested, sep=".").items()}
    if ours.tie_embeddings and not target.tie_embeddings:
        params["output.kernel"] = params["embedding"].T * scales(ours)[1]
    for table in params.keys() & {"embedding", "encoder_embedding", "delimiters"}:
        params[table] = params[table] * (scales(ours)[0] / scales(target)[0])
    if (factor := ours.attention_scale / target.attention_scale) != 1:
        queries = (".query.kernel", ".query.bias", ".query.lora_b")
        params |= {path: leaf * factor for path, leaf in params.items() if path.endswith(queries)}
    return params


def _their_tensors(model: Model, match: Match) -> dict[str, np.ndarray]:
    family, target = match.family, match.config
    params = folded(model.params, model.module.config, target)
    layout, tensors = tensor_map(family, match.theirs, Transformer(target, family.architecture)), {}
    with progress("Converting weights", len(layout)) as advance:
        for name, tensor in layout.items():
            optional = [path for path in tensor.paths if path.endswith((".bias", ".token_types"))]
            tensors[name] = tensor.to_theirs({path: np.zeros(tensor.our_shape) for path in optional} | params)
            advance()
    if family.untying_parts_copies and not target.tie_embeddings:
        tensors |= {copy: tensors[first] for copy, first in family.copies.items()}
    return tensors
