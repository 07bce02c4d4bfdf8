import jax
import numpy as np
import pytest

from t5x_like.kernels.grouped import grouped

ROWS, KERNELS = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((21, 3), (4, 3, 5)))


@jax.jit
def both(counts, share=1.0):
    def ours(kernels, rows):
        return grouped(lambda kernel, rows, _: rows @ kernel, 4, kernels, rows, None, counts, share)

    def theirs(kernels, rows):
        return jax.lax.ragged_dot(rows, kernels, counts)

    found = [jax.vjp(function, KERNELS, ROWS) for function in (ours, theirs)]
    return [(y, *pull(np.cos(np.arange(105, dtype=np.float32)).reshape(21, 5))) for y, pull in found]


@pytest.mark.parametrize("counts", [(5, 0, 15, 1), (4, 8, 4, 4), (0, 0, 0, 21), (1, 1, 1, 0), (0, 0, 0, 0)])
def test_values_and_gradients_equal_ragged_dots(counts):
    for ours, theirs in zip(*both(np.array(counts)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_only_tiles_that_hold_a_groups_rows_are_computed():
    calls = []

    def counted(kernel, rows, _):
        jax.debug.callback(lambda: calls.append(len(rows)))
        return rows @ kernel

    grouped(counted, 4, KERNELS, ROWS, None, jax.numpy.array([5, 0, 1, 0]))
    jax.effects_barrier()
    assert calls == [4, 4, 4]


@pytest.mark.parametrize("share", [1.0, 0.2])
def test_a_gpus_fixed_number_of_tiles_gives_the_same(share, monkeypatch):
    monkeypatch.setattr("t5x_like.kernels.grouped.platform", lambda: "gpu")
    fixed = jax.jit(lambda counts: both.__wrapped__(counts, share))
    assert "while" not in str(fixed.trace(np.zeros(4, int)).jaxpr)
    for counts in [(5, 1, 13, 1), (1, 1, 1, 0), (0, 0, 0, 21), (0, 0, 0, 0)]:
        for ours, theirs in zip(*fixed(np.array(counts)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_cpu_ends_each_group_in_the_smallest_tile_that_holds_its_rest():
    random, sizes = np.random.default_rng(0), []
    rows, kernels = random.normal(size=(1024, 3)), random.normal(size=(8, 3, 5))
    counts = jax.numpy.array([0, 1, 32, 33, 65, 96, 96 + 64, 600])

    def ours(kernels, rows):
        return grouped(lambda kernel, rows, _: rows @ kernel, 64, kernels, rows, None, counts)

    def counted(kernel, rows, _):
        jax.debug.callback(lambda: sizes.append(len(rows)))
        return rows @ kernel

    def with_gradients(function):
        y, pull = jax.vjp(function, kernels, rows)
        return y, *pull(np.cos(y))

    theirs = with_gradients(lambda kernels, rows: jax.lax.ragged_dot(rows, kernels, counts))
    for found, expected in zip(with_gradients(ours), theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    grouped(counted, 64, kernels, rows, None, counts)
    jax.effects_barrier()
    assert sizes == [96] * 9 + [32] * 3 + [64] * 2
