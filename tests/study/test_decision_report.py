import dataclasses
import json
import re
import shlex

import pytest

from t5x_like.cli.main import main
from t5x_like.cli.options import split_overrides
from t5x_like.config.loading import load_config
from t5x_like.runtime.run_record import RunRecord
from t5x_like.study.analysis.decision import decisions
from t5x_like.study.analysis.recommendations import recommendations
from t5x_like.study.analysis.runs import collect
from t5x_like.study.analysis.scale_up import scale_up
from t5x_like.study.report import markdown, outline, plotting, use_sheets
from t5x_like.study.report.cost_chart import cost_chart
from t5x_like.study.report.document import Command, Document
from t5x_like.study.report.sections import budgets, choice, uses
from t5x_like.study.uses.record import read_uses
from t5x_like.training.resolving import resolve
from tests.study.made_up_sweeps import HOSTILE, both_pages, from_markdown, read_csv
from tests.study.made_up_uses import CANNOT, CELLS, TASKS, USES, write_sweep_with_uses

ALONE = {"shares": (), "scratch": (), "checkpoints": ()}


def read(path):
    sweep = collect([path]).sweeps[0]
    return sweep, decisions(sweep)


def text_of(section):
    return markdown.render(Document("", [section]))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Its folder's name needs quoting in a shell."""
    path = tmp_path_factory.mktemp("uses") / "my study's $HOME"
    write_sweep_with_uses(path, shares=(0.25,))
    return read(path)


def test_the_json_has_the_planted_winners_and_the_recorded_scores(whole):
    sweep, _ = whole
    found = json.loads(json.dumps(recommendations(sweep), allow_nan=False))
    assert list(found) == ["continuation", "infilling", "news", "random"]
    assert [(found[use]["cell"], found[use]["significant"]) for use in ("continuation", "news", "random")] == [
        ("causal_decoder-lm", True),
        ("encoder-masked_lm", True),
        (None, False),
    ]
    level = {found["infilling"]["cell"], *found["infilling"]["level_with"]}
    assert level == {"noncausal_decoder-span_corruption", "encoder_decoder-span_corruption"}

    records = [read_uses(path)["news"] for path in (sweep.folder.path / "encoder-masked_lm/news").glob("seed-?")]
    news = found["news"]
    assert news["low"] < news["score"] == pytest.approx(sum(sum(x.values) for x in records) / 1200)
    assert (news["baseline"], news["serve_flops"], news["train_flops"]) == (0.25, 7.5e7, 40 * 3e9)


def test_the_first_table_has_each_choice_with_its_baseline_and_costs(whole):
    lead, table = choice.section(whole[1], "").blocks
    assert lead.text.startswith("The best cell depends on the use. On random, no cell beats the baseline")
    rows = {row[0].text: [f"{value.text} {value.detail}".strip() for value in row[1:]] for row in table.values}
    found = recommendations(whole[0])["news"]
    assert rows["news"][:3] == [
        "Encoder · masked LM",
        f"{found['score']:.1%} ({found['low']:.1%} to {found['high']:.1%})",
        "25.0% the majority answer",
    ]
    assert rows["news"][3].startswith("significant Ahead of the next by 2")
    assert rows["news"][4:] == ["1.2e11 FLOPs 20.5k tokens", "32 ms 7.5e7 FLOPs, 32 KiB cache"]
    assert (
        re.match(r"not significant \d seeds cannot tell it from", rows["infilling"][3])
        and "span corruption" in rows["infilling"][3]
    )
    assert rows["random"][0].startswith("Nothing") and " · " not in " ".join(rows["random"])


def test_the_summary_claims_that_the_use_matters_only_if_no_cell_would_do_for_all(tmp_path):
    levels = {"first": [2.0, 2.001, *[2.5] * 5], "second": [2.4, 2.0, *[2.5] * 5]}
    write_sweep_with_uses(tmp_path, levels, {}, **ALONE)
    summary = choice.summary(read(tmp_path)[1])
    assert summary.startswith("Causal decoder · span corruption") and summary.endswith("on first and second.")


