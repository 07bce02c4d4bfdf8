"""A public decoder gets the tokens that a new objective needs, and becomes another architecture."""

import json

import jax
import numpy as np
import pytest
import tokenizers
from flax.traverse_util import flatten_dict, unflatten_dict

import t5x_like
from t5x_like import Trainer, load_config
from t5x_like.data.tokenizers import load_tokenizer
from t5x_like.data.tokenizers.added_tokens import with_added_tokens
from t5x_like.errors import UserError
from t5x_like.models.positions import RelativeBias
from t5x_like.training.from_decoder import from_decoder
from t5x_like.training.resolving import resolve
from tests import public_tokenizers
from tests.interop.small_models import small

TEXT = "The miller crossed the river"
SPANS = {"architecture": "noncausal_decoder", "objective": "span_corruption"}
TWO_STACKS = {"architecture": "encoder_decoder", "objective": "span_corruption"}
ENCODER = {"architecture": "encoder", "objective": "masked_lm"}


def tokenizer_in(folder, write):
    folder.mkdir()
    (folder / "tokenizer_config.json").write_text(json.dumps(write(folder)))
    return load_tokenizer(folder)


@pytest.fixture(scope="module")
def place(tmp_path_factory, english):
    """A decoder with GPT-2's kind of tokenizer, an untied output layer and no spare embedding, and its store."""
    folder = tmp_path_factory.mktemp("adapting")
    tokenizer = tokenizer_in(folder / "files", public_tokenizers.byte_level)
    t5x_like.export(small("llama", tokenizer, vocab_size=tokenizer.vocabulary.size, layers=1), folder / "public")
    (folder / "text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in english))
    t5x_like.prepare(folder / "text.jsonl", folder / "store", tokenizer=folder / "public")
    return folder


@pytest.fixture(scope="module")
def config(place, quick):
    settings = quick | {"init_from": str(place / "public"), "data.path": str(place / "store"), "mesh": "data=1"}
    return lambda changes: load_config("tiny", settings | {"train.steps": 2, "heldout.every": 0} | changes)


@pytest.fixture(scope="module")
def original(place):
    return t5x_like.load(place / "public", mesh="data=1")


@pytest.mark.parametrize("style", public_tokenizers.STYLES)
def test_added_tokens_follow_the_old_ids_and_change_no_text(style, tmp_path):
    old = tokenizer_in(tmp_path / "old", public_tokenizers.STYLES[style][0])
    with_added_tokens(old).save(tmp_path / "new")
    new = load_tokenizer(tmp_path / "new")
    before, after = old.vocabulary, new.vocabulary
    specials = {after.mask, after.cls, after.sep, *after.modes, *after.sentinels}
    assert None not in specials and len(after.modes) == 3 and len(after.sentinels) >= 2
    assert specials - {before.mask, before.cls, before.sep, *before.sentinels} == {*range(before.size, after.size)}
    assert (after.start, after.eos, new.fingerprint) == (before.start, before.eos, old.fingerprint)
    assert (new.encode(TEXT), new.special_tokens) == (old.encode(TEXT), old.special_tokens)
    assert after.sentinels[1] in new.encode("a<extra_id_1>") and after.mask in new.encode(f"a{new.piece(after.mask)}")
    corpus = ["a <extra_id_1> <mask> [NLU]"]
    np.testing.assert_array_equal(new.encode_arrays(corpus)[0], old.encode_arrays(corpus)[0])
    assert with_added_tokens(new) is new


def test_the_logits_of_the_old_ids_are_unchanged_and_keep_the_probability(config, original):
    trainer = Trainer(config({"objective": "span_corruption"}))
    model, size = trainer.model(trainer.init()), original.tokenizer.vocabulary.size
    before, after = original(TEXT).logits, model(TEXT).logits
    np.testing.assert_allclose(after[..., :size], before, atol=1e-6)
    assert model.tokenizer.vocabulary.size == size + 134 <= after.shape[-1]
    assert (after[..., size:].max(axis=-1) < before.max(axis=-1)).all()
    assert len(np.unique(model.params["embedding"], axis=0)) == after.shape[-1]


def test_an_encoder_decoder_starts_as_the_decoder_and_learns_to_read_its_inputs(config, original):
    trainer = Trainer(config(TWO_STACKS))
    state, size = trainer.init(), original.tokenizer.vocabulary.size

    def logits():
        return trainer.model(state)(["Who", "Her brother"], [TEXT, TEXT]).logits[..., :size]

    alone = original([""], [TEXT]).logits
    np.testing.assert_allclose(logits(), np.repeat(alone, 2, axis=0)[:, : logits().shape[1]], atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, trainer.model(state).params["encoder"], original.params["decoder"])
    for batch in trainer.batches():
        state, _ = trainer.step(state, batch)
    assert abs(logits()[0] - logits()[1]).max() > 1e-4


def test_an_encoder_has_the_decoders_weights_and_fills_masks_after_a_resumed_run(config, original, tmp_path):
    trainer = Trainer(config(ENCODER))
    jax.tree.map(
        np.testing.assert_array_equal, trainer.model(trainer.init()).params["encoder"], original.params["decoder"]
    )
    t5x_like.train(config(ENCODER), tmp_path)
    t5x_like.train(config(ENCODER | {"train.steps": 3}), tmp_path)
    model = t5x_like.load(tmp_path, mesh="data=1")
    assert "decoder" not in model.params and model.tokenizer.vocabulary.mask == original.tokenizer.vocabulary.size
    assert t5x_like.fill_mask(model, "The miller <mask> the river")
    t5x_like.export(model, tmp_path / "exported")
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "exported" / "tokenizer.json"))
    assert exported.encode("The <mask> the").ids == exported.encode("The<mask> the").ids  # As it was trained.
    later = resolve(config(ENCODER | {"init_from": str(tmp_path)}))  # The first store still serves, and none is added.
    assert later.spec.tokenizer.vocabulary == model.tokenizer.vocabulary
    assert later.config.model.vocab_size == model.module.config.vocab_size


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
def test_a_run_of_ours_carries_its_state_over_to_the_added_tokens(config, optimizer, tmp_path):
    fields = {"init_from": "", "train.optimizer.name": optimizer}
    first = Trainer(config(fields))
    old, _ = first.step(first.init(), next(first.batches()))
    first.save(old, tmp_path)
    second = Trainer(config(fields | SPANS | {"init_from": str(tmp_path), "train.carry_state": True}))
    new, size = second.init(), first.job.spec.tokenizer.vocabulary.size
    assert len(new.params["embedding"]) > len(old.params["embedding"])
    np.testing.assert_array_equal(new.params["embedding"][:size], old.params["embedding"][:size])
    for before, after in zip(*map(jax.tree.leaves, (old.opt_state, new.opt_state)), strict=True):
        np.testing.assert_array_equal(after[tuple(map(slice, before.shape))], before)
    assert np.isfinite(second.step(new, next(second.batches()))[1]["loss"])


