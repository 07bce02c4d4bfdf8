"""A config made concrete: its data opened, its model sized and its cost counted, with nothing on a device."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from jax.sharding import Mesh

from t5x_like.data.loader import Loader, open_supply
from t5x_like.data.supply import Supply
from t5x_like.data.user_code import load_module
from t5x_like.errors import UserError
from t5x_like.finetuning.adapting import adapted
from t5x_like.finetuning.losses import Loss
from t5x_like.finetuning.supply import TaskLoader, TaskSupply
from t5x_like.inference.loading import outline
from t5x_like.inference.model import outline_here
from t5x_like.interop.pretrained import Pretrained
from t5x_like.models.config import ModelConfig
from t5x_like.models.cost import count_parameters, training_flops
from t5x_like.models.transformer import Transformer
from t5x_like.objectives import get_objective
from t5x_like.progress import log
from t5x_like.runtime.config import Config
from t5x_like.runtime.mesh import batch_shards, check_experts
from t5x_like.training.freezing import frozen_weights
from t5x_like.training.inheritance import inherited
from t5x_like.training.kernel_choice import with_kernels
from t5x_like.training.loggers import get_logger
from t5x_like.training.mask_check import check_masks
from t5x_like.training.model_parts import with_parts
from t5x_like.training.step import Learner


class Cost(NamedTuple):
    parameters: int
    non_embedding_parameters: int
    tokens_per_step: int
    flops_per_step: int


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config  # With the model's fields all decided.
    loader: Loader
    finetuned: Pretrained | None = None  # With a task: all of the model that it makes, but the weights.

    @classmethod
    def of(cls, config: Config, supply: Supply | None = None, start: "Job | None" = None) -> "Job":
        """Refuses a config that cannot train. Pass `supply` if the config's data is already open.

        Pass `start` if `init_from` is a run that has yet to be trained: it is that run's job.
        """
        for name in config.imports:
            load_module(name)
        for name in config.train.loggers:
            get_logger(name)
        job = _on_task(config, start) if config.finetune.kind else _on_data(config, supply, start)
        if job.config.model.source_layers and job.config.architecture != "encoder_decoder":
            raise UserError(f"model.source_layers is for an encoder-decoder, and this is a {job.config.architecture}.")
        check_masks(job.config.model, job.config.architecture, job.loader)
        job.frozen  # noqa: B018  A pattern that matches nothing fails here.
        return job

    @property
    def model(self) -> Transformer:
        return Transformer(self.config.model, self.config.architecture)

    @property
    def task(self) -> TaskSupply | None:
        return self.loader.supply if isinstance(self.loader.supply, TaskSupply) else None

    @property
    def outline(self) -> Pretrained:
        return self.finetuned or outline_here(self.model, self.loader.supply.tokenizer, **self.framing)

    @property
    def frozen(self) -> frozenset[str]:
        return frozen_weights(self.model, self.config.train.freeze, self.config.train.trainable)

    @property
    def framing(self) -> dict[str, Any]:
        """What the end token meant in this job's inputs, as `outline_here` asks."""
        return {"inputs_end": self.loader.supply.inputs_end, "document_ends": self.loader.objective.document_ends}

    @functools.cached_property
    def cost(self) -> Cost:
        rows, shape = self.config.train.batch_size, self.loader.shape
        flops = training_flops(self.model, shape, self.frozen)
        return Cost(*count_parameters(self.model), rows * shape.tokens, rows * flops)

    def without_dropout(self) -> "Job":
        return dataclasses.replace(self, config=self.config.override({"model.dropout": 0.0}))

    def batch_suits(self, mesh: Mesh) -> bool:
        return not self.batch_refusal(batch_shards(mesh))

    def batch_refusal(self, shards: int) -> str:
        """Why the batch cannot be split `shards` ways. Empty if it can."""
        train = self.config.train
        if train.batch_size % (multiple := shards * train.microbatches) == 0:
            return ""
        return (
            f"train.batch_size ({train.batch_size}) must be a multiple of {multiple}: the mesh splits a batch "
            f"{shards} ways (all its axes but tensor), and train.microbatches is {train.microbatches}. Change one."
        )

    def learner(self, mesh: Mesh) -> Learner:
        train = self.config.train
        if refusal := self.batch_refusal(batch_shards(mesh)):
            raise UserError(refusal)
        check_experts(self.config.model.experts, mesh.shape)
        plain_causal = self.config.architecture == "causal_decoder" and not self.loader.supply.has_inputs
        device = next(iter(mesh.local_devices), mesh.devices.flat[0])
        model = with_kernels(self.model, self.loader.shape, device, plain_causal)
        loss = None
        if self.task and model.config.head:
            loss = Loss(type(self.task.task).loss, train.label_smoothing, self.config.finetune.temperature)
        settings = train.microbatches, train.z_loss, train.label_smoothing, train.chunk_loss
        return Learner(model, mesh, train.optimizer, *settings, loss, self.frozen)


