"""Fits the law E + ((A / N^alpha)^(1 / gamma) + (B / D^beta)^(1 / gamma))^gamma to many sets of losses at once.

A fit is a row of constants: E, log A, log B, alpha, beta and gamma. A row without gamma holds it at 1, which is the
additive law of Hoffmann et al. (2022). With E = 0 the law is that of Kaplan et al. (2020). `sizes` and `tokens` are
logarithms. Center them on zero, or A and alpha are too entangled to converge.
"""

import itertools

import numpy as np
from scipy.optimize import nnls
from scipy.special import huber, xlogy

DELTA = 1e-3  # Of the Huber loss on the logarithm of the loss, as in the paper.
EXPONENTS = (0.01, 3.0)
LOWER = np.array([0, -30, -30, EXPONENTS[0], EXPONENTS[0], 0.05])
UPPER = np.array([np.inf, 30, 30, EXPONENTS[1], EXPONENTS[1], 1])
_STARTS = (0.1, 0.3, 0.6, 1.2)
_GAMMAS = (0.1, 0.3)
_ITERATIONS = 300


def with_gamma(constants: np.ndarray) -> np.ndarray:
    """Returns rows of all six constants, with a gamma of 1 where they have none."""
    return constants if constants.shape[1] == len(LOWER) else np.column_stack([constants, np.ones(len(constants))])


def terms(constants: np.ndarray, sizes: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the three terms that add up to the loss, each broadcasting to [fit, run]."""
    floor, log_a, log_b, alpha, beta, gamma = with_gamma(constants).T[..., None]
    by_size, by_tokens = (log_a - alpha * sizes) / gamma, (log_b - beta * tokens) / gamma
    shared = (gamma - 1) * np.logaddexp(by_size, by_tokens)
    return floor, np.exp(by_size + shared), np.exp(by_tokens + shared)


def predict(constants: np.ndarray, sizes: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns the loss that each set of constants gives each run."""
    floor, by_size, by_tokens = terms(constants, sizes, tokens)
    return floor + by_size + by_tokens


def cost(constants: np.ndarray, sizes: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Returns how badly each set of constants fits the losses."""
    return huber(DELTA, np.log(predict(constants, sizes, tokens) / losses)).sum(axis=1)


def best_fit(sizes: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Finds the five constants of the additive law that fit best.

    The cost has local minima, so it starts from a grid of exponents. Given those, the law is linear.
    """
    starts = []
    for alpha, beta in itertools.product(_STARTS, repeat=2):
        basis = np.stack([np.ones(len(losses)), np.exp(-alpha * sizes), np.exp(-beta * tokens)], axis=1)
        floor, *scales = nnls(basis, losses)[0]
        starts.append([floor, *np.log(np.maximum(scales, 1e-3 * losses.min())), alpha, beta])
    return _best_of(np.array(starts), sizes, tokens, losses)


def best_coupled_fit(sizes: np.ndarray, tokens: np.ndarray, losses: np.ndarray, additive: np.ndarray) -> np.ndarray:
    """Finds the six constants that fit best, starting from the `additive` fit and from laws with E = 0."""
    starts, level = [[*additive, 1]], np.log(losses).mean()
    for gamma, by_size, by_tokens in itertools.product(_GAMMAS, _STARTS[1:], _STARTS[1:]):
        half = level - gamma * np.log(2)  # At the center, the two terms are equal and give the runs' mean loss.
        starts.append([0, half, half, gamma * by_size, gamma * by_tokens, gamma])
    return _best_of(np.array(starts), sizes, tokens, losses)


def _best_of(starts: np.ndarray, sizes: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> np.ndarray:
    fits = descend(starts, sizes, tokens, np.tile(losses, (len(starts), 1)))
    return fits[cost(fits, sizes, tokens, losses).argmin()]


def descend(starts: np.ndarray, sizes: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Runs Levenberg-Marquardt from each of `starts` to its row of `losses`.

    SciPy's minimizers take one problem a call, and a bootstrap has a thousand.
    """
    fits, damping = starts.copy(), np.full(len(starts), 1e-4)
    costs, going = cost(fits, sizes, tokens, losses), np.arange(len(starts))
    for _ in range(_ITERATIONS):
        if not len(going):
            break
        tried = _step(fits[going], damping[going], sizes, tokens, losses[going])
        gain = costs[going] - cost(tried, sizes, tokens, losses[going])
        better = gain > 0
        fits[going[better]] = tried[better]
        costs[going[better]] -= gain[better]
        damping[going] = np.maximum(damping[going] * np.where(better, 1 / 3, 4), 1e-12)
        going = going[np.where(better, gain > 1e-7 * costs[going], damping[going] < 1e4)]
    return fits


def _step(
    fits: np.ndarray, damping: np.ndarray, sizes: np.ndarray, tokens: np.ndarray, losses: np.ndarray
) -> np.ndarray:
    floor, by_size, by_tokens = terms(fits, sizes, tokens)
    total = floor + by_size + by_tokens
    errors = np.log(total / losses)
    by_gamma = xlogy(by_size + by_tokens, by_size + by_tokens) - xlogy(by_size, by_size) - xlogy(by_tokens, by_tokens)
    each = [np.ones_like(total), by_size, by_tokens, -sizes * by_size, -tokens * by_tokens, by_gamma]
    count = fits.shape[1]
    slopes, lower, upper = np.stack(each[:count], axis=1) / total[:, None], LOWER[:count], UPPER[:count]
    weights = DELTA / np.maximum(abs(errors), DELTA)  # These give least squares the Huber loss's gradient.
    gradient = (slopes * (weights * errors)[:, None]).sum(axis=2)
    free = np.where(gradient > 0, fits > lower, fits < upper)  # A constant that presses on its bound stays there.
    slopes *= free[..., None]
    curvature = (slopes * weights[:, None]) @ slopes.swapaxes(1, 2) + damping[:, None, None] * np.eye(count)
    return np.clip(fits - np.linalg.solve(curvature, (gradient * free)[..., None])[..., 0], lower, upper)
