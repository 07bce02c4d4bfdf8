import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from t5x_like import UserError, embed, export, generate, load, load_config, plan, predict, train
from t5x_like.cli.main import main
from t5x_like.config.model import ModelConfig
from t5x_like.progress import log
from t5x_like.runtime.run_folder import VALIDATION, RunFolder
from t5x_like.training.loop import is_finished
from t5x_like.training.resolving import resolve
from tests.finetuning import made_up
from tests.finetuning.conftest import SMALL


@pytest.fixture(autouse=True)
def keep_the_log(monkeypatch):
    for name in ("handlers", "propagate", "level"):  # The command takes it over.
        monkeypatch.setattr(log, name, getattr(log, name))


def weights(run, **options):
    return flatten_dict(jax.device_get(load(run, mesh="data=1", **options).params), sep="/")


def changed(before, after):
    return {name for name in after if name not in before or not np.array_equal(before[name], after[name])}


def printed(capsys, *words):
    assert main([*map(str, words), "--mesh=data=1", "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_the_best_step_is_kept_through_a_resume_and_is_the_one_that_predicts(task_config, tmp_path, capsys):
    fields = {"heldout.every": 20, "finetune.metric": "loss", "train.schedule": "constant"}
    config, run = task_config("classification", **fields), RunFolder(tmp_path / "run")
    # With wrong labels to validate on, the more that it learns, the worse it does.
    rows, other = made_up.rows("classification", 32, seed=1), {"CLA": "FUN", "FUN": "OBJ", "OBJ": "CLA"}
    file = made_up.write(Path(config.finetune.validation), [row | {"label": other[row["label"]]} for row in rows])
    train(config.override({"train.steps": 60}), run.path)
    assert not is_finished(run, resolve(config))
    assert train(config, run.path).resumed_from == 60
    assert is_finished(run, resolve(config))

    record = run.read(VALIDATION)
    assert (record["best_step"], record["step"], run.saved_steps()) == (20, 120, [20, 120])
    assert printed(capsys, "predict", run.path, file, "--metrics") == [pytest.approx(record["best"])]
    last = printed(capsys, "predict", run.path, file, "--step=120")
    assert [found["label"] for found in last] == [row["label"] for row in rows]

    model = load(run.path, mesh="data=1")
    for given, settings, message in [
        ({"text": "a", "other": "b"}, {}, "one dict"),
        ("a long text " * 100, {}, "put texts in a list"),
        (["a"], {}, "a tuple of text, other"),
        (["a"], {"kind": "tagging", "labels": "a,b,c"}, "no head for tagging"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(model, given, **settings)

    made_up.write(Path(config.finetune.train), rows)
    with pytest.raises(UserError, match="fingerprint"):
        train(config, run.path)


@pytest.mark.slow
def test_embeddings_do_not_depend_on_their_neighbors(pretrained, tmp_path, capsys):
    texts = [made_up.rows("regression", 1, seed)[0]["text"] for seed in range(20)]
    (file := tmp_path / "texts.txt").write_text("\r\n".join(texts))
    found = np.array([line["embedding"] for line in printed(capsys, "embed", pretrained("encoder"), file)])
    assert found.shape == (20, 32)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(embed(load(pretrained("encoder")), texts[7:8]), found[7:8], atol=1e-5)
    assert np.abs(found[7] - found[8]).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("method", "new"), [("lora", "lora_"), ("prompt", "prompt")])
def test_an_adapter_alone_learns_and_has_optimizer_state(task_config, pretrained, tmp_path, method, new):
    config = task_config("text_to_text", "causal_decoder", method, **{"data.input_length": 48, "heldout.every": 10})
    train(config, tmp_path / "run")
    moved = changed(weights(pretrained("causal_decoder")), after := weights(tmp_path / "run"))
    assert moved == {name for name in after if new in name} != set()
    losses = [row["validation_loss"] for row in RunFolder(tmp_path / "run").metrics()]
    assert losses[-1] < losses[0] - 0.1
    model = load(tmp_path / "run", mesh="data=1")
    state = resolve(config).learner(model.mesh).abstract_state.opt_state
    assert sum(x.size for x in jax.tree.leaves(state) if x.ndim) == 2 * sum(after[name].size for name in moved)
    assert generate(model, "of class", max_new_tokens=16).strip() == predict(model, ["of class"], beams=1)[0]["text"]
    assert plan(config).bytes_per_device < plan(config.override({"train.trainable": "*"})).bytes_per_device
    assert not any("no data" in line for line in plan(config).assumptions)


@pytest.mark.slow
def test_a_run_that_starts_from_lora_gets_its_function_and_its_head(task_config, tmp_path):
    train(task_config("classification", "causal_decoder", "lora"), tmp_path / "lora")
    still = {"init_from": tmp_path / "lora", "train.learning_rate": 0, "train.steps": 1}
    train(task_config("classification", "causal_decoder", **still), tmp_path / "merged")
    assert not [name for name in weights(tmp_path / "merged") if "lora" in name]
    first, second = (RunFolder(tmp_path / name).read(VALIDATION)["last"] for name in ("lora", "merged"))
    assert first["accuracy"] > 0.6
    assert second == pytest.approx(first, abs=1e-4)


@pytest.mark.slow
def test_barts_translation_trains_the_new_encoder_and_then_everything(task_config, pretrained, tmp_path):
    train(task_config("text_to_text", "encoder_decoder", "new_source", **{"train.steps": 20}), tmp_path / "one")
    first = weights(tmp_path / "one")
    old = {name for name in changed(weights(pretrained("encoder_decoder")), first) if not name.startswith("source_")}
    inputs = {f"encoder/layer_0/attention/{name}/kernel" for name in ("query", "key", "value")}
    assert old == {"encoder/relative_bias/embedding", *inputs}
    train(task_config("text_to_text", "encoder_decoder", init_from=tmp_path / "one"), tmp_path / "two")
    assert changed(first, weights(tmp_path / "two")) == set(first)
    assert RunFolder(tmp_path / "two").read(VALIDATION)["best"]["loss"] < 0.5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"train.freeze": "encodr"}, r"'encodr' in train.freeze matches no weight. .* encoder/layer_\*/mlp/up"),
        ({"train.freeze": "*"}, "no weight to train"),
        ({"model.lora_rank": 2, "model.lora_targets": "q_proj"}, "Choose from down, gate, key, out, query"),
        ({"model.source_layers": 1}, "for an encoder-decoder"),
        ({"model.prompt_tokens": 31}, "Raise data.input_length"),
        ({"architecture": "encoder_decoder"}, "has the architecture encoder"),
        ({"init_from": ""}, "a model to start from"),
    ],
)
def test_a_method_that_cannot_work_is_refused(job_on, fields, message):
    with pytest.raises(UserError, match=message):
        job_on("regression", made_up.rows("regression", 4), more=fields)


