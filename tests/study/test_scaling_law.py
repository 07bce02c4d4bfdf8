import numpy as np
import pytest
import scipy.optimize
import scipy.special

from t5x_like import UserError, fit_scaling_law

# Sizes at each of four budgets, as in the shipped grid.
WIDTHS = {1: (32, 48, 64), 2: (32, 48, 64, 96, 128), 4: (48, 64, 96, 128), 8: (64, 96, 128, 192)}
N = np.array([34.5 * width**2 + 4096 * width for widths in WIDTHS.values() for width in widths])
C = np.array([times * 1.25e13 for times, widths in WIDTHS.items() for _ in widths])
D = C / 6 / N
SMALL = {"E": 1.1, "A": 60, "B": 3000, "alpha": 0.4, "beta": 0.55}
STEEP = SMALL | {"E": 0.9, "A": 79, "B": 3950}  # Behind at first, and ahead in the end.
CHINCHILLA = {"E": 1.69, "A": 406.4, "B": 410.7, "alpha": 0.34, "beta": 0.28}
COUPLED = {"E": 1.0, "A": 40, "B": 200, "alpha": 0.3, "beta": 0.35, "gamma": 0.5}


def loss(law, parameters, tokens):
    terms = [law["A"] / parameters ** law["alpha"], law["B"] / tokens ** law["beta"]]
    return law["E"] + np.linalg.norm(terms, 1 / law.get("gamma", 1), axis=0)


def kaplan(parameters, tokens):
    """Equation 1.5 of Kaplan et al. (2020), with scales that suit these runs."""
    return ((3e9 / parameters) ** 0.8 + 4e10 / tokens) ** 0.1


def best_size(law, flops, per_token=lambda size: 6 * size):
    """By search, so that it shares no algebra with the code."""
    found = scipy.optimize.minimize_scalar(
        lambda x: loss(law, np.exp(x), flops / per_token(np.exp(x))), bounds=(5, 35), options={"xatol": 1e-8}
    )
    return np.exp(found.x), found.fun


def noisy_fit(rng, law=SMALL, noise=0.002, resamples=150):
    return fit_scaling_law(N, D, loss(law, N, D) * np.exp(noise * rng.normal(size=len(N))), resamples=resamples)


def within(interval, value):
    return interval.low <= value <= interval.high


@pytest.mark.parametrize(("law", "scale"), [(SMALL, 1), (CHINCHILLA, 1000)])
def test_known_constants_are_recovered(law, scale):
    found = fit_scaling_law(scale * N, scale * D, loss(law, scale * N, scale * D), resamples=40)
    assert {name: interval.value for name, interval in found.constants.items()} == pytest.approx(law, rel=1e-4)
    assert found.size_exponent.value == pytest.approx(law["beta"] / (law["alpha"] + law["beta"]), rel=1e-4)
    assert found.unidentified == [] and found.gamma.value == 1


def test_a_coupled_law_and_its_best_size_are_recovered():
    found = fit_scaling_law(N, D, loss(COUPLED, N, D), resamples=40)
    constants = found.constants | {"gamma": found.gamma}
    assert {name: interval.value for name, interval in constants.items()} == pytest.approx(COUPLED, rel=1e-4)
    best = found.optimum(1e16)
    assert (best.parameters.value, best.loss.value) == pytest.approx(best_size(COUPLED, 1e16), rel=1e-4)


def test_a_larger_run_is_predicted_when_size_and_tokens_interact():
    rng, truth, hits = np.random.default_rng(0), kaplan(2.6e6, 3e7), 0
    for _ in range(8):
        losses = kaplan(N, D) * np.exp(0.001 * rng.normal(size=len(N)))
        predicted = fit_scaling_law(N, D, losses, resamples=60).predict(2.6e6, 3e7)
        assert predicted.value == pytest.approx(truth, rel=0.01) and predicted.high < 1.025 * predicted.low
        hits += within(predicted, truth)
    assert hits >= 7


def test_the_additive_law_can_be_asked_for_and_then_misses_an_interaction():
    law = fit_scaling_law(N, D, kaplan(N, D), resamples=100, additive=True)
    assert law.gamma == (1, 1, 1)
    assert law.predict(2.6e6, 3e7).low > kaplan(2.6e6, 3e7)


def test_additive_runs_mostly_keep_the_additive_estimate_while_the_intervals_allow_for_another():
    rng = np.random.default_rng(0)
    gammas = [noisy_fit(rng, resamples=40).gamma for _ in range(12)]
    assert sum(gamma.value == 1 for gamma in gammas) >= 8
    assert all(gamma.low < 0.99 for gamma in gammas)


def test_the_fit_is_as_good_as_scipys_on_the_papers_objective():
    losses = loss(SMALL, N, D) * np.exp(0.004 * np.random.default_rng(0).normal(size=len(N)))

    def errors(x):
        e, a, b, alpha, beta = x
        return np.logaddexp(e, np.logaddexp(a - alpha * np.log(N), b - beta * np.log(D))) - np.log(losses)

    def packed(law):
        return [*np.log([law["E"], law["A"], law["B"]]), law["alpha"], law["beta"]]

    theirs = scipy.optimize.least_squares(errors, packed(SMALL), loss="huber", f_scale=1e-3, x_scale="jac")
    ours = packed({name: x.value for name, x in fit_scaling_law(N, D, losses, resamples=40).constants.items()})
    assert scipy.special.huber(1e-3, errors(ours)).sum() == pytest.approx(theirs.cost, rel=1e-3)
    assert ours[3:] == pytest.approx(theirs.x[3:], abs=0.005)


