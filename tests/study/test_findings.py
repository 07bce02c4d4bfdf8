import json
import runpy
from pathlib import Path

import pytest

from t5x_like.errors import UserError
from t5x_like.study.analysis.verdicts import PairedDifference, Verdict, judge
from t5x_like.study.findings import PROXY, Question, columns, read_findings

PAPERS = runpy.run_path(str(Path(__file__).parents[2] / "experiments/wang2022/findings.py"))
FINDINGS, ALL_FINDINGS = PAPERS["FINDINGS"], PAPERS["ALL_FINDINGS"]
COMPARISON = {"first": "pretrain/a", "second": "mtf/b", "metric": "t0/acc"}
BITS = {"name": "bits", "metric": "t0/bits_per_byte"}


def finding(**changes):
    return {"name": "1", "claim": "A beats B.", "comparisons": [COMPARISON | changes]}


def test_a_comparison_without_a_proxy_is_asked_on_its_metric():
    plain, proxied = (read_findings([finding(**x)])[0].comparisons[0] for x in ({}, {"proxy": "t0/logprob"}))
    assert plain.question(PROXY) == proxied.question() == Question("pretrain/a", "mtf/b", "t0/acc")
    assert proxied.question(PROXY).metric == "t0/logprob"


@pytest.mark.parametrize(
    ("findings", "message"),
    [
        (finding(), "Give a tuple of dicts"),
        (["A beats B."], r"findings\[0\]: It is a str"),
        ([finding(), finding()], "Two findings are named '1'"),
        ([finding() | {"claim": ""}], "lacks a name or a claim"),
        ([finding() | {"comparisons": []}], "either comparisons, or not_covered"),
        ([finding() | {"comparisons": ["a > b"]}], "must be a group of fields"),
        ([finding(metrc="t0/acc")], "Did you mean 'comparisons.metric'"),
        ([finding(metric="acc")], "Write SOURCE/MEASURE"),
        ([finding(proxy="t0/bits_per_bite")], "Did you mean 'bits_per_byte'"),
        ([finding(first="a")], "Write STAGE/CELL"),
        ([finding(first="chance")], "Write STAGE/CELL"),
        ([finding(second="pretrain/a")], "compared with itself"),
        ([finding(second="chance", metric="t0/logprob")], "no chance level"),
        ([finding(primary=[BITS, BITS])], "its own name"),
        ([finding(primary=[BITS | {"name": "metric"}])], "its own name"),
        ([finding(primary=[BITS | {"metric": "t0/bits"}])], "measure of t0"),
        ([finding(primary=[BITS], within=1)], "both or neither"),
        ([finding() | {"comparisons": [COMPARISON, COMPARISON | {"primary": [BITS]}]}], "Give all the same"),
        ([finding(scope={"prompts": "worst"})], "median"),
        ([finding(scope={"sets": ["rte"]}, metric="heldout/accuracy")], "has no sets or prompts"),
        ([finding(scope={"against": "eai"}, second="chance")], "for two models"),
        ([finding(scope={"against": "eai"}, metric="t0/bits_per_byte")], "cannot compare prompts"),
        ([finding(within=0)], "must be above 0"),
        ([finding(within=1, proxy="t0/logprob")], "both or neither"),
        ([finding(within=1, metric="speedup/final")], "Leave out within"),
        ([finding(paper=[1.6])], "the scores of first and second"),
        ([finding(paper=["high", 2])], "must be a number"),
    ],
)
def test_a_malformed_finding_is_refused(findings, message):
    with pytest.raises(UserError, match=message):
        read_findings(findings)


def test_the_papers_findings_are_plain_json_and_all_there():
    findings = read_findings(json.loads(json.dumps(FINDINGS)))
    assert {int(each.name.rstrip("abc")) for each in findings} == set(range(1, 15))
    assert columns(findings) == ["bits per byte", "likelihood of the right choice", "metric"]
    lacking = {each.name: each.primary for each in findings if each.comparisons and len(each.primary) < 2}
    assert lacking == {"2": ["likelihood of the right choice"], "8": ["bits per byte"]}
    assert columns(read_findings(PAPERS["FULL_SIZE_FINDINGS"])) == ["metric"]


