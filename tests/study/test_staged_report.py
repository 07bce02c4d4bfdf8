import dataclasses
import json
import sys

import numpy as np
import pytest

from t5x_like.cli.main import main
from t5x_like.evaluation.results import Result, SetResult, read_results
from t5x_like.study.analysis.evidence import Evidence
from t5x_like.study.analysis.measures import CHOICE_ACCURACY, PROBABILITY
from t5x_like.study.analysis.runs import collect
from t5x_like.study.analysis.suite_scores import suite_scores
from t5x_like.study.report import markdown, report, spreadsheets
from t5x_like.study.report.document import Document
from t5x_like.study.report.sections import curves, findings, headline, runs, suites
from t5x_like.study.sweep.folder import RateTrials
from tests.study.made_up_sweeps import HOSTILE, answers, both_pages, read_csv, write_staged_sweep, write_suites

GPT, PLM, T5 = "causal_decoder-lm", "encoder_decoder-prefix_lm", "encoder_decoder-span_corruption"


def finding(name, first, second, metric="t0/acc", **fields):
    return {
        "name": name,
        "claim": HOSTILE,
        "comparisons": [{"first": first, "second": second, "metric": metric, **fields}],
    }


FINDINGS = [
    finding("true", f"mtf/{T5}", f"mtf/{GPT}", proxy="t0/bits_per_byte", paper=[60.6, 51.4]),
    finding("false", f"mtf/{GPT}", f"mtf/{T5}", proxy="t0/logprob"),
    finding("too small", f"pretrain/{GPT}", f"pretrain/{PLM}", "eai/acc", proxy="heldout/bits_per_byte"),
    finding("both guess", f"pretrain/{GPT}", f"pretrain/{PLM}", within=30),
    finding("level", f"mtf/{GPT}", f"mtf/{PLM}", within=30),
    finding("guesses", f"pretrain/{GPT}", "chance", within=30),
    finding("sooner", f"adapt/{T5}", f"pretrain/{PLM}", "speedup/final", paper=[1.6]),
    finding("other loss", f"adapt/{T5}", f"pretrain/{GPT}", "speedup/final"),
    finding("skipped", f"adapt_mtf/{T5}", f"mtf/{T5}"),
    finding("misspelled", "mtf/gpt", f"mtf/{T5}"),
    {"name": "beyond", "claim": "It scales.", "not_covered": "There is one size."},
]


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    sweep = write_staged_sweep(tmp_path_factory.mktemp("staged"), FINDINGS)
    counts = {"rte": {"examples": 200, "overlapping": 3}, "hellaswag": {"examples": 300, "overlapping": 0}}
    sweep.save_overlap({"n": 13, "unit": "words", "sets": counts}, {})
    sweep.save_rate_trials(GPT, RateTrials([0.01, 0.03, 0.1], [2.345, 2.123, None], 0.03))
    sweep.save_rate_trials(T5, RateTrials([0.01, 0.03, 0.1], [2.5, 2.6, 2.7], 0.01))
    report([sweep.path])
    return sweep


def test_each_finding_gets_the_verdict_that_was_planted(staged):
    rows = read_csv(staged.path / "verdicts.csv")
    own, proxy = ({row["finding"]: row for row in rows if row["judged_on"] == on} for on in ("metric", "proxy"))
    assert {name: row["finding_verdict"] for name, row in own.items()} == {
        "true": "reproduced",
        "false": "contradicted",
        "too small": "not resolved",
        "both guess": "not resolved",
        "level": "reproduced",
        "guesses": "reproduced",
        "sooner": "reproduced",
        "other loss": "not run",
        "skipped": "not run",
        "misspelled": "not run",
        "beyond": "not covered",
    }
    verdicts = [proxy[name]["verdict"] for name in ("true", "false", "too small")]
    assert verdicts == ["reproduced", "contradicted", "reproduced"]
    assert [own[name]["first_at_chance"] for name in ("true", "too small")] == ["False", "True"]
    assert (own["true"]["paper_first"], proxy["true"]["paper_first"]) == ("60.6", "")
    assert float(own["true"]["lead"]) == pytest.approx(
        float(own["true"]["ours_first"]) - float(own["true"]["ours_second"])
    )
    assert float(own["true"]["confidence"]) == pytest.approx(1 - 0.05 / 7)
    assert float(own["sooner"]["speedup"]) == pytest.approx(2)