def test_one_bad_run_hardly_moves_the_fit():
    losses = loss(SMALL, N, D)
    losses[5] *= 1.2
    assert fit_scaling_law(N, D, losses, resamples=40).constants["alpha"].value == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("per_token", [lambda size: 6 * size, lambda size: 40 * size**0.8])
def test_the_optimum_is_the_lowest_loss_that_the_budget_buys(per_token):
    law = fit_scaling_law(N, D, loss(SMALL, N, D), D * per_token(N), resamples=40)
    for flops, extrapolated in ((2.5e13, False), (1e17, True)):
        best, (size, lowest) = law.optimum(flops), best_size(SMALL, flops, per_token)
        assert (best.parameters.value, best.loss.value) == pytest.approx((size, lowest), rel=1e-4)
        assert best.tokens.value * per_token(size) == pytest.approx(flops, rel=1e-4)
        assert best.extrapolated is extrapolated


def coverage(noise, trials, truth=SMALL):
    rng, hits = np.random.default_rng(1), []
    size, lowest = best_size(truth, 1e15)
    for _ in range(trials):
        law = noisy_fit(rng, truth, noise)
        best, unseen = law.optimum(1e15), loss(truth, 2.6e6, 3e7) * np.exp(noise * rng.normal())
        pairs = [(law.constants[name], truth[name]) for name in ("E", "alpha", "beta")]
        pairs += [(best.parameters, size), (best.loss, lowest), (law.predict(2.6e6, 3e7), unseen)]
        hits.append([within(*pair) for pair in pairs])
    return np.mean(hits, axis=0)


def test_intervals_cover_the_truth():
    assert coverage(0.001, 40).min() >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize(("truth", "noise"), [(SMALL, 0.0005), (SMALL, 0.003), (SMALL, 0.01), (COUPLED, 0.003)])
def test_intervals_cover_at_about_their_rate(truth, noise):
    found = coverage(noise, 200, truth)
    print(found)
    assert found.min() >= 0.9
    assert found.mean() < 0.99


def test_noisy_runs_over_a_narrow_range_are_said_not_to_identify_the_law():
    assert "E" in noisy_fit(np.random.default_rng(0), noise=0.02).unidentified
    assert "alpha" in noisy_fit(np.random.default_rng(0), SMALL | {"A": 0}).unidentified


@pytest.mark.parametrize(("useless", "ratio"), [("A", 10 * max(D / N)), ("B", min(D / N) / 10)])
def test_a_law_without_an_optimum_says_so_and_names_no_absurd_size(useless, ratio):
    best = fit_scaling_law(N, D, loss(SMALL | {useless: 0}, N, D), resamples=40).optimum(1e14)
    assert best.caution == "no optimum"
    assert best.tokens.value / best.parameters.value == pytest.approx(ratio)


def test_seeds_do_not_count_as_independent_runs():
    losses = loss(SMALL, N, D) * np.exp(0.002 * np.random.default_rng(0).normal(size=len(N)))
    once, twice = (fit_scaling_law(*(np.tile(x, n) for x in (N, D, losses)), resamples=40) for n in (1, 2))
    assert once.constants == twice.constants


def test_a_planted_crossing_is_found_where_it_is():
    rng = np.random.default_rng(0)
    truth = np.exp(
        scipy.optimize.brentq(lambda x: best_size(SMALL, np.exp(x))[1] - best_size(STEEP, np.exp(x))[1], 28, 36)
    )
    covered = 0
    for _ in range(20):
        small, steep = noisy_fit(rng, SMALL), noisy_fit(rng, STEEP)
        crossing = steep.crossings(small, 1.25e13, 1e16)[0]
        assert crossing.resolved and crossing.first_ahead_after and crossing.flops.high < 2 * crossing.flops.low
        assert steep.leads(small, 1.25e13) == (False, 0)
        covered += within(crossing.flops, truth)
    assert covered >= 17


def test_equal_laws_seldom_have_a_resolved_crossing():
    rng = np.random.default_rng(0)
    found = [noisy_fit(rng, noise=0.001).crossings(noisy_fit(rng, noise=0.001), 1.25e13, 1e16) for _ in range(20)]
    assert sum(map(bool, found)) >= 8  # Their estimates often do cross.
    assert sum(any(crossing.resolved for crossing in each) for each in found) <= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((N[:7], D[:7], N[:7]), "at least 8 runs"),
        (([], [], []), "There are 0"),
        ((np.resize([1e6, 2e6], 16), D, N), "three sizes"),
        ((np.arange(1, 10), 20 * np.arange(1, 10), np.ones(9)), "cannot be told apart"),
        ((N, D[:-1], N), "differ in length"),
        ((N, D, np.where(N > 1e6, np.nan, 1)), "losses must be finite"),
        ((N, ["many"] * 16, N), "tokens must be numbers"),
    ],
)
def test_runs_that_cannot_give_a_law_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        fit_scaling_law(*arguments)
