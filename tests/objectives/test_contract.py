import numpy as np
import pytest

from t5x_like.errors import UserError
from t5x_like.objectives import InPlace, Random, get_objective
from t5x_like.vocabulary import Vocabulary

VOCABULARY = Vocabulary(1000, start=0, eos=1, mask=3, cls=4, sep=5, sentinels=tuple(range(999, 871, -1)))
NAMES = ["lm", "prefix_lm", "span_corruption", "masked_lm"]


def draw(objective, length, index, seed=0):
    tokens = (10 + (index[:, None] * 7 + np.arange(objective.lengths(length).raw)) % 800).astype(np.int32)
    tokens.flags.writeable = False
    return tokens, objective(tokens, Random(seed, index), VOCABULARY)


def as_lists(examples):
    if isinstance(examples, InPlace):
        return list(zip(*(part.tolist() for part in (examples.tokens.values, *examples[1:])), strict=True))
    return [(a.tolist(), b.tolist()) for a, b in zip(examples.inputs.rows(), examples.targets.rows(), strict=True)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("length", [6, 7, 64, 626])
def test_examples_keep_to_the_stated_lengths(name, length):
    objective = get_objective(name)
    stated, (_, examples) = objective.lengths(length), draw(objective, length, np.arange(64))
    if isinstance(examples, InPlace):
        inputs, targets = examples.tokens.lengths, (examples.weights > 0).sum(axis=1)
    else:
        inputs, targets = examples.inputs.lengths, examples.targets.lengths
        assert (inputs + targets).max() <= length
    assert targets.min() >= 1
    assert inputs.reshape(-1, stated.together).sum(axis=1).max() <= stated.inputs
    assert targets.reshape(-1, stated.together).sum(axis=1).max() <= stated.targets


@pytest.mark.parametrize("name", NAMES)
def test_an_example_depends_on_its_seed_and_index_and_not_on_its_batch(name):
    objective = get_objective(name)
    whole = as_lists(draw(objective, 64, np.arange(16))[1])
    assert as_lists(draw(objective, 64, np.arange(5, 8))[1]) == whole[5:8]
    assert (as_lists(draw(objective, 64, np.arange(16), seed=1)[1]) == whole) == (name == "lm")


def test_prefix_lm_splits_neighbours_at_p_and_length_minus_p_uniformly():
    tokens, (inputs, targets) = draw(get_objective("prefix_lm"), 10, np.arange(9000))
    np.testing.assert_array_equal(inputs.join(targets).values, tokens)
    assert set(inputs.lengths.reshape(-1, 2).sum(axis=1)) == {10}
    np.testing.assert_allclose(np.bincount(inputs.lengths[::2], minlength=11), [0, *[500] * 9, 0], rtol=0.15)


def test_masked_lm_picks_15_percent_and_masks_80_replaces_10_and_keeps_10():
    tokens, (corrupted, labels, weights) = draw(get_objective("masked_lm"), 128, np.arange(1000))
    picked = weights > 0
    np.testing.assert_array_equal(labels[:, 1:-1], tokens)
    np.testing.assert_array_equal(corrupted.values[~picked], labels[~picked])
    assert set(picked.sum(axis=1)) == {19}
    assert not picked[:, [0, -1]].any()
    assert (corrupted.values[picked] == VOCABULARY.mask).mean() == pytest.approx(0.8, abs=0.01)
    assert (corrupted.values == labels)[picked].mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("span-corruption", {}, "Did you mean 'span_corruption'"),
        ("span_corruption", {"mean_spans": 2}, "Did you mean 'objective_args.mean_span'"),
        ("span_corruption", {"noise_density": 15}, "between 0 and 1"),
        ("masked_lm", {"rate": "high"}, "must be a number"),
    ],
)
def test_a_wrong_name_or_option_is_explained(name, options, message):
    with pytest.raises(UserError, match=message):
        get_objective(name, options)