def test_both_pages_say_what_ran_and_what_did_not(staged):
    for page in both_pages(staged.path):
        assert "script" not in page.tags
        for phrase in (
            "On the paper's metric: 4 reproduced, 1 contradicted, 2 not resolved and 3 not run.",
            "60.6 vs 51.4",
            "scores at chance",
            "There is one size.",
            "The sweep has no mtf/gpt.",
            "Stages that did not run: adapt_mtf. There was no time.",
            "Missing 1 of 3 sets: story_cloze.",
            "37.5%",  # Chance, over a set of two choices and one of four.
            "2.00×",
            "3 of 500 evaluation examples, in 1 of 2 sets, share a run of 13 words",
            "diverged",
            "at the edge of the rates tried for Encoder-decoder · span corruption.",
            HOSTILE,
        ):
            assert phrase in page.text


def test_a_verdict_says_whether_all_or_some_of_its_scores_are_at_chance(tmp_path):
    claims = [
        finding("learns", f"mtf/{T5}", f"pretrain/{T5}"),
        finding("both guess", f"pretrain/{GPT}", f"pretrain/{PLM}"),
        finding("guesses", f"pretrain/{GPT}", "chance", within=30),
    ]
    table = findings.overview(collect([write_staged_sweep(tmp_path, claims, seeds=range(3)).path])).blocks[1]
    assert [row[2].detail for row in table.rows] == ["some scores at chance", "scores at chance", "scores at chance"]


def test_results_have_one_row_a_run_with_the_scores_that_evaluation_stored(staged):
    rows = {(row["stage"], row["cell"], int(row["seed"])): row for row in read_csv(staged.path / "results.csv")}
    assert len(rows) == len(staged.entries)
    sets = (row for row in read_csv(staged.path / "sets.csv") if row["suite"] == "t0")
    by_set = {(row["stage"], row["cell"], int(row["seed"]), row["set"]): row for row in sets}
    for entry in staged.entries:
        row = rows[entry.stage, entry.cell, entry.seed]
        assert (row["status"], row["objective"]) == ("finished", entry.values["objective"])
        assert bool(row["t0_acc"]) == (entry.stage != "adapt")
        for result in read_results(staged.run(entry)):
            for measure in ("acc", "probability", "logprob", "bits_per_byte"):
                key = f"{result.name}_{measure}"
                assert float(row[key]) == pytest.approx(result.metrics[measure])
                if result.name == "t0":  # Sets with several prompts share their bootstrap with `eval`.
                    for name, found in result.sets.items():
                        own = by_set[entry.stage, entry.cell, entry.seed, name][f"{measure}_stderr"]
                        assert float(own) == pytest.approx(found.metrics[f"{measure}_stderr"])
                # The report resamples a suite whole, and `eval` adds its sets' errors in quadrature.
                assert float(row[f"{key}_stderr"]) == pytest.approx(result.metrics[f"{measure}_stderr"], rel=0.15)
    assert [rows[stage, T5, 0]["stage_objective"] for stage in ("adapt", "mtf")] == ["prefix_lm", "finetuning"]
    assert len(read_csv(staged.path / "sets.csv")) == 30 * 2 * 2


def test_only_scores_at_chance_are_flagged(staged):
    table = next(block for block in suites.section(collect([staged.path])).blocks if hasattr(block, "rows"))
    assert [row[3].text.endswith("†") for row in table.values[1:]] == [True] * 3 + [False] * 3