def test_a_cell_that_misses_the_baseline_but_is_level_with_the_best_does_not_show_that_the_use_matters(tmp_path):
    write_sweep_with_uses(tmp_path, {"first": [2.0, *[2.5] * 6], "second": [2.001, 2.0, *[2.5] * 5]}, {}, **ALONE)
    first, second = read(tmp_path)[1]
    standings = [dataclasses.replace(x, beats_baseline=x is second.best) for x in second.standings]
    second = dataclasses.replace(second, standings=standings)
    assert first.significant and second.contenders == [first.recommended]
    assert "cannot show that the use matters" in choice.summary([first, second])


def test_the_summary_names_a_task_on_which_pretraining_gave_the_chosen_cell_nothing(whole):
    sweep, made = whole
    helped = {use: found["pretraining_helped"] for use, found in recommendations(sweep).items()}
    assert helped["news"] is True and helped["continuation"] is None
    assert "random weights" not in choice.summary(made)

    news = made[2]
    control, gain = news.scratch[news.recommended]
    noise = gain._replace(mean=gain.margin / 2)
    unaided = dataclasses.replace(news, scratch={news.recommended: (control, noise)})
    assert "On news, the chosen cell does not significantly beat the same" in choice.summary([made[0], unaided])


def test_every_cell_stands_beside_the_baseline_the_public_model_and_its_control(whole):
    sweep, made = whole
    scores = text_of(uses.scores(sweep, made, ""))
    assert f"| Encoder · masked LM | cannot serve ({CANNOT}) | 2." in scores
    assert "| gpt2 (public model) | 1.20" in scores and "| infilling | left to right | All with a score |" in scores
    assert scores.count("**") == 2 * (3 + 1)  # The three choices, and a title.
    added = text_of(uses.pretraining(made, ""))
    assert "| news | Encoder · masked LM | helped | 4" in added
    assert "| random | Encoder · masked LM | not significant |" in added


def test_the_ranks_show_the_two_cells_that_change_places(whole):
    table = budgets.rankings(*whole, "").blocks[1]
    assert [row[1].text for row in table.values] == [
        *("2 → 1", "4 → 4", "1 → 2", "5 → 5", "3 → 3", "6 → 6", "–"),
        "14 of 15",
    ]


def test_the_chart_puts_each_score_at_its_cost(whole):
    sweep, (continuation, *_) = whole
    (axes,) = cost_chart(sweep.cells, continuation).axes  # Training costs are equal, and get no panel.
    points = sorted(tuple(line.get_xydata()[0]) for line in axes.lines if len(line.get_xydata()) == 1)
    assert [cost for cost, _ in points] == [3e7 * (1 + place / 4) for place in range(6)]
    assert [score for _, score in points] == pytest.approx(USES["continuation"][:6], abs=0.02)


def test_the_sheet_has_each_cell_at_each_budget(whole, tmp_path):
    (tmp_path / "uses.csv").write_text(use_sheets.uses([whole]))
    rows = [row for row in read_csv(tmp_path / "uses.csv") if row["use"] == "continuation"]
    assert [(row["status"], row["budget_share"]) for row in rows] == [
        *[("scored", "1")] * 6,
        ("cannot", "1"),
        *[("scored", "0.25")] * 6,
        ("public", ""),
    ]
    assert float(rows[1]["behind"]) == pytest.approx(float(rows[1]["score"]) - float(rows[0]["score"]))


