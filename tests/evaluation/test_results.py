import json

import numpy as np
import pytest
import scipy.stats

from t5x_like.errors import UserError
from t5x_like.evaluation.results import (
    Result,
    SetResult,
    Settings,
    aggregate,
    column,
    read_result,
    read_results,
    record_name,
    summary,
)
from t5x_like.runtime.run_folder import RunFolder


def one_prompt(**fields):
    fields = {name: column(list(values)) for name, values in fields.items()}
    return SetResult({"only": {"id": np.arange(len(next(iter(fields.values())))), **fields}})


def prompts(*accuracies):
    return SetResult({str(n): one_prompt(acc=acc).prompts["only"] for n, acc in enumerate(accuracies)})


def test_a_suite_is_the_median_over_prompts_and_then_the_mean_over_sets():
    odd = prompts([0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1])
    even = prompts([0, 0], [1, 0], [1, 1], [1, 1])
    assert (odd.metrics["acc"], even.metrics["acc"]) == (0.25, 0.75)
    assert Result("t0", {"odd": odd, "even": even}).metrics["acc"] == 0.5


def test_a_prompt_is_scored_on_the_rows_that_it_applies_to():
    found = SetResult({"a": {"id": np.array([3, 8]), "acc": np.array([1, 0])}, "b": {"id": [8], "acc": [1]}})
    np.testing.assert_array_equal(found.table("acc"), [[1, 0], [np.nan, 1]])
    assert found.metrics["acc"] == 0.75
    assert aggregate({"": found.table("acc")}, {"": np.array([[2, 0], [0, 2]])}).tolist() == [1, 0.5]


def test_standard_errors_agree_with_scipy():
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 30, 400)
    acc, logprob = rng.integers(0, 2, 400), -sizes * rng.gamma(4, 0.5, 400)
    metrics = one_prompt(acc=acc, logprob=logprob, bytes=sizes).metrics
    assert metrics["acc_stderr"] == pytest.approx(scipy.stats.sem(acc))
    assert metrics["logprob_stderr"] == pytest.approx(scipy.stats.sem(logprob))

    def bits_per_byte(nats, size, axis=-1):
        return -nats.sum(axis) / size.sum(axis) / np.log(2)

    resampled = scipy.stats.bootstrap((logprob, sizes), bits_per_byte, paired=True, n_resamples=2000, random_state=0)
    assert metrics["bits_per_byte"] == pytest.approx(bits_per_byte(logprob, sizes))
    assert metrics["bits_per_byte_stderr"] == pytest.approx(resampled.standard_error, rel=0.05)


def test_a_suites_error_is_the_spread_of_its_score_over_fresh_examples():
    rng = np.random.default_rng(0)

    def draw():
        ease = rng.normal(size=(2, 1, 100))  # Prompts agree on which examples are easy.
        tables = ease + rng.normal(size=(2, 5, 100)) > np.linspace(-0.3, 0.3, 5)[:, None]
        return Result("t0", {"a": prompts(*tables[0]), "b": prompts(*tables[1])}).metrics

    draws = [draw() for _ in range(200)]
    stated = np.mean([metrics["acc_stderr"] for metrics in draws])
    assert stated == pytest.approx(np.std([metrics["acc"] for metrics in draws]), rel=0.15)


def test_each_perplexity_says_what_it_is_per():
    metrics = one_prompt(logprob=np.log([2**-8, 2**-16]), bytes=[16, 32], tokens=[5, 7], words=[2, 4]).metrics
    expected = {"bits_per_byte": 0.5, "byte_perplexity": 2**0.5, "token_perplexity": 4, "word_perplexity": 16}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert one_prompt(logprob=np.log([1 / 2, 1 / 8]), bytes=[3, 9], greedy=[1, 0]).metrics[
        "perplexity"
    ] == pytest.approx(4)


def test_one_example_has_no_error_and_a_huge_perplexity_is_still_json():
    result = Result("a", {"a": one_prompt(logprob=[-1e4], bytes=[1], greedy=[0])})
    assert result.metrics["logprob_stderr"] is None
    assert json.loads(json.dumps(summary({"a": result}), allow_nan=False))["a"]["perplexity"] > 1e200


def test_a_result_survives_its_file(tmp_path):
    found = one_prompt(acc=[1, 0], chance=[1 / 2, 1 / 3], choice_logprobs=[[-1, -2], [-3, -4, -5]], output=["é", ""])
    result, run = Result("t0", {"a": found}, Settings(limit=2), 7, ("b",), "abc"), RunFolder(tmp_path)
    run.write(name := record_name("t0", result.settings, 7), result.to_record())
    run.write("evaluation/other", {"probe": 1})
    assert name == "evaluation/t0.limit-2.step-7"
    assert [each.to_record() for each in read_results(run, "t0")] == [result.to_record()]
    assert (read_results(run, "eai"), read_result(run, "evaluation/eai")) == ([], None)

    run.write(name, {key: value for key, value in result.to_record().items() if key != "limit"})
    with pytest.raises(UserError, match=r"t0.limit-2.step-7.json is damaged.*Delete it"):
        read_results(run)
