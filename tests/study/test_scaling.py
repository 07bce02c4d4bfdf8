import dataclasses
import json

import numpy as np
import pytest

from t5x_like import Grid, Scaling, UserError, load_grid, scaling_laws
from t5x_like.cli.main import main
from t5x_like.study.analysis.runs import collect
from t5x_like.study.grid import cell_name
from t5x_like.study.report.sections import headline
from t5x_like.study.report.sections import scaling as scaling_section
from t5x_like.study.sweep.folder import RunEntry, SweepFolder
from t5x_like.study.sweep.recipes import recipes_of
from tests.study.made_up_sweeps import both_pages, read_csv, write_run
from tests.study.test_scaling_law import SMALL, STEEP, best_size, loss

SIZES = {"small": {"model.width": 16}, "large": {"model.width": 32}}
GPT, PLM = "Causal decoder · full LM", "Encoder-decoder · prefix LM"


def grid(**changes):
    scaling = Scaling(**{"sizes": SIZES, "budgets": {1e11: ["small", "large"]}} | changes)
    return Grid({"objective": ["lm"]}, match="flops", scaling=scaling)


def write_scaling_sweep(path, laws=(SMALL, STEEP), surprise=1.0, keep=lambda values: True):
    """The shipped grid, with losses that follow a law for each cell. The unseen runs' are `surprise` times that."""
    shipped, rng = load_grid("scaling:gpu"), np.random.default_rng(0)
    entries = tuple(RunEntry(cell_name(values), values, 0) for values in shipped.cell_values())
    sweep = SweepFolder(path, "scaling", shipped.description, "flops", entries)
    sweep.save()
    for entry in (entry for entry in entries if keep(entry.values)):
        width = shipped.scaling.sizes[entry.values["size"]]["model.width"]
        size = 34.5 * width**2 + 4096 * width
        tokens = entry.values["flops"] / 6 / size
        level = loss(laws[entry.values["objective"] != "lm"], size, tokens) * np.exp(0.001 * rng.normal())
        level *= surprise if entry.values.get("unseen") else 1
        write_run(sweep, entry, level, changes={"train": {"steps": 40, "learning_rate": 0.1}})
        run = sweep.run(entry)
        record, scores = run.read("run"), run.read("evaluation/continuation")
        record["cost"] |= {"parameters": size, "tokens_per_step": tokens / 40, "flops_per_step": 6 * size * tokens / 40}
        examples = scores["formats"]["raw"]["per_example"]
        examples["bits"] = [level * count for count in examples["bytes"]]
        run.write("run", record)
        run.write("evaluation/continuation", scores)
    return sweep


def summary(path):
    return " ".join(getattr(block, "text", "") for block in headline.section(collect([path])).blocks)


def test_each_run_spends_its_budget_with_a_schedule_of_its_own_length(text_store):
    scaled = grid(checks={8e11: ["large"]}, rate_exponent=0.5)
    recipes = recipes_of(scaled, {"data.path": str(text_store)})
    assert [recipe.cell for recipe in recipes] == [
        "lm-size=large-flops=8e+11-unseen=True",
        "lm-size=small-flops=1e+11",
        "lm-size=large-flops=1e+11",
    ]
    for recipe in recipes:
        train, cost = recipe.job.config.train, recipe.job.cost
        assert recipe.job.config.model.width == SIZES[recipe.values["size"]]["model.width"]
        assert abs(train.steps * cost.flops_per_step - recipe.values["flops"]) <= cost.flops_per_step / 2
        assert train.warmup_steps == round(train.steps / 10)
        assert train.learning_rate == pytest.approx(0.03 * (200 / train.steps) ** 0.5, rel=1e-3)
    with pytest.raises(UserError, match="One step costs"):
        recipes_of(grid(budgets={1e3: ["small"]}), {"data.path": str(text_store)})
    with pytest.raises(UserError, match=r"scaling sets train\.steps"):
        recipes_of(scaled, {"data.path": str(text_store), "train.steps": 5})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: grid(budgets={1e11: ["smal"]}), "Did you mean 'small'"),
        (lambda: grid(budgets=[1e11]), "Give a dict from FLOPs"),
        (lambda: grid(budgets={"1e11": ["small"]}), "a number above 0"),
        (lambda: grid(budgets={1e11: "small"}), "list of names"),
        (lambda: grid(checks={1e11: ["small"]}), "in both budgets and checks"),
        (lambda: grid(sizes=[16, 32]), "Give a dict from each size's name"),
        (lambda: grid(warmup_share=10), "under 1"),
        (lambda: dataclasses.replace(grid(), match="tokens"), "match='flops'"),
        (lambda: dataclasses.replace(grid(), axes={"model.width": [8]}).cell_values(), r"scaling sets model\.width"),
        (lambda: load_grid("scaling:huge"), "size of scaling"),
    ],
)
def test_a_mistaken_scaling_grid_is_refused(make, message):
    with pytest.raises(UserError, match=message):
        make()