def test_the_commands_are_read_back_as_larger_configs_of_the_winners(whole):
    commands = [block.text for block in budgets.larger(*whole, "").blocks if isinstance(block, Command)]
    parsed = [split_overrides(shlex.split(command)) for command in commands]
    configs = [load_config(rest[rest.index("--config") + 1], overrides) for rest, overrides in parsed]
    assert [(x.objective, x.model.width, x.init_from) for x in configs] == [
        ("lm", 128, ""),
        ("span_corruption", 128, ""),
        ("masked_lm", 128, ""),
        ("masked_lm", 64, parsed[2][0][-1]),
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"architecture": "encoder_decoder", "objective": "span_corruption", "model.width": 256, "model.mlp_size": 1024},
        {"architecture": "encoder", "objective": "masked_lm", "model.kv_heads": 1, "model.head_size": 8},
        {"model.experts": 8, "model.layers": 4},
    ],
)
def test_a_larger_run_resolves_and_costs_ten_times_as_much(quick, changes):
    job = resolve(load_config("tiny", quick | {"train.steps": 500} | changes))
    source = job.loader.data_source
    plan = scale_up(RunRecord(job.config, job.cost, "", "", 1, {}, {}, epoch_tokens=source.epoch_tokens))
    larger = resolve(job.config.override(plan.overrides))
    times = larger.cost.flops_per_step * larger.config.train.steps / (job.cost.flops_per_step * 500)
    assert times == pytest.approx(10, rel=0.05)
    tokens = larger.cost.tokens_per_step * larger.config.train.steps
    assert plan.epochs == pytest.approx(tokens / source.stores[0].tokens)


@pytest.mark.parametrize(
    ("corpus", "tone", "phrase"), [(10**6, "note", "of the prepared text"), (10**4, "warning", "epochs")]
)
def test_a_corpus_that_would_be_repeated_gets_a_warning(tmp_path, corpus, tone, phrase):
    write_sweep_with_uses(tmp_path, {"continuation": USES["continuation"]}, {}, [0], **ALONE)
    sweep, made = read(tmp_path)
    run = sweep.cells[0].runs[0]
    run.record = dataclasses.replace(run.record, epoch_tokens=corpus)
    last = budgets.larger(sweep, made, "").blocks[-1]
    assert last.tone == tone and phrase in last.text
    assert "One seed cannot test a lead" in text_of(choice.section(made, ""))


def test_with_nothing_above_the_baseline_nothing_is_recommended(tmp_path):
    write_sweep_with_uses(tmp_path, {"continuation": [3.0 + n / 10 for n in range(7)]}, {}, **ALONE)
    sweep, made = read(tmp_path)
    assert choice.summary(made) == "No cell beats the baseline on any use, so nothing is recommended."
    assert budgets.larger(sweep, made, "") is None and "**2" not in text_of(uses.scores(sweep, made, ""))


def test_a_sweep_that_has_no_score_yet_says_so(tmp_path):
    write_sweep_with_uses(tmp_path, seeds=[0], **ALONE)
    for file in tmp_path.glob("*/**/run.json"):
        file.unlink()
    study = collect([tmp_path])
    with plotting.style():
        document = outline.document(study, [read(tmp_path)], show_batches=True)
    assert "No cell has a score yet" in from_markdown(markdown.render(document)).text
    assert json.dumps(recommendations(study.sweeps[0]), allow_nan=False).count('"score": null') == 4


def test_the_page_opens_on_the_decision_and_keeps_failures_and_warnings_in_view(tmp_path, capsys):
    tasks = {"news": TASKS["news"]}
    folder = write_sweep_with_uses(tmp_path, {"infilling": USES["infilling"]}, tasks, titles={"news": HOSTILE}, **ALONE)
    dataclasses.replace(folder, suites_skipped="There was no task data.").save()
    folder.error_file(folder.entries[0]).write_text("Out of memory.")
    assert main(["report", str(tmp_path), "--json", "--no-batches"]) == 0

    printed = json.loads(capsys.readouterr().out)["recommendations"]
    assert printed[HOSTILE]["cell"] == list(CELLS)[-1]
    row = read_csv(tmp_path / "recommendations.csv")[1]
    assert (row["use"], float(row["score"])) == (f"'{HOSTILE}", printed[HOSTILE]["score"])
    for page in both_pages(tmp_path):
        above, _, folded = page.text.rpartition("Details")
        for phrase in (
            "What to choose",
            f"Then finetune it on {HOSTILE}:",
            "Out of memory.",
            "There was no task data.",
        ):
            assert phrase in above
        assert "predicts held-out text best" in folded and "predicts held-out text" not in above
        assert "not comparable across objectives" not in above and "script" not in page.tags
    assert "<details open" not in (tmp_path / "report.html").read_text()
