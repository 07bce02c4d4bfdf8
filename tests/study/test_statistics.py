import numpy as np
import pytest
import scipy.stats

from t5x_like.study.statistics import crossed_estimate, estimate, ratio_scores


@pytest.mark.parametrize("count", [2, 3, 30])
@pytest.mark.parametrize("confidence", [0.95, 0.99])
def test_the_interval_is_scipys(count, confidence):
    values = np.random.default_rng(count).normal(3, 2, count)
    mean, margin = estimate(values, confidence)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval(confidence)
    assert (mean - margin, mean + margin) == pytest.approx(tuple(expected))


def test_one_seed_has_no_interval_and_proves_nothing():
    for result in (estimate([5.0]), crossed_estimate(np.full((1, 100), 5.0))):
        assert result == (5.0, None)
        assert not result.above_zero


def test_where_examples_agree_the_crossed_interval_is_a_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, 4))
    mean, margin = crossed_estimate(np.tile((first - second)[:, None], 50))
    assert (mean - margin, mean + margin) == pytest.approx(
        tuple(scipy.stats.ttest_rel(first, second).confidence_interval())
    )


@pytest.mark.parametrize("seeds", [2, 3, 8])
@pytest.mark.parametrize(("seed_noise", "example_noise"), [(1, 0), (0, 8), (1, 8), (0, 0)])
def test_the_crossed_interval_covers_the_truth(seeds, seed_noise, example_noise):
    rng = np.random.default_rng(0)
    trials, misses = 1000, 0
    for _ in range(trials):
        scores = rng.normal(0, seed_noise, (seeds, 1)) + rng.normal(0, example_noise, 64) + rng.normal(size=(seeds, 64))
        mean, margin = crossed_estimate(scores)
        misses += abs(mean) > margin
    assert misses <= scipy.stats.binom.ppf(0.999, trials, 0.05)


def test_a_planted_difference_is_found():
    rng = np.random.default_rng(0)
    trials = (1 + rng.normal(0, 0.1, (3, 1)) + rng.normal(size=(3, 64)) for _ in range(200))
    assert sum(crossed_estimate(scores).above_zero for scores in trials) >= 180


def test_ratio_scores_have_the_ratios_mean_and_its_bootstrap_error():
    rng = np.random.default_rng(0)
    size = rng.integers(5, 100, 400).astype(float)
    bits = size * rng.normal(2, 0.5, 400) + 20
    scores = ratio_scores(bits, size)
    resampled = rng.integers(0, 400, (4000, 400))
    assert scores.mean() == pytest.approx(bits.sum() / size.sum())
    assert scipy.stats.sem(scores) == pytest.approx((bits[resampled].sum(1) / size[resampled].sum(1)).std(), rel=0.05)
