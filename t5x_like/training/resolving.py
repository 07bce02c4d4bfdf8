"""Resolves a config, once: opens its data, sizes or inherits its model, and binds its names to registered entries."""

import dataclasses
import math
from typing import Any

from t5x_like.batch import Architecture, Arranged
from t5x_like.config.model import RUN_TIME_FIELDS, ModelConfig
from t5x_like.config.options import options_of
from t5x_like.config.run import Config
from t5x_like.config.schema import Unset
from t5x_like.config.stored_code import UserCode
from t5x_like.config.user_code import load_modules
from t5x_like.data.loader import Loader, open_data_source
from t5x_like.data.sources import DataSource
from t5x_like.data.tokenizers import Tokenizer
from t5x_like.data.tokenizers.added_tokens import has_added_tokens, with_added_tokens
from t5x_like.errors import UserError
from t5x_like.finetuning.adapting import adapted
from t5x_like.finetuning.dataset import TaskDataSource, TaskLoader
from t5x_like.inference.loading import load_spec
from t5x_like.models.layer_entries import LAYER_KINDS, bind_layers, check_layers
from t5x_like.models.transformer import Transformer
from t5x_like.objectives import Objective, get_objective
from t5x_like.progress import log, warn_once
from t5x_like.registry import LOGGERS, METRICS, OPTIMIZERS, pin, recording_lookups
from t5x_like.runtime.model import Model
from t5x_like.training.callbacks import make_callbacks
from t5x_like.training.carrying import check_carrying
from t5x_like.training.freezing import frozen_weights
from t5x_like.training.job import Job
from t5x_like.training.mask_check import check_masks
from t5x_like.training.new_tokens import lacks_tokens, with_embeddings
from t5x_like.training.optimizers import make_optimizer
from t5x_like.training.schedules import make_schedule

_DECODERS = {"causal_decoder", "noncausal_decoder"}
_LORA = ("lora_rank", "lora_alpha", "lora_targets")  # The source's own is merged into its weights.
# A config's sizes are set aside, since each shipped one has some. These are never set by chance.
_LAYERS = (
    *("mixer", "mixer_args", "window", "global_tokens", "stride", "random_features"),
    *("state_size", "conv_size", "expansion"),
    *("feed_forward", "feed_forward_args", "experts", "experts_per_token", "normalise_gates"),
    "base_width",
)


def resolve(
    config: Config, data_source: DataSource | None = None, start: Job | None = None, first_rules: bool = False
) -> Job:
    """Turns a config into a job, and refuses one that cannot train.

    Pass `data_source` if the config's data is already open. Pass `start` if `init_from` is a run that has yet to be
    trained: it is that run's job. `first_rules` reads a task's files as release 0.1.0 did, to resume one of its runs.
    """
    if not isinstance(config, Config):
        raise UserError(f"The config is a {type(config).__name__}. Give what t5x_like.load_config returns.")
    source = _source(config, start)
    pin(source.module.layer_entries if source else ())
    modules = load_modules(config.imports)

    with recording_lookups() as found:
        if config.finetune.kind:
            job = _on_task(config, source, start, first_rules)
        else:
            job = _on_data(config, data_source, source, start)
        _check(job)
    if start and config.train.carry_state:  # A stage's mistake must not wait until the stage before it has trained.
        check_carrying(start.config, job.config)
    entries = (*(entry for entry in dict.fromkeys(found) if entry.kind not in LAYER_KINDS), *job.model.layer_entries)
    return dataclasses.replace(job, entries=entries, code=UserCode.of(modules, entries))


def _source(config: Config, start: Job | None) -> Model | None:
    """Opens the spec of the model to start from."""
    if not config.init_from:
        return None
    load_modules(config.imports)  # They may hold its family.
    return start.spec if start else load_spec(config.init_from)


