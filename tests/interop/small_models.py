"""A small random model of each family, and batches to run it on."""

import functools

import jax
import numpy as np

from t5x_like import masks
from t5x_like.batch import Batch, Stream
from t5x_like.data.tokenizers import byte_tokenizer
from t5x_like.inference.model import Model
from t5x_like.interop.pretrained import Pretrained
from t5x_like.models.transformer import Transformer, abstract_params
from t5x_like.runtime.config import load_config

CLASSES = {
    "gpt1": "OpenAIGPTLMHeadModel",
    "gpt2": "GPT2LMHeadModel",
    "bert": "BertForMaskedLM",
    "roberta": "RobertaForMaskedLM",
    "t5_1_0": "T5ForConditionalGeneration",
    "t5_1_1": "T5ForConditionalGeneration",
    "bart": "BartForConditionalGeneration",
    "llama": "LlamaForCausalLM",
}
SMALL = {"layers": 2, "width": 16, "heads": 4, "head_size": None, "mlp_size": 64, "vocab_size": 384, "remat": "none"}
TOKENIZER = byte_tokenizer()


@functools.cache
def small(name, tokenizer=TOKENIZER, architecture=None, **options):
    """Every parameter is random, biases and gains included, so that no mix-up goes unseen."""
    config = load_config(name, {f"model.{key}": value for key, value in (SMALL | options).items()})
    module = Transformer(config.model, architecture or config.architecture)
    random = np.random.default_rng(0)

    def draw(path, leaf):
        return (random.normal(0, 0.3, leaf.shape) + (path[-1].key == "scale")).astype(np.float32)

    model = Model.trained_here(module, jax.tree.map_with_path(draw, abstract_params(module)), tokenizer, mesh=None)
    return Pretrained(module, model.params, tokenizer, model.frame, model.decoder_start, {})


def stream(rows, mask, token_types=False):
    """Packs each row's examples and pads the rows."""
    length = max(sum(map(len, row)) for row in rows) + 1
    tokens, segment, position = np.zeros((3, len(rows), length), np.int32)
    for i, row in enumerate(rows):
        used = sum(map(len, row))
        tokens[i, :used] = np.concatenate(row)
        segment[i, :used] = np.repeat(np.arange(len(row)) + 1, list(map(len, row)))
        position[i, :used] = np.concatenate([np.arange(len(example)) for example in row])
    return Stream(tokens, mask(segment, position), position % 2 if token_types else None)


def source_of(example):
    return example[:0:-1]  # Of another length than the decoder's tokens.


def batch(module, rows):
    mask = masks.bidirectional if module.architecture == "encoder" else masks.causal
    scored, source = stream(rows, mask, module.config.token_types > 1), None
    if module.architecture == "encoder_decoder":
        source = stream([list(map(source_of, row)) for row in rows], masks.bidirectional)
    return Batch(scored, scored.tokens, (scored.visibility.segment > 0).astype(np.float32), source)


def packed_rows(vocab_size, long=9):
    """Two examples packed in one row, and a short one padded in another."""
    first, second, third = (np.random.default_rng(n).integers(3, vocab_size, n) for n in (long, 6, 4))
    return [[first, second], [third]]


def our_logits(model, rows):
    inputs = batch(model.module, rows)
    return np.asarray(jax.jit(model.module.apply)({"params": model.params}, inputs))[inputs.weights > 0]


def assert_close(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape
    error = abs(ours - theirs).max() / abs(theirs).max()
    assert error <= tolerance
    return error