def test_a_set_of_open_answers_is_left_out_of_the_probability_and_its_chance():
    choices = answers(np.random.default_rng(0), 1, prompts=1, count=10, choices=2)
    open_answers = SetResult({"": {"id": np.arange(10), "acc": np.zeros(10), "chance": np.zeros(10)}})
    found = suite_scores(Result("eai", {"rte": choices, "lambada": open_answers}))
    assert (found.chance(CHOICE_ACCURACY), found.chance(PROBABILITY)) == (0.25, 0.5)
    assert found.score(PROBABILITY).value == pytest.approx(choices.metrics["probability"])


def test_one_seed_gives_no_verdict_of_any_kind(tmp_path):
    write_staged_sweep(tmp_path, FINDINGS, seeds=[0])
    for judgment in Evidence(collect([tmp_path]).sweeps[0]).judgments.values():
        assert set(judgment.findings.values()) == {"not resolved", "not run", "not covered"}


def test_runs_scored_on_other_examples_are_not_paired(tmp_path):
    sweep = write_staged_sweep(tmp_path, FINDINGS, seeds=[0, 1])
    first, second, *_ = sweep.entries
    for file in sweep.run(first).path.glob("evaluation/*limit*"):
        file.unlink()
    for entry in (first, second):
        write_suites(sweep, entry, skill=9, limit=50)
    study = collect([tmp_path])
    assert [sorted(cell.suite_scores("t0", CHOICE_ACCURACY)) for cell in study.cells] == [[1], [0, 1], [0, 1]]
    assert study.cells[1].suite_scores("t0", CHOICE_ACCURACY)[0].value < 0.5
    assert any("Left out: 1 run" in getattr(block, "text", "") for block in suites.section(study).blocks)


def as_markdown(describe, path):
    return markdown.render(Document("", [describe(collect([path]))]))


def test_an_unresolved_comparison_is_told_what_it_needs(staged):
    rows = {(row["finding"], row["judged_on"]): row for row in read_csv(staged.path / "verdicts.csv")}
    assert rows["true", "metric"]["seeds_needed"] == rows["skipped", "metric"]["seeds_needed"] == ""
    small = rows["too small", "metric"]
    assert int(small["seeds_needed"]) > 5 and small["gap_may_be_noise"] == "True"
    assert small["would_be"] == ("reproduced" if float(small["lead"]) > 0 else "contradicted")
    assert small["tokens_unknown"] == "measured only once a run"
    assert "both score at chance" in rows["both guess", "metric"]["obstacle"]
    for page in both_pages(staged.path):
        assert f"{small['seeds_needed']} seeds" in page.text


def test_primary_measures_lead_the_summary_with_the_papers_metric_beside_them(tmp_path):
    bits, share = {"name": "bits", "metric": "heldout/bits_per_byte"}, {"name": "share", "metric": "t0/probability"}
    findings = [
        finding("one", f"pretrain/{GPT}", f"pretrain/{PLM}", primary=[bits, share]),
        finding("two", f"mtf/{GPT}", f"mtf/{T5}", primary=[share]),
    ]
    write_staged_sweep(tmp_path, findings)
    lead, table, *_ = headline.section(collect([tmp_path])).blocks
    assert lead.text == "On bits (primary): 1 reproduced. On share (primary): 1 contradicted and 1 not resolved."
    assert table.header[1:] == ["On bits (primary)", "On share (primary)", "On the paper's metric"]
    assert [[value.text for value in row] for row in table.values] == [
        ["reproduced", "one", "–", "–"],
        ["contradicted", "–", "two", "two"],
        ["not resolved", "–", "one", "one"],
    ]
    assert ",two,bits," not in (sheet := spreadsheets.verdicts(collect([tmp_path]))) and ",two,share," in sheet