def _on_data(config: Config, supply: Supply | None, start: Job | None) -> Job:
    if config.model.head or config.model.prompt_tokens:
        raise UserError("A head and a learnt prompt are for a task. Set finetune.kind, or unset them in `model`.")
    objective = get_objective(config.objective, config.objective_args)
    supply = supply or open_supply(config.data)
    loader = Loader(supply, config.data, config.architecture, objective, config.model.two_stream)
    if not supply.has_inputs or config.architecture == "encoder":
        next(loader.batches(rows=1, seed=0))  # An objective that does not suit the data or the layout fails here.
    if config.init_from:
        source = start.outline if start else outline(config.init_from)
        model = inherited(config, source.module, bool(start)).config
        if source.tokenizer.fingerprint != supply.tokenizer.fingerprint:
            raise UserError(
                f"The data was tokenised with another vocabulary than that of {config.init_from}. "
                f"Prepare it with --tokenizer {config.init_from}."
            )
    else:
        model = _sized(config, supply)
    model = with_parts(model, config, loader)
    longest = max(loader.shape.source, loader.shape.stream)
    if not supply.has_inputs and longest > (model.max_positions or longest):
        raise UserError(
            f"A row takes {longest:,} tokens, and the model's window is {model.max_positions:,}. Lower data.length."
        )
    return Job(dataclasses.replace(config, model=model), loader)


def _on_task(config: Config, start: Job | None) -> Job:
    if not config.init_from:
        raise UserError("Finetuning needs a model to start from. Set --config.init_from to a run or a public model.")
    if (config.data.path or config.data.task) and not start:
        log.warning("A task is learnt from finetune.train, so data.path and data.task are not read.")
    source = start.outline if start else outline(config.init_from)
    model, task = adapted(source, inherited(config, source.module, bool(start)), config.finetune, config.data)
    module, train = model.module, config.train
    objective = get_objective(Config.objective, {})  # Pairs need none.
    loader = TaskLoader(TaskSupply(task), config.data, module.architecture, objective, module.config.two_stream)
    if epochs := config.finetune.epochs:
        train = dataclasses.replace(train, steps=math.ceil(epochs * loader.rows_per_epoch / train.batch_size))
        if train.warmup_steps > train.steps // 2:
            train = dataclasses.replace(train, warmup_steps=train.steps // 10)
            log.info(f"The epochs take only {train.steps:,} steps, so the warm-up is cut to {train.warmup_steps:,}.")
    if module.config.prompt_tokens and not (config.model.prompt_tokens or config.model.lora_rank or train.trainable):
        train = dataclasses.replace(train, trainable=("*",))  # An inherited prompt is no wish to freeze the rest.
    settled = dataclasses.replace(config, architecture=module.architecture, model=module.config, train=train)
    return Job(settled, loader, model)


def _sized(config: Config, supply: Supply) -> ModelConfig:
    model, needed = config.model, supply.tokenizer.vocabulary.size
    if (model.vocab_size or needed) < needed:
        raise UserError(
            f"model.vocab_size is {model.vocab_size:,}, and the data's vocabulary has {needed:,} ids. "
            "Raise it, or set it to None."
        )
    per_layer = (
        config.architecture.endswith("causal_decoder") if model.relative_per_layer is None else model.relative_per_layer
    )
    rows = model.vocab_size or -(-needed // 128) * 128
    return dataclasses.replace(model, vocab_size=rows, relative_per_layer=per_layer)