@pytest.mark.parametrize("size", ["cpu", "gpu"])
def test_the_shipped_check_is_larger_than_every_fitted_run(size):
    scaling = load_grid(f"scaling:{size}").scaling
    ((flops, (name,)),) = scaling.checks.items()
    widths = [scaling.sizes[each]["model.width"] for names in scaling.budgets.values() for each in names]
    assert flops > 3 * max(scaling.budgets) and scaling.sizes[name]["model.width"] > max(widths)


def test_the_report_gives_the_planted_laws_their_crossing_and_a_budget_of_ones_own(tmp_path):
    write_scaling_sweep(tmp_path)
    assert main(["report", str(tmp_path), "--budget", "3e16"]) == 0
    rows = {(row["cell"], row["quantity"], row["flops"]): row for row in read_csv(tmp_path / "laws.csv")}
    for cell, law in {GPT: SMALL, PLM: STEEP}.items():
        assert float(rows[cell, "beta", ""]["value"]) == pytest.approx(law["beta"], abs=0.05)
        assert float(rows[cell, "gamma", ""]["low"]) < float(rows[cell, "gamma", ""]["high"]) == 1
        best = rows[cell, "best_parameters", "3e+16"]
        assert float(best["value"]) == pytest.approx(best_size(law, 3e16)[0], rel=0.2)
        assert best["caution"] == "extrapolated"
    assert rows[PLM, "overtakes_at_flops", ""]["rival"] == GPT
    points = read_csv(tmp_path / "scaling.csv")
    assert (len(points), sum(row["unseen"] == "True" for row in points)) == (34, 2)
    assert {row["budget"] for row in read_csv(tmp_path / "results.csv")} == {row["budget"] for row in points}
    for page in both_pages(tmp_path):
        assert f"{PLM} takes the lead at" in page.text and "That crossing is significant" in page.text
        assert page.text.count("within the interval") == 2
        assert "predicts held-out text best" not in page.text and "do not identify" not in page.text


def test_the_unseen_run_does_not_move_the_fit_and_can_fail_it(tmp_path):
    for name, surprise in (("usual", 1), ("odd", 1.1)):
        write_scaling_sweep(tmp_path / name, surprise=surprise, keep=lambda values: values["objective"] == "lm")
    assert scaling_laws(tmp_path / "usual")[GPT].constants == scaling_laws(tmp_path / "odd")[GPT].constants
    assert "above the prediction" in (text := summary(tmp_path / "odd")) and "failed its check" in text


@pytest.mark.parametrize(("surprise", "outcome"), [(1, "is significant"), (1.1, "is not significant")])
def test_a_crossing_beyond_the_runs_needs_laws_that_passed_their_check(tmp_path, surprise, outcome):
    write_scaling_sweep(tmp_path, (SMALL, STEEP | {"E": 0.95}), surprise)
    assert f"beyond the fitted budgets. That crossing {outcome}" in summary(tmp_path)


def test_an_optimum_at_the_edge_and_too_few_runs_are_said(tmp_path):
    write_scaling_sweep(tmp_path, (SMALL | {"A": 6}, SMALL), keep=lambda x: x["objective"] == "lm" or x["flops"] < 2e13)
    text = summary(tmp_path)
    assert "At 1.25e13, 2.5e13, 5e13 and 1e14 FLOPs the best size is the smallest one tried" in text
    assert f"{PLM} has no scaling law" in text
    with pytest.raises(UserError, match="at least 8 runs"):
        scaling_laws(tmp_path)


def test_a_sweep_with_only_its_unseen_runs_draws_nothing(tmp_path):
    write_scaling_sweep(tmp_path, keep=lambda values: "unseen" in values)
    assert scaling_section.section(collect([tmp_path])) is None
    assert "has no scaling law" in summary(tmp_path)


def test_a_budget_needs_a_scaling_sweep_and_a_number(tmp_path, capsys):
    SweepFolder(tmp_path, "plain", "", "tokens", ()).save()
    for budget, message in (("1e18", "whose grid has scaling"), ("nan", "Give a number of FLOPs")):
        assert main(["report", str(tmp_path), "--budget", budget]) == 2
        assert message in capsys.readouterr().err


def test_a_cells_values_survive_the_sweeps_record():
    values = load_grid("scaling:cpu").cell_values()
    assert json.loads(json.dumps(values)) == values