def _check(job: Job) -> None:
    """Builds each part that the config names, so that a mistake in one shows before anything is trained."""
    c, architecture, train = job.config.model, job.config.architecture, job.config.train
    if c.source_layers and architecture != "encoder_decoder":
        raise UserError(f"model.source_layers is for an encoder-decoder, and this is a {architecture}.")
    check_layers(c, job.model.layer_entries)
    if c.pretraining_head and (train.loss or train.label_smoothing):
        raise UserError(
            f"The pretraining head '{c.pretraining_head}' has a loss of its own. Unset train.loss and "
            "train.label_smoothing."
        )
    check_masks(c, architecture, job.loader)
    frozen_weights(job.model, train.freeze, train.trainable)
    make_optimizer(train.optimizer)
    rate = options_of(OPTIMIZERS.entry(train.optimizer.name)).get("learning_rate")
    if rate and rate.default is not rate.empty:
        warn_once(
            f"The optimizer '{train.optimizer.name}' has a learning_rate of its own, and train.learning_rate "
            "multiplies its updates again. Remove that parameter's default, and it is given each step's rate."
        )
    make_schedule(train)(train.steps)
    make_callbacks(train)
    job.loss()
    for name in train.loggers:
        LOGGERS.entry(name)
    if job.task:
        job.task.task.registered_metrics()
        if (metric := job.task.task.metric) not in METRICS:
            warn_once(
                f"The metric '{metric}' is not registered, so a higher value counts as better. To state its direction, "
                f'use @t5x_like.register_metric("{metric}", lower_is_better=...).'
            )


def _on_data(config: Config, data_source: DataSource | None, source: Model | None, start: Job | None) -> Job:
    if config.model.head or config.model.prompt_tokens:
        raise UserError("A head and a learned prompt are for a task. Set finetune.kind, or unset them in `model`.")
    objective = get_objective(config.objective, config.objective_args)
    data_source = data_source or open_data_source(config.data)
    if source and source.tokenizer.fingerprint != data_source.tokenizer.fingerprint:
        raise UserError(
            f"The data was tokenized with another vocabulary than that of {config.init_from}. "
            f"Prepare it again, with {config.init_from} as its tokenizer."
        )

    def loader_with(tokenizer: Tokenizer) -> Loader:
        same = _special_ids(tokenizer) == _special_ids(data_source.tokenizer)
        data = data_source if same else data_source.with_tokenizer(tokenizer)
        return Loader(data, config.data, config.architecture, objective, config.model.two_stream)

    tokenizer = (source or data_source).tokenizer
    loader = loader_with(tokenizer)
    adds_tokens = lacks_tokens(loader, with_embeddings(source) if source else tokenizer.vocabulary)
    if source and data_source.has_inputs:  # Pairs may hold special tokens of their own.
        adds_tokens = has_added_tokens(data_source.tokenizer) and not has_added_tokens(tokenizer)
    if adds_tokens:
        loader = loader_with(tokenizer := with_added_tokens(tokenizer))
    if not data_source.has_inputs or config.architecture == "encoder":
        next(loader.batches(rows=1, seed=0))  # An objective that does not suit the data or the layout fails here.

    model = inherited(config, source.module, bool(start)).config if source else _sized(config, loader.data_source)
    if source and adds_tokens:
        model = _with_room(model, tokenizer)
        source = dataclasses.replace(source, tokenizer=tokenizer)
    model = with_parts(model, config, loader)
    longest = max(loader.shape.source, loader.shape.stream)
    if not data_source.has_inputs and longest > (model.max_positions or longest):
        raise UserError(
            f"A row takes {longest:,} tokens, and the model's context length is {model.max_positions:,}. "
            "Lower data.length."
        )
    layers = bind_layers(model, source.module.layer_entries if source else ())
    job = Job(dataclasses.replace(config, model=model), loader, entries=layers, source=source)
    if source:
        _check_new_weights_train(job, source.module.architecture, adds_tokens)
    return job


