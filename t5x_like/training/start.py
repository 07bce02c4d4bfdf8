"""Where a run's first state comes from: its own checkpoint, another model, or random numbers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from t5x_like.data.tokenizers.added_tokens import has_added_tokens
from t5x_like.errors import UserError
from t5x_like.finetuning.adapting import keeps_head
from t5x_like.inference.loading import as_run, load, load_spec
from t5x_like.models.lora import merged
from t5x_like.models.transformer import Params
from t5x_like.progress import log
from t5x_like.runtime import checkpoints
from t5x_like.runtime.mesh import shardings_of
from t5x_like.runtime.model import Model
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.runtime.run_record import ResumeOffsets
from t5x_like.runtime.stored_type import in_float32
from t5x_like.training.carrying import check_carrying, offsets_after, warn_of_rereading
from t5x_like.training.from_decoder import decoder_alone, from_decoder
from t5x_like.training.job import Job
from t5x_like.training.new_tokens import with_new_rows
from t5x_like.training.step import State, TrainStep


def resumed(run: RunFolder, learner: TrainStep, until: int | None = None) -> tuple[int, State]:
    """Reads a run's newest sound checkpoint up to `until`, and returns its step and its state."""
    step, parts = checkpoints.restore_latest(run, learner.abstract_state._asdict(), until)
    return step, State(**parts)


def initial_state(job: Job, learner: TrainStep) -> tuple[State, ResumeOffsets]:
    """Returns the state of a run's step 0, and what of the schedule and the data an earlier run has spent."""
    config = job.config
    if not config.train.carry_state:
        params = _inherited(job, learner) if config.init_from else None
        warn_of_rereading(job)
        return learner.init(config.seed, params), resume_offsets(job)
    source, step = _carried_from(job)
    return _carried_state(job, learner, source, step), offsets_after(job, source, step)


def _carried_state(job: Job, learner: TrainStep, run: RunFolder, step: int) -> State:
    """Reads a run's weights and optimizer state. Tokens that the job adds get the mean of the others' state."""
    old = run.record().config
    rows, layers = old.model.vocab_size, old.model.encoder_layers
    shape = dataclasses.replace(learner.model.config, vocab_size=rows, encoder_layers=layers)
    earlier = dataclasses.replace(learner, model=learner.model.clone(config=shape, architecture=old.architecture))
    state = State(**checkpoints.restore(run, step, earlier.abstract_state._asdict()))
    if old.architecture == "encoder_decoder" != job.config.architecture:
        state = _parts_of(state, learner.abstract_state, run)
    if not has_added_tokens(job.spec.tokenizer) or not _adds_tokens(job, source := load_spec(job.config.init_from)):
        return state

    def padded(old: jax.Array, new: jax.ShapeDtypeStruct) -> jax.Array:
        if old.shape == new.shape:
            return old
        if old.ndim != new.ndim or (missing := np.subtract(new.shape, old.shape)).min() < 0:
            raise UserError(f"The optimizer state of {run.path} cannot take the added tokens. Unset train.carry_state.")
        return jnp.pad(old, [(0, count) for count in missing], mode="mean")

    params = unflatten_dict(with_new_rows(flatten_dict(state.params), source, job.model, job.config.seed))
    state = State(params, jax.tree.map(padded, state.opt_state, learner.abstract_state.opt_state))
    return jax.device_put(state, shardings_of(learner.abstract_state))


def _parts_of(whole: State, wanted: State, run: RunFolder) -> State:
    """Picks out of a state the arrays that a model with fewer weights has a place for."""
    arrays = dict(jax.tree.leaves_with_path(whole))
    if any(path not in arrays for path, _ in jax.tree.leaves_with_path(wanted)):
        raise UserError(f"The optimizer state of {run.path} does not part by weight. Unset train.carry_state.")
    return jax.tree.map_with_path(lambda path, _: arrays[path], wanted)


def _adds_tokens(job: Job, source: Model) -> bool:
    """Says whether the job has special tokens that the source has not learned, and tells the user."""
    if added := job.spec.tokenizer.vocabulary.size - source.tokenizer.vocabulary.size:
        log.info(f"Adding {added:,} special tokens that {job.config.init_from} lacks, for this objective.")
    return bool(added) or job.config.model.vocab_size != source.module.config.vocab_size


def resume_offsets(job: Job) -> ResumeOffsets:
    """Returns what `initial_state` does of the schedule and the data, and reads no weights."""
    if not job.config.train.carry_state:
        return ResumeOffsets(steps=0, rows=0)
    source, step = _carried_from(job)
    return offsets_after(job, source, step)


def _carried_from(job: Job) -> tuple[RunFolder, int]:
    config = job.config
    if (source := as_run(config.init_from)) is None:
        raise UserError(f"{config.init_from} is not a run, so it has no optimizer state. Unset train.carry_state.")
    check_carrying(source.record().config, config)
    return source, checkpoints.agreed_step(source, config.init_step)


def _inherited(job: Job, learner: TrainStep) -> Params:
    """The source's weights that this model has a place for, and a start for any tokens that it adds."""
    config = job.config
    source = load(config.init_from, step=config.init_step, mesh=learner.mesh)
    found = flatten_dict(merged(source.module.config, in_float32(source.params))[1])
    wanted = flatten_dict(learner.abstract_state.params)
    if source.module.architecture.endswith("causal_decoder"):
        found = from_decoder(found, config.model, config.architecture)
    elif config.architecture.endswith("causal_decoder"):
        found = decoder_alone(found)
    if _adds_tokens(job, source):
        found = with_new_rows(found, source, job.model, config.seed)
    if not (job.finetuned and job.finetuned.task and keeps_head(source, job.finetuned.task)):
        found = {path: value for path, value in found.items() if path[0] != "head"}
    kept = {path: value for path, value in found.items() if path in wanted and wanted[path].shape == value.shape}
    if lost := sorted({path[0] for path in found.keys() - kept.keys()} - {"prompt", "delimiters", "pretraining_head"}):
        raise UserError(f"{config.init_from} has weights that this model has no place for: {', '.join(lost)}.")
    new = sorted({"LoRA" if path[-1].startswith("lora_") else path[0] for path in wanted.keys() - kept.keys()})
    if source.module.architecture != config.architecture == "encoder_decoder":
        new.append("cross-attention")
    learned = sum(value.size for path, value in wanted.items() if "/".join(path) not in learner.frozen)
    log.info(f"Training {learned:,} of {job.cost.parameters:,} parameters. New ones: {', '.join(new) or 'none'}.")

    vocabulary, random = source.tokenizer.vocabulary, np.random.default_rng(config.seed)
    words = [token for token in range(vocabulary.size) if not source.tokenizer.is_special(token)]
    # A prompt learns faster from real words than from noise (Lester et al. 2021).
    like = {
        "delimiters": [vocabulary.start, vocabulary.eos, vocabulary.eos],
        "prompt": random.choice(words, config.model.prompt_tokens),
    }
    for name, ids in like.items():
        if (name,) in wanted and (name,) not in kept:
            kept[name,] = found["embedding",][np.array(ids)]
    return unflatten_dict(kept)
