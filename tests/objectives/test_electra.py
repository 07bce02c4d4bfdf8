"""ELECTRA, and the pretraining head through which it comes."""

import jax
import numpy as np
import pytest

import t5x_like
from t5x_like.errors import UserError
from t5x_like.models.pretraining_heads import electra
from t5x_like.models.transformer import abstract_params
from t5x_like.study.uses.record import read_uses
from t5x_like.training.resolving import resolve
from tests.finetuning import made_up

CELL = {"architecture": "encoder", "objective": "electra"}


def test_samples_follow_the_generators_probabilities():
    chances = np.array([0.5, 0.0, 0.2, 0.3, 0.0])
    samples = electra._sample(jax.random.key(0), jax.numpy.log(np.tile(chances, (20_000, 1))))
    np.testing.assert_allclose(np.bincount(samples, minlength=5) / 20_000, chances, atol=0.01, rtol=0)
    assert set(samples.tolist()) == {0, 2, 3}


def test_its_cost_counts_the_generator(quick):
    def cost(objective, **options):
        return resolve(
            t5x_like.load_config("tiny", quick | CELL | {"objective": objective, "objective_args": options})
        ).cost

    masked, small, large = cost("masked_lm"), cost("electra"), cost("electra", generator_size=1.0)
    assert masked.flops_per_step < small.flops_per_step < 1.5 * masked.flops_per_step < large.flops_per_step
    assert large.non_embedding_parameters > 2 * masked.non_embedding_parameters