def test_an_encoders_relative_bias_is_the_decoders_on_both_sides():
    decoder = small("tiny", relative_per_layer=False)
    c, old = decoder.module.config, decoder.params["decoder"]["relative_bias"]
    new = from_decoder(flatten_dict(decoder.params), c, "encoder")["encoder", "relative_bias", "embedding"]
    middle = c.relative_max_distance
    back = RelativeBias(c, False).apply({"params": old})[:, middle - 7 : middle + 1]
    both = RelativeBias(c, True).apply({"params": {"embedding": new}})[:, middle - 7 : middle + 8]
    np.testing.assert_array_equal(both, np.hstack([back, back[:, -2::-1]]))


@pytest.mark.parametrize("objective", ["lm", "prefix_lm", "ul2", "fim", "bart"])
@pytest.mark.parametrize("from_scratch", [False, True])
def test_tokens_are_added_only_for_an_objective_that_needs_them(config, original, objective, from_scratch):
    job = resolve(config({"objective": objective} | ({"init_from": ""} if from_scratch else {})))
    added = job.spec.tokenizer.vocabulary.size - original.tokenizer.vocabulary.size
    assert added == (0 if objective in ("lm", "prefix_lm") else 134)
    assert job.config.model.vocab_size >= job.spec.tokenizer.vocabulary.size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (ENCODER | {"train.carry_state": True}, "does not fit the new stacks. Unset train.carry_state"),
        (TWO_STACKS | {"model.lora_rank": 2}, "cross-attention starts at zero and is frozen"),
        (ENCODER | {"finetune.kind": "classification"}, "adapt it on text first"),
    ],
)
def test_an_adaptation_that_could_not_work_is_refused(config, changes, message):
    with pytest.raises(UserError, match=message):
        resolve(config(changes))


@pytest.fixture(scope="module")
def two_stacks(quick, tmp_path_factory):
    t5x_like.train(load_config("tiny", quick | TWO_STACKS), path := tmp_path_factory.mktemp("two_stacks") / "run")
    return path


@pytest.mark.parametrize("carries", [False, True])
def test_a_decoder_is_taken_out_of_an_encoder_decoder(quick, two_stacks, carries):
    changes = {"architecture": "causal_decoder", "init_from": str(two_stacks), "train.carry_state": carries}
    trainer, whole = Trainer(load_config("tiny", quick | changes)), Trainer(load_config(two_stacks))
    state, earlier = trainer.init(), whole.restore(two_stacks)

    # With its cross-attention silenced, the encoder-decoder is that decoder.
    flat = flatten_dict(earlier.params)
    silenced = {path: 0 * x if path[2:4] == ("cross_attention", "out") else x for path, x in flat.items()}
    both = whole.model(earlier)
    expected = both.with_params(unflatten_dict(silenced), both.mesh)(["Who"], [TEXT]).logits
    np.testing.assert_allclose(trainer.model(state)([""], [TEXT]).logits, expected, atol=1e-5)
    assert not np.allclose(both(["Who"], [TEXT]).logits, expected, atol=1e-3)

    old = dict(jax.tree.leaves_with_path(earlier.opt_state))
    same = [np.array_equal(x, old[path]) for path, x in jax.tree.leaves_with_path(state.opt_state)]
    assert all(same) == carries


def test_no_encoder_is_dropped_because_a_config_names_no_architecture(quick, two_stacks):
    with pytest.raises(UserError, match="architecture=causal_decoder to drop the encoder"):
        resolve(load_config("tiny", quick | {"init_from": str(two_stacks)}))