def _check_new_weights_train(job: Job, old: Architecture, adds_tokens: bool) -> None:
    """LoRA and train.freeze would leave the weights that an adaptation adds as they start."""
    config = job.config
    if adds_tokens and "embedding" in job.frozen:
        warn_once("The embedding is frozen, so the added special tokens cannot learn. Add it to train.trainable.")
    has_lora = config.model.lora_rank and "out" in config.model.lora_targets
    is_new = old != config.architecture == "encoder_decoder"
    if is_new and not has_lora and "decoder/layer_0/cross_attention/out/kernel" in job.frozen:
        raise UserError(
            "The new cross-attention starts at zero and is frozen, so the decoder would never read its inputs. "
            "Add */cross_attention to train.trainable."
        )


def _special_ids(tokenizer: Tokenizer) -> tuple[Any, ...]:
    vocabulary = tokenizer.vocabulary
    return vocabulary.mask, vocabulary.cls, vocabulary.sep, vocabulary.sentinels, vocabulary.modes


def _with_room(model: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    """Gives the model that a run starts from an embedding for each of the tokens that the run adds."""
    needed = tokenizer.vocabulary.size
    return model if needed <= (model.vocab_size or 0) else dataclasses.replace(model, vocab_size=_padded(needed))


def _padded(rows: int) -> int:
    return -(-rows // 128) * 128


def _on_task(config: Config, source: Model | None, start: Job | None, first_rules: bool) -> Job:
    if source is None:
        raise UserError("Finetuning needs a model to start from. Set init_from to a run or a public model.")
    if (config.data.path or config.data.task) and not start:
        log.warning("A task is learned from finetune.train, so data.path and data.task are not read.")
    model, task = adapted(
        source, inherited(config, source.module, bool(start)), config.finetune, config.data, first_rules
    )
    module, train = model.module, config.train
    loader = TaskLoader(TaskDataSource(task), config.data, module.architecture, two_stream=module.config.two_stream)
    if epochs := config.finetune.epochs:
        train = dataclasses.replace(train, steps=math.ceil(epochs * loader.rows_per_epoch / train.batch_size))
        if train.warmup_steps > train.steps // 2:
            train = dataclasses.replace(train, warmup_steps=train.steps // 10)
            log.info(f"The epochs take only {train.steps:,} steps, so the warm-up is cut to {train.warmup_steps:,}.")
    if module.config.prompt_tokens and not (config.model.prompt_tokens or config.model.lora_rank or train.trainable):
        train = dataclasses.replace(train, trainable=("*",))  # An inherited prompt is no wish to freeze the rest.
    settled = dataclasses.replace(config, architecture=module.architecture, model=module.config, train=train)
    return Job(settled, loader, model, module.layer_entries)


def _sized(config: Config, data_source: DataSource) -> ModelConfig:
    model, needed = config.model, data_source.tokenizer.vocabulary.size
    if (model.vocab_size or needed) < needed:
        raise UserError(
            f"model.vocab_size is {model.vocab_size:,}, and the data's vocabulary has {needed:,} ids. "
            "Raise it, or set it to None."
        )
    per_layer = (
        config.architecture.endswith("causal_decoder") if model.relative_per_layer is None else model.relative_per_layer
    )
    rows = model.vocab_size or _padded(needed)
    return dataclasses.replace(model, vocab_size=rows, relative_per_layer=per_layer)


def inherited(config: Config, source: Transformer, is_stage: bool) -> Transformer:
    """Returns the model that a run gets from `init_from`: that one's shape and layers, run as this config says.

    It has no head, which only a task can give it.
    """
    architecture, asked, old = config.architecture, config.model, source.config
    if config.finetune.kind and isinstance(architecture, Unset):  # A task needs no objective to choose for.
        architecture = source.architecture
    if architecture != source.architecture:
        _check_change(config, source.architecture, architecture)
        if not is_stage:  # A stage names its switch; a lone run may only have the config's default.
            part = "mask" if {architecture, source.architecture} == _DECODERS else "architecture"
            log.warning(f"Changing the {part} from {config.init_from}'s {source.architecture} to {architecture}.")
    for name in _LAYERS:
        if _is_set(getattr(asked, name)) and getattr(asked, name) != getattr(old, name):
            raise UserError(
                f"model.{name} is {getattr(asked, name)}, and {config.init_from} has {getattr(old, name)}. A run keeps "
                "the layers that it starts from. Unset it, or train a new model."
            )
    fields = {name: getattr(asked, name) for name in (*RUN_TIME_FIELDS, *_LORA)}
    fields |= {"diffusion": False, "pretraining_head": "", "pretraining_head_args": {}}  # See `_for_objective`.
    fields["source_layers"] = asked.source_layers if _is_set(asked.source_layers) else old.source_layers
    if architecture == "encoder_decoder" and source.architecture in _DECODERS:  # Both stacks are copies of that one.
        fields |= {"encoder_layers": None, "share_embeddings": True}
    if architecture in _DECODERS and source.architecture == "encoder_decoder":
        fields |= {"encoder_layers": None, "source_layers": 0}
    keeps_prompt = config.finetune.kind and not _is_set(asked.prompt_tokens)
    fields["prompt_tokens"] = old.prompt_tokens if keeps_prompt else asked.prompt_tokens
    return Transformer(dataclasses.replace(old, head=None, **fields), architecture, source.layer_entries)


def _check_change(config: Config, old: Architecture, new: Architecture) -> None:
    keep = f"Set architecture={old}"
    if old in _DECODERS and new in _DECODERS:
        return
    if old == "encoder" or (old, new) == ("encoder_decoder", "encoder"):
        cause, remedy = "Only a decoder can become another architecture, and an encoder-decoder a decoder", keep
    elif config.finetune.kind:
        cause, remedy = "A task changes only a decoder's mask", f"{keep}, or adapt it on text first"
    elif new in _DECODERS and isinstance(new, Unset):
        cause, remedy = "That is only the default", f"{keep}, or architecture={new} to drop the encoder"
    elif new not in _DECODERS and config.train.carry_state:
        cause, remedy = "Its optimizer state does not fit the new stacks", "Unset train.carry_state"
    else:
        return
    raise UserError(f"{config.init_from} has the architecture {old}, and the config {new}. {cause}. {remedy}.")


def _is_set(value: Any) -> bool:
    return not isinstance(value, Unset) and value not in (None, {})


def _for_objective(model: ModelConfig, config: Config, objective: Objective | None) -> ModelConfig:
    """A stage's config is a copy of its first run's, so what only that run's objective called for must not stay."""
    fields, asked = objective.model_fields() if objective else {}, config.model
    if objective and asked.pretraining_head and Transformer(asked, config.architecture).predicts_tokens:
        fields = {
            "pretraining_head": asked.pretraining_head,
            "pretraining_head_args": asked.pretraining_head_args,
        } | fields
    for name in ("diffusion", "pretraining_head"):
        if getattr(model, name) and name not in fields:
            raise UserError(
                f"model.{name} is {getattr(model, name)}, which is for another objective or plain text. Unset it."
            )
    return dataclasses.replace(model, **fields)


def with_parts(model: ModelConfig, config: Config, loader: Loader) -> ModelConfig:
    """Gives a model the fields that its objective states, and those that the objective's examples call for."""
    model = _for_objective(model, config, loader.applied_objective)
    if config.architecture != "encoder":
        for name in ("two_stream", "next_sentence", "diffusion"):
            if getattr(model, name):
                raise UserError(f"model.{name} is for an encoder, and this is a {config.architecture}. Unset it.")
        return model
    if loader.data_source.has_inputs or not isinstance(example := loader.example(), Arranged):
        return model

    weights: dict[str, Any] = {}
    if example.token_types is not None and model.token_types < 2:
        weights["token_types"] = 2
    if example.next_sentence is not None and not model.next_sentence:
        weights["next_sentence"] = True
    if weights and config.init_from:
        raise UserError(
            f"This objective needs {' and '.join(f'model.{name}={value}' for name, value in weights.items())}, and "
            f"{config.init_from} has no such weights. Unset objective_args.next_sentence, or train a new model."
        )
    return dataclasses.replace(model, two_stream=model.two_stream or example.position is not None, **weights)