def test_an_inherited_prompt_freezes_nothing(job_on):
    tuned = job_on("text_to_text", made_up.rows("text_to_text", 4), more={"model.prompt_tokens": 2})
    unset = dataclasses.replace(tuned.config.model, prompt_tokens=ModelConfig().prompt_tokens)
    later = resolve(dataclasses.replace(tuned.config, model=unset), start=tuned)
    assert tuned.frozen
    assert (later.config.model.prompt_tokens, later.frozen) == (2, frozenset())


def test_patterns_cover_what_lies_under_a_name(job_on):
    rows = made_up.rows("regression", 4)
    frozen = job_on("regression", rows, more={"train.freeze": "embedding,*/layer_[0-3]/mlp"}).frozen
    mlp = {f"encoder/layer_0/mlp/{name}/kernel" for name in ("up", "gate", "down")}
    assert {name for name in frozen if not name.startswith("output/")} == {"embedding", *mlp}


@pytest.mark.oracle
def test_a_lora_finetune_exports_as_a_classifier_of_transformers(tmp_path):
    import transformers

    fields = made_up.fields("classification", tmp_path) | {"init_from": "sentence-transformers/all-MiniLM-L6-v2"}
    train(load_config("finetune:lora", SMALL | fields | {"train.steps": 6}), tmp_path / "run")
    export(model := load(tmp_path / "run", mesh="data=1"), tmp_path / "out")
    theirs = transformers.pipeline("text-classification", str(tmp_path / "out"), top_k=None)
    expected = {each["label"]: each["score"] for each in theirs({"text": "of the", "text_pair": "a class"})}
    assert predict(model, [("of the", "a class")])[0]["probabilities"] == pytest.approx(expected, abs=1e-4)
    assert max(expected.values()) > 0.34
