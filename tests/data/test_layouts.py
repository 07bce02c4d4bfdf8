import numpy as np
import pytest

from t5x_like.batch import InPlace, Pair, Ragged, RowShape
from t5x_like.data.layouts import lay_out, row_shape
from t5x_like.data.packing import row_starts
from t5x_like.errors import UserError
from t5x_like.masks import attention_mask
from t5x_like.objectives import get_objective


def pair(*examples):
    return Pair(*map(Ragged.from_rows, zip(*examples, strict=True)))


def at_their_places(batch, values):
    """Undoes the compaction of the scored positions."""
    if batch.scored_at is None:
        return values
    out = np.zeros(batch.stream.tokens.shape, values.dtype)
    rows, outputs = np.nonzero(batch.weights)
    out[rows, batch.scored_at[rows, outputs]] = values[rows, outputs]
    return out


def picture(visibility, keys=None):
    return ["".join(".#"[int(seen)] for seen in row) for row in attention_mask(visibility, keys or visibility)[0]]


@pytest.mark.parametrize(
    ("architecture", "mask"),
    [
        ("causal_decoder", ["#.....", "##....", "###...", "####..", "#####.", "......"]),
        ("noncausal_decoder", ["####..", "####..", "####..", "####..", "#####.", "......"]),
    ],
)
def test_a_decoder_reads_the_start_token_and_is_scored_on_targets(architecture, mask):
    batch = lay_out(architecture, pair(([5, 6, 1], [7, 1])), np.array([0]), RowShape(0, 6, 3), start=9)
    assert batch.stream.tokens.tolist() == [[9, 5, 6, 1, 7, 0]]
    assert at_their_places(batch, batch.labels).tolist() == [[0, 0, 0, 7, 1, 0]]
    assert at_their_places(batch, batch.weights).tolist() == [[0, 0, 0, 1, 1, 0]]
    assert picture(batch.stream.visibility) == mask


def test_packed_examples_of_an_encoder_decoder_cross_attend_to_their_own_inputs():
    batch = lay_out("encoder_decoder", pair(([5], [6, 7]), ([8, 9], [4])), np.array([0, 0]), RowShape(4, 3, 3), 0)
    assert (batch.source.tokens.tolist(), batch.stream.tokens.tolist()) == ([[5, 8, 9, 0]], [[0, 6, 0]])
    assert picture(batch.stream.visibility, batch.source.visibility) == ["#...", "#...", ".##."]


@pytest.mark.parametrize("architecture", ["causal_decoder", "encoder_decoder"])
def test_an_end_token_with_the_id_of_padding_keeps_its_loss(architecture):
    batch = lay_out(architecture, pair(([], [4, 5, 0])), np.array([0]), RowShape(2, 5, 5), start=0)
    assert batch.weights.tolist() == [[1, 1, 1, 0, 0]]


def test_a_decoder_writes_out_the_hidden_tokens_of_an_in_place_example():
    example = InPlace(Ragged.from_rows([[7, 3, 9, 3]]), np.array([[7, 8, 9, 6]]), np.array([[0.0, 1, 0, 1]]))
    batch = lay_out("encoder_decoder", example, np.array([0]), RowShape(4, 2, 2), start=0)
    assert (batch.source.tokens.tolist(), batch.labels.tolist()) == ([[7, 3, 9, 3]], [[8, 6]])


@pytest.mark.parametrize(
    ("architecture", "objective", "shape", "examples"),
    [
        ("causal_decoder", "lm", (0, 626, 626), 1),
        ("noncausal_decoder", "prefix_lm", (0, 626, 626), 1),
        ("encoder_decoder", "prefix_lm", (626, 626, 626), 2),
        ("causal_decoder", "span_corruption", (0, 626, 114), 1),
        ("noncausal_decoder", "span_corruption", (0, 626, 114), 1),
        ("encoder_decoder", "span_corruption", (512, 114, 114), 1),
    ],
)
def test_rows_have_the_papers_shapes(architecture, objective, shape, examples):
    assert row_shape(architecture, get_objective(objective).lengths(626)) == (shape, examples)


def test_cells_that_make_no_sense_are_refused_with_the_reason():
    with pytest.raises(UserError, match="gives no inputs"):
        row_shape("encoder_decoder", get_objective("lm").lengths(8))
    with pytest.raises(UserError, match="An encoder sees every token at once"):
        lay_out("encoder", pair(([], [4, 5])), np.array([0]), RowShape(0, 2, 2), 0)


@pytest.mark.parametrize("architecture", ["causal_decoder", "noncausal_decoder", "encoder_decoder"])
def test_packing_and_layout_equal_seqios_feature_converters(architecture):
    import seqio
    import tensorflow as tf

    random, paired = np.random.default_rng(0), architecture == "encoder_decoder"
    examples = [tuple(random.integers(2, 99, random.integers(1, n), np.int32) for n in (12, 7)) for _ in range(60)]
    columns = zip(("inputs", "targets"), zip(*examples, strict=True), strict=True)
    dataset = tf.data.Dataset.from_tensor_slices({name: tf.ragged.constant(rows) for name, rows in columns})
    converter = (seqio.EncDecFeatureConverter if paired else seqio.PrefixLMFeatureConverter)(pack=True)
    # seqio also opens a new row after as many examples as its longest length, which 60 never passes here.
    converted = converter(dataset.map(dict), {"inputs": 60, "targets": 32})
    theirs = next(converted.batch(99).as_numpy_iterator())

    lengths, room = np.array([list(map(len, example)) for example in examples]), np.array([60, 32])
    starts = row_starts(lengths, room) if paired else row_starts(lengths.sum(axis=1, keepdims=True), room.sum())
    row = np.searchsorted(starts, np.arange(60), side="right") - 1
    batch = lay_out(architecture, pair(*examples), row, RowShape(60, 32, 32) if paired else RowShape(0, 92, 92), 0)

    visibility = batch.stream.visibility
    ours = {"decoder_target_tokens": batch.labels, "decoder_loss_weights": batch.weights}
    ours |= {"decoder_segment_ids": visibility.segment, "decoder_positions": visibility.position}
    if paired:
        ours |= {"encoder_input_tokens": batch.source.tokens, "encoder_positions": batch.source.visibility.position}
        ours |= {"encoder_segment_ids": batch.source.visibility.segment}
    for name, values in ours.items():
        np.testing.assert_array_equal(values, theirs[name], err_msg=name)
    segment = theirs["decoder_segment_ids"]
    np.testing.assert_array_equal(batch.stream.tokens, theirs["decoder_input_tokens"] * (segment > 0))

    seen = np.tri(segment.shape[1], dtype=bool)
    if architecture == "noncausal_decoder":
        both_ways = theirs["decoder_causal_attention"] > 0
        seen = seen | (both_ways[:, :, None] & both_ways[:, None, :])
    seen = seen & (segment[:, :, None] == segment[:, None, :]) & (segment[:, None, :] > 0)
    np.testing.assert_array_equal(attention_mask(visibility, visibility), seen)