@pytest.mark.oracle
def test_its_loss_is_that_of_transformers_on_the_same_samples(quick, monkeypatch):
    import torch
    import transformers

    sizes = {f"model.{name}": value for name, value in {"max_positions": 32, "token_types": 2, "dropout": 0.0}.items()}
    fields = quick | CELL | sizes | {"objective_args.generator_size": 1.0, "model.vocab_size": 512}
    job, random = (
        resolve(t5x_like.load_config("bert", fields | {"objective_args.weight": 50.0})),
        np.random.default_rng(0),
    )
    params = jax.tree.map(lambda x: random.normal(0, 0.2, x.shape).astype(np.float32), abstract_params(job.model))
    head, batch = params["pretraining_head"], next(job.loader.batches(4, seed=0))
    head["narrow"] = {"kernel": np.eye(32, dtype=np.float32), "bias": np.zeros(32, np.float32)}  # Theirs has none.
    samples = np.where(random.uniform(size=batch.labels.shape) < 0.3, batch.labels, batch.labels[::-1])
    monkeypatch.setattr(electra, "_sample", lambda *_: samples)
    terms = job.model.apply({"params": params}, batch, method="pretraining_terms")

    def theirs(kind, stack, own):
        layer = stack["layer_0"]
        parts = {f"attention.self.{name}": layer["attention"][name] for name in ("query", "key", "value")}
        parts |= {
            "attention.output.dense": layer["attention"]["out"],
            "attention.output.LayerNorm": layer["attention_norm"],
        }
        parts |= {"intermediate.dense": layer["mlp"]["up"], "output.dense": layer["mlp"]["down"]}
        parts |= {"output.LayerNorm": layer["mlp_norm"]}
        parts = {f"electra.encoder.layer.0.{name}": part for name, part in parts.items()} | own
        tables = {"word": params["embedding"], "position": stack["positions"], "token_type": stack["token_types"]}
        parts |= {f"electra.embeddings.{name}_embeddings": {"kernel": table.T} for name, table in tables.items()}
        parts["electra.embeddings.LayerNorm"] = stack["embedding_norm"]
        shape = {"embedding_size": 32, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
        model = kind(
            transformers.ElectraConfig(vocab_size=512, num_hidden_layers=1, max_position_embeddings=32, **shape)
        )
        model.load_state_dict(
            {
                f"{name}.{'bias' if key == 'bias' else 'weight'}": torch.tensor(value.T.copy())
                for name, part in parts.items()
                for key, value in part.items()
            }
        )
        return model.eval()

    own = {"generator_predictions.dense": head["transform"], "generator_predictions.LayerNorm": head["transform_norm"]}
    own["generator_lm_head"] = {"kernel": params["embedding"].T, "bias": head["bias"]}
    generator = theirs(transformers.ElectraForMaskedLM, head["generator"], own)
    own = {
        "discriminator_predictions.dense": head["hidden"],
        "discriminator_predictions.dense_prediction": head["replaced"],
    }
    discriminator = theirs(transformers.ElectraForPreTraining, params["encoder"], own)

    def placed(base, values):
        np.put_along_axis(base := np.array(base, np.int64), batch.scored_at, values, axis=1)
        return torch.tensor(base)

    masked, replaced, original = (
        placed(batch.stream.tokens, x) for x in (job.spec.tokenizer.vocabulary.mask, samples, batch.labels)
    )
    expected = {
        "generator": generator(masked, labels=placed(np.full(masked.shape, -100), batch.labels)).loss.item(),
        "discriminator": 50 * discriminator(replaced, labels=replaced != original).loss.item(),
        "replaced": (replaced != original).float().mean().item(),
    }
    assert {name: float(term.sum / term.weight) for name, term in terms.items()} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_it_is_tuned_and_finetuned_in_a_sweep_and_refuses_to_score_text(quick, tmp_path):
    own = {name.removeprefix("finetune."): x for name, x in made_up.fields("classification", tmp_path).items()}
    task = t5x_like.Downstream("task", task=own, metrics=["accuracy"], overrides={"train.steps": 2})
    cells = {("architecture", "objective"): [("encoder", "electra"), ("encoder", "masked_diffusion")]}
    uses = ["continuation", "infilling", "task"]
    grid = t5x_like.Grid(cells, overrides=quick, seeds=[0], learning_rates=[0.01, 0.03], uses=uses, stages=[task])
    assert not t5x_like.sweep(grid, tmp_path / "study", workers=1).failed
    assert {run.state for run in t5x_like.status(tmp_path / "study").runs} == {"finished"}
    t5x_like.report(tmp_path / "study")
    page = (tmp_path / "study" / "report.html").read_text()
    assert "only after finetuning" in page and "bound of masked diffusion" in page and "own held-out loss" in page

    run = tmp_path / "study" / "encoder-electra"
    assert all(score.cannot for score in read_uses(run / "seed-0").values())
    assert "pretraining_head" not in t5x_like.load(run / "task" / "seed-0").params
    with pytest.raises(UserError, match="never learned to predict tokens"):
        t5x_like.score(run / "seed-0", [("a", "b")])
    with pytest.raises(UserError, match="Finetune it on a task, and export that run"):
        t5x_like.export(run / "seed-0", tmp_path / "exported")


@pytest.mark.slow
def test_it_learns_and_a_mesh_and_a_scan_change_nothing(quick):
    def losses(steps, fields):
        trainer = t5x_like.Trainer(t5x_like.load_config("tiny", quick | CELL | fields | {"train.steps": steps}))
        state, found = trainer.init(), []
        for batch in trainer.batches():
            state, metrics = trainer.step(state, batch)
            found.append([metrics["generator"], metrics["discriminator"]])
        return np.array(found)

    plain = losses(60, {})
    assert (plain[-10:].mean(axis=0) < plain[0] - [0.3, 10]).all()
    np.testing.assert_allclose(losses(2, {"mesh": "fsdp=2,tensor=2", "model.scan": True}), plain[:2], rtol=1e-3)


def test_a_head_that_leaves_the_model_untrained_is_named():
    @t5x_like.register_pretraining_head("idle")
    class Idle(t5x_like.PretrainingHead):
        def __call__(self, model, batch):
            return {"size": t5x_like.Term((model.embedding**2).sum(), 1.0)}

    with pytest.raises(UserError, match="no gradient"):
        t5x_like.check_pretraining_head("idle")


def test_a_stage_cannot_carry_its_optimizer_to_another_objective(quick):
    first = resolve(t5x_like.load_config("tiny", quick | CELL))
    later = {"objective": "masked_lm", "init_from": "first", "train.carry_state": True}
    with pytest.raises(UserError, match=r"Unset train\.carry_state"):
        resolve(first.config.override(later), start=first)
    assert resolve(first.config.override(later | {"train.carry_state": False}), start=first).model.predicts_tokens
