import dataclasses
import itertools

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from t5x_like.errors import UserError
from t5x_like.objectives import Random
from t5x_like.objectives.span_corruption import SpanCorruption
from t5x_like.vocabulary import Vocabulary

T5 = Vocabulary(32_100, start=0, eos=1, sentinels=tuple(range(32_099, 31_999, -1)))


def corrupt(objective, raw, rows, seed=0, vocabulary=T5):
    """The text is 10, 11, 12..., so a token tells its own place."""
    tokens = np.tile(np.arange(10, 10 + raw, dtype=np.int32), (rows, 1))
    return objective(tokens, Random(seed, np.arange(rows)), vocabulary)


def hidden(targets, raw):
    return np.array([np.isin(np.arange(10, 10 + raw), row) for row in targets.rows()])


def rebuilt(inputs, targets):
    spans = {}
    for token in targets[:-1]:
        if token in T5.sentinels:
            span = spans[token] = []
        else:
            span.append(token)
    return [token for kept in inputs[:-1] for token in spans.get(kept, [kept])]


@pytest.mark.parametrize(
    ("inputs", "raw", "targets"), [(64, 70, 14), (128, 141, 29), (256, 284, 58), (512, 568, 114), (1024, 1137, 229)]
)
def test_lengths_are_those_of_t5(inputs, raw, targets):
    assert SpanCorruption().lengths(inputs + targets)[:3] == (raw, inputs, targets)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(2, 150), st.floats(0.01, 0.99), st.floats(1, 20), st.sampled_from(["t5", "random"]), st.booleans())
def test_inputs_and_targets_rebuild_the_text(raw, density, mean_span, placement, closing):
    objective = SpanCorruption(density, mean_span, placement, closing)
    inputs, targets = corrupt(objective, raw, rows=3)
    noise, spans = objective.counts(raw)
    for row, target in zip(inputs.values.tolist(), targets.values.tolist(), strict=True):
        assert rebuilt(row, target) == list(range(10, 10 + raw))
        assert [token for token in target if token in T5.sentinels] == list(T5.sentinels[: spans + closing])
        assert not any(a in T5.sentinels and b in T5.sentinels for a, b in itertools.pairwise(row))
        assert (row[-1], target[-1], len(target)) == (T5.eos, T5.eos, noise + spans + closing + 1)


def test_more_spans_than_kept_tokens_can_part_are_not_drawn():
    inputs, targets = corrupt(SpanCorruption(0.55, 1.0), raw=20, rows=50)
    assert set(hidden(targets, 20).sum(axis=1)) == {11}
    assert set(np.isin(inputs.values, T5.sentinels).sum(axis=1)) == {9}


def test_t5_placement_always_hides_the_end_and_random_placement_hides_every_position():
    assert hidden(corrupt(SpanCorruption(), 20, 1000).targets, 20).mean(axis=0).tolist() == [0] * 17 + [1] * 3
    share = hidden(corrupt(SpanCorruption(placement="random"), 20, 1000).targets, 20).mean(axis=0)
    assert 0 < share.min() < share.max() < 0.25


def test_too_few_sentinels_are_refused():
    with pytest.raises(UserError, match="needs 28 sentinels here, and the vocabulary has 2"):
        corrupt(SpanCorruption(), 568, 1, vocabulary=dataclasses.replace(T5, sentinels=(9, 8)))


@pytest.fixture(scope="module")
def t5():
    return pytest.importorskip("t5.data.preprocessors")


@pytest.mark.oracle
@pytest.mark.parametrize(("density", "mean_span"), [(0.15, 3.0), (0.15, 8.0), (0.3, 3.0), (0.25, 2.0)])
def test_lengths_equal_the_t5_packages(t5, density, mean_span):
    objective = SpanCorruption(density, mean_span)
    for inputs in range(64, 1100):
        raw, targets = t5.random_spans_helper(inputs, density, mean_span, 1, 1)
        assert objective.lengths(inputs + targets)[:3] == (raw, inputs, targets)


@pytest.mark.oracle
def test_the_t5_package_makes_the_same_example_of_the_same_mask(t5):
    import seqio

    vocabulary = seqio.PassThroughVocabulary(T5.size)
    inputs, targets = corrupt(SpanCorruption(), 568, 20)
    for mask, ours, our_targets in zip(hidden(targets, 568), inputs.values, targets.values, strict=True):
        arguments = np.arange(10, 578, dtype=np.int32), mask, vocabulary, ()
        assert [*t5.noise_span_to_unique_sentinel(*arguments).numpy(), T5.eos] == ours.tolist()
        assert [*t5.nonnoise_span_to_unique_sentinel(*arguments).numpy(), T5.eos] == our_targets.tolist()


@pytest.mark.oracle
def test_spans_are_distributed_as_the_t5_packages(t5):
    import tensorflow as tf

    raw, rows = 141, 3000
    seeds = tf.data.Dataset.from_tensor_slices(np.random.default_rng(0).integers(2**30, size=(rows, 2, 2)))
    masks = seeds.map(lambda seed: t5.random_spans_noise_mask(raw, 0.15, seed, 3.0))
    theirs = np.array(list(masks.as_numpy_iterator()))

    def agreement(objective):
        """The least p-value of: the lengths of hidden runs, those of kept runs, and where tokens are hidden."""
        tables = []
        for mask in (hidden(corrupt(objective, raw, rows).targets, raw), theirs):
            flat = mask.ravel()
            starts = np.flatnonzero(np.diff(flat, prepend=~flat[0]))
            runs, noise = np.diff(starts, append=len(flat)), flat[starts]
            tables.append([np.bincount(runs[noise].clip(max=8)), np.bincount(runs[~noise].clip(max=40))])
            tables[-1].append(np.bincount(mask.argmax(axis=1).clip(max=40)))
        return min(scipy.stats.chi2_contingency([a[1:], b[1:]]).pvalue for a, b in zip(*tables, strict=True))

    assert agreement(SpanCorruption()) > 0.001
    assert agreement(SpanCorruption(mean_span=3.5)) < 1e-6