def test_a_crossing_of_training_curves_is_marked_and_listed(tmp_path):
    sweep = write_staged_sweep(tmp_path, seeds=range(3))
    assert "No two of the colored curves cross" in as_markdown(curves.heldout, tmp_path)
    for entry in (entry for entry in sweep.entries if (entry.stage, entry.cell) == ("pretrain", GPT)):
        rows = sweep.run(entry).metrics()
        rows[1]["bits_per_byte"] += 1 + (entry.seed - 1) / 100  # As far behind at step 20 as it is ahead at 40.
        sweep.run(entry).metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    row = "| Causal decoder · full LM | Encoder-decoder · prefix LM | plain prompt | significant | 15.4k tokens |"
    assert row in as_markdown(curves.heldout, tmp_path)


def test_the_report_says_how_it_was_made_and_names_no_folder_of_the_machine(tmp_path, monkeypatch):
    command = ["/opt/bin/t5x-like", "sweep", "wang2022", f"--config.data.path={tmp_path}/a b=3,/srv/c/=1"]
    monkeypatch.setattr(sys, "argv", [*command, "--out", str(tmp_path / "study"), "--data", "gs://bucket/tasks"])
    monkeypatch.setenv("T5X_LIKE_COMMIT", "abc123")
    sweep = write_staged_sweep(tmp_path / "study", seeds=[0])
    sweep.error_file(sweep.entries[0]).write_text(f"Cannot read {tmp_path}/store/store.json.")
    (sweep.run(sweep.entries[1]).path / "run.json").write_text("{")
    text = as_markdown(runs.setup, sweep.path) + as_markdown(runs.without_result, sweep.path)
    assert "t5x-like sweep wang2022 '--config.data.path=a b=3,c/=1' --out study --data gs://bucket/tasks" in text
    assert "| Commit | abc123 |" in text and "Cannot read store.json." in text
    assert f"{PLM}/seed-0/run.json" in text and tmp_path.name not in text


def test_a_malformed_finding_in_a_folder_is_refused(tmp_path, capsys):
    sweep = write_staged_sweep(tmp_path, seeds=[0])
    dataclasses.replace(sweep, findings=({"name": "1"},)).save()
    assert main(["report", str(tmp_path)]) == 2
    assert "findings[0]: It lacks a name or a claim" in capsys.readouterr().err


def test_a_scope_compares_prompts_and_sets(tmp_path):
    one, other = f"mtf/{T5}", f"mtf/{GPT}"
    scopes = {
        "mean": (one, {"against": "t0", "prompts": "mean"}),
        "best": (one, {"against": "t0", "prompts": "best"}),
        "one set": (other, {"sets": ["rte", "absent"]}),
        "minus": (other, {"sets": ["rte"], "minus": ["hellaswag"]}),
        "none": (other, {"sets": ["absent"]}),
    }
    findings = [finding(name, one, second, "eai/acc", scope=scope) for name, (second, scope) in scopes.items()]
    sweep = write_staged_sweep(tmp_path, findings, seeds=[0, 1])
    (tmp_path / "verdicts.csv").write_text(spreadsheets.verdicts(collect([tmp_path])))
    rows = {row["finding"]: row for row in read_csv(tmp_path / "verdicts.csv")}

    def score(cell, suite, sets, reduce=np.mean):
        runs = [sweep.run(x) for x in sweep.entries if (x.stage, x.cell) == ("mtf", cell)]
        results = [x for run in runs for x in read_results(run) if x.name == suite]
        prompts = [result.sets[name].prompts.values() for result in results for name in sets]
        return 100 * np.mean([reduce([examples["acc"].mean() for examples in each]) for each in prompts])

    def lead(sets):
        return score(T5, "eai", sets) - score(GPT, "eai", sets)

    both = ["rte", "hellaswag"]
    for name, reduce in (("mean", np.mean), ("best", np.max)):
        assert float(rows[name]["lead"]) == pytest.approx(score(T5, "eai", both) - score(T5, "t0", both, reduce))
    assert float(rows["one set"]["lead"]) == pytest.approx(lead(["rte"]))
    assert float(rows["minus"]["lead"]) == pytest.approx(lead(["rte"]) - lead(["hellaswag"]))
    assert (rows["minus"]["scope"], rows["none"]["verdict"]) == ("on rte; minus hellaswag", "not run")
