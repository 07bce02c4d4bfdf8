import pytest

from t5x_like import Adapt, Finetune, Grid, load_grid
from t5x_like.errors import UserError
from t5x_like.study.findings import CHANCE, read_findings
from t5x_like.study.grid import cell_name
from t5x_like.study.stages import chosen

WIDTHS = {"model.width": [32, 64]}


def test_cells_are_the_product_of_the_axes_less_the_exclusions():
    axes = {("architecture", "objective"): [("causal_decoder", "lm"), ("encoder_decoder", "prefix_lm")], **WIDTHS}
    grid = Grid(axes, exclude=[{"objective": "prefix_lm", "model.width": 64}])
    assert [cell_name(cell) for cell in grid.cell_values()] == [
        "causal_decoder-lm-width=32",
        "causal_decoder-lm-width=64",
        "encoder_decoder-prefix_lm-width=32",
    ]


def test_names_are_safe_and_distinct_even_where_a_file_system_ignores_case():
    values = ["../../etc", "a/b", "a b", "a_b", "A_b", "한국어", "x" * 500, "x" * 501]
    names = [cell_name({"data.path": value}) for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all("/" not in name and ".." not in name and len(name) <= 120 for name in names)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"axes": {"objective": "lm"}}, "Give it a list"),
        ({"axes": {"model.width": []}}, "Give it a list"),
        ({"axes": {"model.width": [32, 32]}}, "lists a cell twice"),
        ({"axes": {("model.width", "model.heads"): [(32, 2), 64]}}, "needs 2 values"),
        ({"axes": {("model.width", "model.heads"): [(32, 2)], **WIDTHS}}, "model.width is in two axes"),
        ({"axes": {"seed": [0, 1]}}, "not an axis"),
        ({"axes": {name: range(1000) for name in "abcd"}}, "the limit is 10,000"),
        ({"exclude": [{"model.width": 48}]}, "matches no cell"),
        ({"exclude": [{"model.width": 32}, {"model.width": 64}]}, "leave no cell"),
        ({"exclude": {"model.width": 32}}, "Give a list of dicts"),
        ({"axes": list(WIDTHS.items())}, "Give a dict"),
        ({"axes": {3: [1]}}, "Name it after a config field"),
        ({"overrides": [("model.layers", 1)]}, "Give a dict"),
        ({"overrides": {"seed": 5}}, "not an override"),
        ({"seeds": 3}, "Give a list"),
        ({"seeds": []}, "at least one"),
        ({"seeds": [1, 1]}, "one entry twice"),
        ({"match": "flop"}, "Did you mean 'flops'"),
        ({"learning_rates": [0.1, 0]}, "above 0"),
        ({"suites": "t0"}, "Give a list"),
        ({"stages": [Adapt("evaluate")]}, "is taken"),
        ({"stages": [Adapt("a", after="b"), Adapt("b")]}, "Unknown earlier stage 'b'"),
        ({"stages": [Finetune("a"), Adapt("b", after="a")]}, "cannot carry on pretraining after finetuning"),
        ({"findings": [{"name": "1"}]}, "lacks a name or a claim"),
    ],
)
def test_a_malformed_grid_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        Grid(**{"axes": WIDTHS} | fields).cell_values()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "../x"}, "lower-case letters"),
        ({"share": 0}, "above 0"),
        ({"cells": "a"}, "Give a list"),
        ({"overrides": {"model.width": 8}}, "takes model.width from the run"),
        ({"cells": {"a": {"seed": 1}}}, "takes seed from the run"),
    ],
)
def test_a_malformed_stage_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        Adapt(**{"name": "adapt"} | fields)


def test_choosing_a_stage_brings_those_that_it_starts_from():
    stages = [Adapt("a"), Adapt("b"), Finetune("c", after="b")]
    assert chosen(stages, ["c"]) == {"pretrain", "b", "c"}
    assert chosen(stages, ["evaluate"]) == {"pretrain", "evaluate"}
    assert chosen(stages, None) == {"pretrain", "a", "b", "c", "evaluate"}
    with pytest.raises(UserError, match="Did you mean 'pretrain'"):
        chosen(stages, ["pretraining"])


def test_a_grid_file_is_named_after_itself(tmp_path):
    (file := tmp_path / "widths.py").write_text(f"from t5x_like import Grid\ndef get_grid(): return Grid({WIDTHS})")
    assert (load_grid(file).name, load_grid(file).axes) == ("widths", WIDTHS)
    (other := tmp_path / "plain.py").write_text("def get_grid(): return {}")
    with pytest.raises(UserError, match=r"must return a t5x_like\.Grid, not dict"):
        load_grid(other)


@pytest.mark.parametrize("size", ["demo", "cpu", "overnight", "gpu", "paper"])
def test_wang2022_trains_and_evaluates_every_model_that_its_findings_name(size):
    grid = load_grid(f"wang2022:{size}")
    cells = {"pretrain": [cell_name(cell) for cell in grid.cell_values()]}
    for stage in grid.every_stage:
        cells[stage.name] = stage.select(cells[stage.after])
    unevaluated = {stage.name for stage in grid.stages if not stage.evaluate}
    for comparison in (each for finding in read_findings(grid.findings) for each in finding.comparisons):
        for stage, cell in (model.split("/") for model in {comparison.first, comparison.second} - {CHANCE}):
            assert cell in cells[stage]
            assert stage not in unevaluated or comparison.question().source not in grid.suites
    uncovered = [finding["name"] for finding in grid.findings if "not_covered" in finding]
    assert uncovered == (["7", "11", "13", "14"] if size in ("demo", "cpu") else [])