def test_the_papers_numbers_bear_out_its_own_claims():
    findings = read_findings(ALL_FINDINGS)
    (denial,) = (each for each in findings if each.denies)
    assert [first > second for first, second in (x.paper for x in denial.comparisons)] == [True, False, False]
    for comparison in (comparison for each in findings if each is not denial for comparison in each.comparisons):
        match comparison.paper:
            case (speedup,):
                assert speedup > 1
            case (first, second):
                assert first > second if comparison.within is None else abs(first - second) <= comparison.within


@pytest.mark.parametrize("statistics", ["holm", "bonferroni"])
@pytest.mark.parametrize(
    ("second", "verdict"), [(3, Verdict.CONTRADICTED), (0, Verdict.NOT_RESOLVED), (-3, Verdict.REPRODUCED)]
)
def test_a_finding_that_denies_its_comparisons_is_reproduced_when_one_of_them_fails(statistics, second, verdict):
    denial = finding() | {"denies": True, "comparisons": [COMPARISON, COMPARISON | {"first": "pretrain/c"}]}
    leads = {"pretrain/a": PairedDifference(3, 2, 4), "pretrain/c": PairedDifference(second, second - 1, second + 1)}
    found = judge(read_findings([denial]), lambda question, _: leads[question.first], statistics=statistics)
    assert found.findings == {"1": verdict}


def test_a_wider_lead_does_not_contradict_that_a_model_is_best():
    (best,) = (each for each in read_findings(FINDINGS) if each.name == "4a")
    for column in columns([best]):
        assert judge([best], lambda *_: PairedDifference(10, 9, 11), column).findings == {"4a": Verdict.REPRODUCED}


def test_the_numbers_are_those_of_the_papers_tables(shared_data):
    if not (file := shared_data.parent / "notes/wang_results.json").is_file():
        pytest.skip(f"needs the paper's tables as {file.name}")
    tables = json.loads(file.read_text())
    short = {"causal_decoder": "CD", "noncausal_decoder": "ND", "encoder_decoder": "ED"}
    short |= {"lm": "FLM", "prefix_lm": "PLM", "span_corruption": "MLM"}
    stages = {
        "pretrain": "pretrain_168B",
        "mtf": "pretrain_168B+mtf_13B",
        "extend_mtf": "pretrain_219B+mtf_13B",
        "extend_nd_mtf": "pretrain_219B+mtf_as_ND_13B",
        "adapt_mtf": "pretrain_168B+adapt_ND_MLM_51B+mtf_as_ND_13B",
        "budget_50": "pretrain_84B",
        "mtf_50": "pretrain_84B+mtf_13B",
        "mtf_25": "pretrain_42B+mtf_13B",
        "lm_adapt_mtf": "pretrain_38B+adapt_LM_4B+mtf_13B",
    }
    rows = {(row["stage"], f"{row['architecture']}:{row['objective']}"): row for row in tables["rows"]}
    speedups = {(row["start"], row["from_scratch_baseline"]): row["speedup"] for row in tables["adaptation_speedups"]}

    def cell(model):
        return ":".join(short[part] for part in model.partition("/")[2].split("-"))

    def row(model, half_way):
        if model == "chance":
            return rows["chance", "None:None"]
        return rows["pretrain_84B" if half_way else stages[model.partition("/")[0]], cell(model)]

    for each in (*read_findings(FINDINGS), *read_findings(ALL_FINDINGS)):
        for comparison in each.comparisons:
            models, source = (comparison.first, comparison.second), comparison.question().source
            if source == "speedup":
                assert comparison.paper == (speedups[tuple(map(cell, models))],)
            elif each.name in ("12", "13", "14a", "14b"):
                assert comparison.paper == ()
            else:
                assert comparison.paper == tuple(row(model, each.name == "3")[source] for model in models)
