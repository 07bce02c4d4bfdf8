"""A scaling law with its uncertainty: the loss of a run, the best size for a budget, and where two laws cross."""

import dataclasses
import math
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from t5x_like.errors import UserError
from t5x_like.study.analysis import scaling_fit

CONFIDENCE = 0.95
LEAST_RUNS = 8  # Six constants, and two runs to judge the noise by.
RATIO_REACH = 10  # The best size is sought this many times beyond the runs' tokens a parameter, either way.
_LOOSE = 3  # A constant whose interval spans more than this ratio is not identified.
_EVIDENCE = 2.7  # Twice the log likelihood ratio. Runs that are in truth additive exceed it about one time in six.
_ROUNDING = 1e-15  # A cost below this is that of an exact fit.


class Interval(NamedTuple):
    """Holds a value with its confidence interval."""

    value: float
    low: float
    high: float


class Optimum(NamedTuple):
    """Holds the best size for a budget, with its tokens and its loss."""

    parameters: Interval
    tokens: Interval
    loss: Interval
    extrapolated: bool  # Its size, tokens or budget lie outside those of the fitted runs.
    at_limit: bool  # The loss still falls where the search ends, so the law has no optimum to speak of.

    @property
    def caution(self) -> str:
        return "no optimum" if self.at_limit else "extrapolated" if self.extrapolated else ""


class Crossing(NamedTuple):
    """Says at what budget one frontier overtakes another."""

    flops: Interval  # The interval is among the resamples that cross.
    first_ahead_after: bool
    support: float  # The share of resamples in which the lead passes the same way, anywhere in the range.

    @property
    def resolved(self) -> bool:
        return self.support >= (1 + CONFIDENCE) / 2


