"""Several budgets from one run, extending it, matching on inference cost, and named variants."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

from t5x_like import Adapt, Branch, Grid, Trainer, load, load_config, status, sweep, train
from t5x_like.errors import UserError
from t5x_like.runtime import checkpoints
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.analysis.decision import decisions
from t5x_like.study.analysis.runs import collect
from t5x_like.study.report.sections import budgets, cost
from t5x_like.study.sweep.budgets import serving_flops
from t5x_like.study.sweep.folder import SweepFolder
from t5x_like.study.sweep.recipes import recipes_of

GRID = Grid({}, seeds=[0], budgets=[0.5], learning_rates=[0.03])


@pytest.fixture(scope="module")
def wsd(quick):
    schedule = {"train.schedule": "wsd", "train.schedule_args.decay": 0.3, "train.steps": 20}
    return quick | schedule | {"train.loggers": ()}


@pytest.fixture(scope="module")
def study(wsd, tmp_path_factory):
    path = tmp_path_factory.mktemp("budgets") / "study"
    assert sweep(GRID, path, wsd)[:3] == (2, 0, {})
    return path


@pytest.fixture(scope="module")
def short(wsd, tmp_path_factory):
    train(load_config("tiny", wsd | {"train.steps": 10}), path := tmp_path_factory.mktemp("short") / "run")
    return path


def assert_same_run(first, second):
    weights = [load(path, mesh="data=1").params for path in (first, second)]
    jax.tree.map(np.testing.assert_array_equal, *weights)
    logs = [[(x["step"], x["loss"], x["learning_rate"]) for x in RunFolder(path).metrics()] for path in (first, second)]
    assert logs[0] == logs[1]


def test_a_branch_is_an_unbroken_run_of_its_length_and_trains_only_its_decay(study, short, wsd):
    assert_same_run(branch := study / "base/budget_50/seed-0", short)
    whole, own = (RunFolder(path).metrics() for path in (study / "base/seed-0", branch))
    assert own[:7] == whole[:7] and own[7]["learning_rate"] < whole[7]["learning_rate"]  # The clock's readings too.
    assert SweepFolder.open(study).stage("budget_50").share == 0.5
    assert [len(cell.finished) for cell in collect([study]).models] == [1, 1]
    assert [(run.state, run.first_step) for run in status(study).runs] == [("finished", 0), ("finished", 7)]
    assert [cell["steps"] for cell in sweep(GRID, study, wsd, dry_run=True)["cells"]] == [20, 3]


@pytest.mark.slow
def test_so_is_a_branch_of_an_encoder_decoders_prefix_lm_with_dropout(wsd, tmp_path):
    wsd = wsd | {"architecture": "encoder_decoder", "objective": "prefix_lm", "model.dropout": 0.1}
    assert sweep(Grid({}, seeds=[3], budgets=[0.5]), tmp_path / "study", wsd)[:3] == (2, 0, {})
    train(load_config("tiny", wsd | {"seed": 3, "train.steps": 10, "train.batch_size": 4}), tmp_path / "short")
    assert_same_run(tmp_path / "study/base/budget_50/seed-3", tmp_path / "short")


def test_the_reports_total_counts_the_steps_that_a_branch_shares_once(study):
    found = collect([study])
    whole, branch = (run.metrics for run in found.runs)
    assert cost.spent(found, "flops") == pytest.approx((20 + 3) * found.models[0].cost.flops_per_step)
    own_seconds = branch[-1]["seconds"] - whole[6]["seconds"]
    assert cost.spent(found, "seconds") == pytest.approx(whole[-1]["seconds"] + own_seconds)


def test_a_finished_run_is_extended_from_before_its_decay_and_keeps_its_model(study, short, wsd, tmp_path, monkeypatch):
    run, longer = shutil.copytree(short, tmp_path / "run"), load_config("tiny", wsd)
    assert Trainer(longer).restore(run).step == 7
    with pytest.raises(UserError, match="learning_rate was"):
        train(longer.override({"train.learning_rate": 0.1}), run)
    assert RunFolder(run).saved_steps() == [7, 10]
    with monkeypatch.context() as patch, pytest.raises(AttributeError):  # As if killed with only the records copied.
        patch.delattr(checkpoints, "move")
        train(longer, run)
    assert train(longer, run).resumed_from == 7
    assert_same_run(run, study / "base/seed-0")
    assert_same_run(run / "steps-10", short)
    assert RunFolder(run / "steps-10").is_finished()


def test_a_sweep_is_extended_with_its_branches_and_its_pick_of_a_rate(study, wsd, tmp_path):
    path = shutil.copytree(study, tmp_path / "study")
    assert sweep(GRID, path, wsd | {"train.steps": 40})[:3] == (2, 0, {})
    assert RunFolder(path / "base/seed-0").is_finished(40)
    assert_same_run(path / "base/budget_50/seed-0", path / "base/seed-0/steps-20")


def test_a_budget_added_later_trains_from_the_nearest_checkpoint_and_a_stage_follows_it(study, wsd, tmp_path, caplog):
    path = shutil.copytree(study, tmp_path / "study")
    grid = dataclasses.replace(GRID, budgets=[0.5, 0.75], stages=[Adapt("more", after="budget_75", share=0.1)])
    assert sweep(grid, path, wsd)[:3] == (2, 2, {})
    assert "trains from step 7" in caplog.text
    more = RunFolder(path / "base/more/seed-0").record()
    assert (more.config.init_from, more.carried["steps"]) == (str(path / "base/budget_75/seed-0"), 15)
    with pytest.raises(UserError, match="move each cell's folder more"):
        sweep(grid, path, wsd | {"train.steps": 40})


def test_a_cheaper_cell_trains_on_to_the_first_ones_flops_and_is_ranked_there_too(quick, tmp_path):
    quick = quick | {"train.loggers": (), "model.mlp_size": 64}
    grid = Grid({"objective": ["lm", "span_corruption"]}, seeds=[0], also_match="flops", uses=["continuation"])
    path = tmp_path / "study"
    assert sweep(grid, path, quick)[:3] == (4, 0, {})
    (found,) = collect([path]).sweeps
    first, cheaper, again, longer = found.models
    assert cheaper.budget["flops"] < 0.6 * first.budget["flops"] and again.budget == first.budget
    assert abs(longer.budget["flops"] - first.budget["flops"]) <= longer.cost.flops_per_step / 2

    unbroken = load_config("tiny", quick | {"objective": "span_corruption", "train.steps": longer.config.train.steps})
    train(unbroken, tmp_path / "unbroken")
    assert_same_run(path / "span_corruption/equal_flops/seed-0", tmp_path / "unbroken")
    assert_same_run(path / "lm/equal_flops/seed-0", path / "lm/seed-0")

    (decision,) = decisions(found)
    at = {x.cell: x for x in decision.rematched.standings}
    assert (at[cheaper].train_flops, decision.budgets) == (longer.budget["flops"], [])
    assert at[cheaper].estimate.mean == pytest.approx(
        longer.finished[0].evaluation["formats"]["native"]["bits_per_byte"]
    )
    section = budgets.rematched(found, [decision], "")
    assert section.title == "At equal FLOPs" and section.blocks[1].values[-1][-1].text.endswith("of 1")


def test_a_rate_that_falls_from_the_start_leaves_a_branch_only_the_warm_up_to_share(quick, tmp_path, caplog):
    cosine = quick | {"train.schedule": "cosine", "train.steps": 12, "train.loggers": ()}
    grid = Grid({}, seeds=[0], budgets=[0.5])
    assert recipes_of(grid, cosine)[1].first_step == 3 and "train.schedule=wsd" in caplog.text
    assert sweep(grid, tmp_path / "study", cosine)[:3] == (2, 0, {})
    train(load_config("tiny", cosine | {"train.steps": 6}), tmp_path / "short")
    assert_same_run(tmp_path / "study/base/budget_50/seed-0", tmp_path / "short")


def test_a_branch_of_some_cells_is_no_budget_to_rank_them_at(quick):
    early = Branch("early", share=0.5, cells=["lm"])
    grid = Grid({"objective": ["lm", "prefix_lm"]}, stages=[early, Adapt("more", after="early", share=0.5)])
    own, other, branch, more = recipes_of(grid, quick)
    assert [x.job.config.checkpoint.milestones for x in (own, other)] == [(2,), ()]
    assert (branch.first_step, branch.job.config.train.steps, more.job.config.init_step) == (2, 3, 3)
    assert not early.record.is_other_budget
    with pytest.raises(UserError, match="make it an Adapt stage"):
        Branch("early", overrides={"objective": "prefix_lm"})


def test_a_requests_flops_are_those_of_its_matrix_products(quick):
    grid = Grid({"architecture": ["causal_decoder", "encoder_decoder"]})
    decoder, both = (x.job for x in recipes_of(grid, quick | {"objective": "prefix_lm"}))
    c = decoder.config.model
    projection, mlp = c.width * c.heads * c.head_dim, 3 * c.width * c.mlp_size

    def layer(length):
        return length * (4 * projection + mlp) + 2 * length**2 * c.heads * c.head_dim

    logits, cross = 8 * c.width * c.vocab_size, 2 * (24 + 8) * projection + 2 * 24 * 8 * c.heads * c.head_dim
    assert serving_flops(decoder, 24, 8) == 2 * (layer(32) + logits)
    assert serving_flops(both, 24, 8) == 2 * (layer(24) + layer(8) + cross + logits)


def test_cells_are_sized_to_the_first_ones_cost_of_serving_at_equal_tokens(quick):
    axes = {
        ("architecture", "model.width"): [("causal_decoder", 128), ("encoder_decoder", 128), ("causal_decoder", 96)]
    }
    changes = {field: value for field, value in quick.items() if field != "model.width"}
    changes |= {"model.mlp_size": 512, "objective": "prefix_lm"}
    plain, matched = (recipes_of(Grid(axes, match=x, request=(200, 20)), changes) for x in ("tokens", "inference"))
    costs = [[serving_flops(x.job, 200, 20) for x in recipes] for recipes in (plain, matched)]
    assert costs[1] == pytest.approx([costs[0][0]] * 3, rel=0.02) and costs[0] != pytest.approx(costs[1], rel=0.02)
    assert len({x.job.config.train.steps * x.job.cost.tokens_per_step for x in matched}) == 1


def test_a_variant_names_a_cell_and_stands_for_its_changes(quick):
    variants = {"recipe": {"plain": {}, "smooth": {"train.label_smoothing": 0.1, "train.z_loss": 0.0}}}
    recipes = recipes_of(Grid({"recipe": ["plain", "smooth"]}, variants=variants, stages=[Adapt("more")]), quick)
    found = [(x.cell, x.job.config.train.label_smoothing, x.job.config.train.z_loss) for x in recipes]
    assert found == [("recipe=plain", 0, 1e-4), ("recipe=smooth", 0.1, 0)] * 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"budgets": 0.5}, "list of shares"),
        ({"budgets": [25, 50]}, "list of shares"),
        ({"budgets": [0.5, 0.5]}, "twice"),
        ({"budgets": [0.5], "stages": [Adapt("budget_50")]}, "is taken"),
        ({"also_match": "flop"}, "Did you mean 'flops'"),
        ({"stages": [Branch("early", cells=["other"])]}, "Unknown cell"),
        ({"request": (96, 0)}, "tokens in and out"),
        ({"variants": {"size": {}}}, "not an axis"),
        ({"axes": {"size": ["a"]}, "variants": {"size": {"a": "store"}}}, "its config changes"),
        ({"axes": {"size": ["a"]}, "variants": {"size": {"a": {"seed": 1}}}}, "sets the seed"),
        ({"axes": {"size": ["larg"]}, "variants": {"size": {"large": {}}}}, "Did you mean 'large'"),
        (
            {"axes": {"size": ["a"], "model.dropout": [0.1]}, "variants": {"size": {"a": {"model.dropout": 0.2}}}},
            "different values of model.dropout",
        ),
    ],
)
def test_a_mistake_stops_the_plan(quick, fields, message):
    with pytest.raises(UserError, match=message):
        recipes_of(Grid(**{"axes": {}} | fields), quick)
