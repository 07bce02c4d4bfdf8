import jax
import numpy as np
import pytest

from t5x_like.inference import logit_rules


@pytest.mark.parametrize(("size", "banned"), [(1, [0, 2, 3, 4]), (2, [3, 4]), (3, [3]), (4, []), (12, [])])
def test_no_repeats_bans_what_would_complete_an_earlier_run(size, banned):
    history = np.array([[-1, 0, 2, 3, 2, 4, 0, 2, -1, -1]])
    scores = jax.jit(logit_rules.no_repeats, static_argnums=3)(np.zeros((1, 6)), history, 8, size)
    assert np.flatnonzero(np.isinf(scores)).tolist() == banned


def test_top_p_keeps_what_sorting_keeps():
    scores = np.random.default_rng(0).normal(0, 3, (20, 500)).astype(np.float32)
    ordered = -np.sort(-np.asarray(jax.nn.softmax(scores), np.float64))
    for mass in (0.0, 0.3, 0.9, 0.99):
        kept = np.isfinite(jax.jit(logit_rules.top_p)(scores, mass))
        count = 1 + (ordered.cumsum(axis=1) < mass).sum(axis=1, keepdims=True)
        np.testing.assert_array_equal(kept, (-scores).argsort().argsort() < count)