@dataclasses.dataclass(frozen=True, eq=False)
class ScalingLaw:
    """loss = E + ((A / parameters^alpha)^(1 / gamma) + (B / tokens^beta)^(1 / gamma))^gamma, with 95% intervals.

    With a gamma of 1 it is the additive law, E + A / parameters^alpha + B / tokens^beta.
    """

    fits: np.ndarray  # [1 + resamples, constant], as `scaling_fit` has them. The first is of the runs themselves.
    noise: np.ndarray  # [1 + resamples]: how far one more run would lie from each, in log loss.
    runs: np.ndarray  # Rows of parameters, tokens, FLOPs and loss.

    @property
    def constants(self) -> dict[str, Interval]:
        floor, log_a, log_b, alpha, beta = self.fits.T[:5]
        size, tokens = self._center
        found = {"E": floor, "A": np.exp(log_a + alpha * size), "B": np.exp(log_b + beta * tokens)}
        return {name: _interval(values) for name, values in (found | {"alpha": alpha, "beta": beta}).items()}

    @property
    def gamma(self) -> Interval:
        """Below 1, more tokens are worth more to a larger model. At 1, they are worth the same to every size."""
        return _interval(scaling_fit.with_gamma(self.fits)[:, 5])

    @property
    def size_exponent(self) -> Interval:
        """The best size grows as the budget to this power."""
        alpha, beta = self.fits[:, 3:5].T
        return _interval(beta / (alpha + self._token_cost[0] * beta))

    @property
    def unidentified(self) -> list[str]:
        """Those of E, alpha and beta that the runs leave open. A and B follow their exponents."""
        found, most = self.constants, scaling_fit.EXPONENTS[1]
        loose = [name for name in ("E", "alpha", "beta") if found[name].high >= _LOOSE * found[name].low]
        bounded = [x for x in ("alpha", "beta") if found[x].low <= scaling_fit.EXPONENTS[0] or found[x].high >= most]
        return list(dict.fromkeys(loose + bounded))

    @property
    def scatter(self) -> float:
        """The runs' distance from the law, as a share of their loss: a root mean square."""
        parameters, tokens, _, losses = self.runs.T
        return float(np.sqrt(np.mean(np.log(self.losses(parameters, tokens)[0] / losses) ** 2)))

    def predict(self, parameters: float, tokens: float) -> Interval:
        """The loss of one more run. The interval allows for the fit's error and for that run's own."""
        size, count = _positive("parameters", [parameters]), _positive("tokens", [tokens])
        return _interval(self.losses(size, count)[:, 0] * np.exp(self.noise))

    def optimum(self, flops: float) -> Optimum:
        """The size and tokens that give the lowest loss for a training budget."""
        parameters, tokens, losses = (_interval(each[:, 0]) for each in self.frontier(_positive("flops", [flops])))
        place, seen = np.array([parameters.value, tokens.value, flops]), self.runs[:, :3]
        # Whole steps leave a run's FLOPs a little off its budget.
        outside = (place < 0.98 * seen.min(axis=0)) | (place > 1.02 * seen.max(axis=0))
        at_limit = np.isclose(parameters.value, self._size_limits(np.array([flops]))).any()
        return Optimum(parameters, tokens, losses, bool(outside.any()), bool(at_limit))

    def losses(self, parameters: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """[1 + resamples, run]."""
        return scaling_fit.predict(self.fits, np.log(parameters) - self._center[0], np.log(tokens) - self._center[1])

    def tokens_for(self, flops: float | np.ndarray, parameters: np.ndarray) -> np.ndarray:
        power, log_scale = self._token_cost
        return flops / np.exp(log_scale + power * np.log(parameters))

    def frontier(self, flops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The best parameters, their tokens and their loss, each [1 + resamples, budget]."""
        _, log_a, log_b, alpha, beta, gamma = scaling_fit.with_gamma(self.fits).T[..., None]
        power, center = self._token_cost[0], np.exp(self._center)
        tokens = np.log(self.tokens_for(flops, center[0]) / center[1])
        # Where the two terms' slopes cancel along the budget.
        size = (gamma * np.log(alpha / (power * beta)) + log_a - log_b + beta * tokens) / (alpha + power * beta)
        parameters = (center[0] * np.exp(size.clip(-200, 200))).clip(*self._size_limits(flops))
        counts = self.tokens_for(flops, parameters)
        return parameters, counts, self.losses(parameters, counts)

    def leads(self, other: "ScalingLaw", flops: float) -> tuple[bool, float]:
        """Whether its best loss for a budget is the lower one, and the share of resamples in which it is."""
        ahead = self._leads(other, _positive("flops", [flops]))[:, 0] > 0
        return bool(ahead[0]), float(ahead[1:].mean())

    def crossings(self, other: "ScalingLaw", low: float, high: float) -> list[Crossing]:
        """Where the two laws' best losses cross, between two budgets."""
        low, high = sorted(_positive("budgets", [low, high]))
        budgets = np.geomspace(low, high, 256)
        leads = self._leads(other, budgets)
        changes = np.diff((leads > 0).astype(int), axis=1)
        found = []
        for place in np.flatnonzero(changes[0]):
            alike = changes == changes[0, place]
            crossed = np.flatnonzero(alike.any(axis=1))
            nearest = np.where(alike[crossed], abs(np.arange(len(budgets) - 1) - place), np.inf).argmin(axis=1)
            before, after = leads[crossed, nearest], leads[crossed, nearest + 1]
            flops = budgets[nearest] * (budgets[1] / budgets[0]) ** (before / (before - after))
            found.append(Crossing(_interval(flops), bool(changes[0, place] > 0), (len(crossed) - 1) / (len(leads) - 1)))
        return found

    def _size_limits(self, flops: np.ndarray) -> np.ndarray:
        """Without them, a law that finds no use in size would recommend a model of less than one parameter."""
        (power, log_scale), ratios = self._token_cost, self.runs[:, 1] / self.runs[:, 0]
        ends = np.array([[ratios.max() * RATIO_REACH], [ratios.min() / RATIO_REACH]])
        return (flops / np.exp(log_scale) / ends) ** (1 / (1 + power))

    def _leads(self, other: "ScalingLaw", flops: np.ndarray) -> np.ndarray:
        shared = min(len(self.fits), len(other.fits))
        return other.frontier(flops)[2][:shared] - self.frontier(flops)[2][:shared]

    @property
    def _center(self) -> np.ndarray:
        return np.log(self.runs[:, :2]).mean(axis=0)

    @property
    def _token_cost(self) -> np.ndarray:
        """FLOPs a token, as a power of the parameters. Attention and an encoder make it other than 6 N."""
        parameters, tokens, flops, _ = np.log(self.runs.T)
        return np.polyfit(parameters, flops - tokens, 1)


def fit_scaling_law(
    parameters: ArrayLike,
    tokens: ArrayLike,
    losses: ArrayLike,
    flops: ArrayLike | None = None,
    resamples: int = 1000,
    additive: bool = False,
) -> ScalingLaw:
    """Fits a scaling law to runs. By default `flops` is 6 x parameters x tokens.

    The estimate is the additive law of Hoffmann et al. 2022, unless the runs show that size and tokens interact. The
    intervals allow for an interaction either way. `additive` assumes that there is none, as that paper does.
    Runs of one size and length, such as seeds, are averaged first: they share their distance from the law.
    """
    given = {"parameters": parameters, "tokens": tokens, "flops": tokens if flops is None else flops, "losses": losses}
    columns = [_positive(name, values) for name, values in given.items()]
    if len({len(column) for column in columns}) > 1:
        raise UserError("parameters, tokens, losses and flops differ in length. Give each a value for every run.")
    if resamples < 40:
        raise UserError(f"resamples is {resamples}. A 95% interval needs at least 40.")
    table = np.stack(columns, axis=1)
    table[:, 2] *= 6 * table[:, 0] if flops is None else 1
    alike = np.unique(table[:, :2], axis=0, return_inverse=True)[1].ravel()
    runs = np.array([table[alike == group].mean(axis=0) for group in np.unique(alike)]).reshape(-1, 4)
    _check_design(runs)

    sizes, counts = (np.log(runs[:, :2]) - np.log(runs[:, :2]).mean(axis=0)).T
    data = sizes, counts, runs[:, 3]
    # Two laws must not share their draws, or their errors would cancel in a comparison.
    random = np.random.RandomState(zlib.crc32(runs.astype(np.float32).tobytes()))
    plain = scaling_fit.best_fit(*data)
    if additive:
        estimate, draws = plain, _refits(plain, *data, resamples, random)
    elif _fits_better(coupled := scaling_fit.best_coupled_fit(*data, plain), plain, *data):
        estimate, draws = coupled, _refits(coupled, *data, resamples, random)
    else:
        # A gamma that the runs do not call for only adds noise to the estimate, but the intervals must allow for it.
        # Gamma ends at 1, so refits that all leave it free would err to one side of a law that is truly additive.
        held = resamples // 4
        both = _refits(plain, *data, held, random), _refits(coupled, *data, resamples - held, random)
        estimate, draws = plain, random.permutation(np.vstack(both))
    fits = np.vstack([scaling_fit.with_gamma(estimate[None]), draws[:, :-1]])
    return ScalingLaw(fits, np.append(0, draws[:, -1]), runs)


def _fits_better(
    coupled: np.ndarray, plain: np.ndarray, sizes: np.ndarray, tokens: np.ndarray, losses: np.ndarray
) -> bool:
    """Tests the likelihood ratio for Laplace errors, whose cost is nearly Huber's with so small a delta."""
    after, before = (scaling_fit.cost(fit[None], sizes, tokens, losses)[0] + _ROUNDING for fit in (coupled, plain))
    return bool(2 * (len(losses) - len(coupled)) * np.log(before / after) > _EVIDENCE)


def _refits(
    fit: np.ndarray,
    sizes: np.ndarray,
    tokens: np.ndarray,
    losses: np.ndarray,
    count: int,
    random: np.random.RandomState,
) -> np.ndarray:
    """Refits to resampled residuals. A row has six constants, and then the error of one more run."""
    fitted = scaling_fit.predict(fit[None], sizes, tokens)
    # The fit bends to pass through as many runs as it has constants.
    errors = np.sort(abs(np.log(losses / fitted[0])))[len(fit) :]
    shape = (count, 1 + len(losses))
    # So few residuals leave the size of the noise uncertain too, as in Student's t.
    doubt = np.sqrt(len(errors) / random.chisquare(len(errors), (count, 1)))
    noise = (doubt * random.choice(errors, shape) * random.choice([-1, 1], shape)).clip(-5, 5)
    refits = scaling_fit.descend(np.tile(fit, (count, 1)), sizes, tokens, fitted * np.exp(noise[:, 1:]))
    return np.column_stack([scaling_fit.with_gamma(refits), noise[:, 0]])


def _check_design(runs: np.ndarray) -> None:
    if len(runs) < LEAST_RUNS:
        raise UserError(
            f"A law has up to six constants, so it needs at least {LEAST_RUNS} runs that differ in size or tokens. "
            f"There are {len(runs)}."
        )
    for name, values in zip(("sizes", "numbers of tokens"), runs.T, strict=False):
        if len(set(values)) < 3:
            raise UserError(f"A law needs runs of at least three {name}. These have {len(set(values))}.")
    if abs(np.corrcoef(np.log(runs[:, :2].T))[0, 1]) > 0.995:
        raise UserError(
            "In these runs the size decides the tokens, so the effects of the two cannot be told apart. "
            "Train several sizes at each of two budgets or more."
        )


def _positive(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must be numbers: {error}.") from error
    if array.ndim != 1:
        raise UserError(f"{name} has the shape {array.shape}. Give a list with a number for each run.")
    if wrong := [value for value in array if not 0 < value < math.inf]:
        raise UserError(f"{name} must be finite and above 0, and {wrong[0]:g} is not.")
    return array


def _interval(values: np.ndarray) -> Interval:
    """The first value is the estimate, and the rest are its resamples."""
    low, high = np.quantile(values, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Interval(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))
