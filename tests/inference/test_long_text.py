"""Inference takes memory in proportion to the length."""

import jax
import numpy as np
import pytest

from t5x_like import masks
from t5x_like.batch import Batch, Stream
from t5x_like.inference.decoding import Rows, Search, extend
from t5x_like.inference.scoring import _token_scores
from t5x_like.kernels import attention as kernels
from t5x_like.kernels.sparse_attention import Strided, Window, sparse_attention
from t5x_like.runtime.mesh import make_mesh, use_mesh
from t5x_like.training.step import heldout_terms
from tests.kernels.test_fused_attention import CASES, ROWS, arguments, assert_close

BRANCHED = masks.causal(*ROWS)._replace(branch=np.arange(228).reshape(2, 114) % 3)
MOVED = masks.causal(*ROWS)._replace(position=ROWS[1][:, ::-1])


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_LOGITS", {"cpu": 1})


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        *((CASES[name], None) for name in ("grouped", "permuted", "cross")),
        ({"queries": BRANCHED, "reach": 9}, None),
        ({"queries": MOVED, "reach": 9}, None),
        (CASES["prefix"] | {"keys": CASES["prefix"]["queries"]}, Window(5, 2)),
    ],
)
def test_blocks_of_queries_give_the_references_result(case, pattern, no_room):
    query, key, value, _, *rest = arguments(**case)
    with use_mesh(make_mesh("data=2,tensor=2", jax.devices()[:4])):
        traced = jax.jit(kernels.attention_in_blocks, static_argnums=6).trace(query, key, value, *rest, pattern)
        found = traced.lower().compile()(query, key, value, *rest)
    assert "scan" in str(traced.jaxpr)
    assert_close(found, jax.jit(lambda: kernels.attention(query, key, value, *rest, pattern=pattern))(), 1e-5)


def test_strided_queries_that_take_turns_give_the_references_result(no_room):
    query, key, value, _, queries, _, bias = arguments(**CASES["grouped"])
    strided = jax.jit(lambda: sparse_attention(query, key, value, queries, Strided(3), bias))
    assert "scan" in str(strided.trace().jaxpr)
    expected = jax.jit(lambda: kernels.attention(query, key, value, queries, None, bias, None, Strided(3)))()
    assert_close(strided(), expected, 1e-5)


def scoring(model, stream, source):
    batch = Batch(stream._replace(visibility=stream.visibility._replace(branch=stream.tokens)), *stream[:1] * 2, source)
    return _token_scores.lower(model.module, model.params, batch, np.ones(384, bool), 1, 16)


def heldout(model, stream, source):
    return heldout_terms.lower(model.module, model.params, Batch(stream, stream.tokens, stream.tokens * 1.0, source))


def generation(model, stream, source):
    one = stream.tokens[:, 0]
    rows = Rows(stream.tokens.shape[1] - 16, stream.tokens, stream.visibility, source, one, one, np.ones((1, 2), "u4"))
    return extend.lower(model.module, model.params, rows, Search(ends=(1,)))


@pytest.mark.parametrize(
    ("use", "architecture", "fields"),
    [
        (scoring, "encoder_decoder", {}),
        (generation, "causal_decoder", {"positions": "alibi"}),
        (heldout, "causal_decoder", {}),
        (heldout, "causal_decoder", {"mixer": "strided", "stride": 8}),
        (heldout, "encoder", {"mixer": "window", "two_stream": True}),
    ],
)
def test_four_times_the_length_takes_at_most_four_times_the_memory(random_model, use, architecture, fields):
    model = random_model(architecture, **fields)

    def scratch(length):
        ones = np.ones((1, length), np.int32)
        stream = Stream(ones, masks.causal(ones, ones))
        with model.on_devices():
            lowered = use(model, stream, stream if architecture == "encoder_decoder" else None)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    short, long = scratch(4096), scratch(16_384)
    assert long <= 4.2 * short
    assert long < 16_384**2  # Less than one mask.
