import functools

import jax
import pytest

from t5x_like.kernels.attention import attention
from t5x_like.kernels.cpu_attention import cpu_attention
from t5x_like.kernels.sparse_attention import Window
from t5x_like.runtime.mesh import make_mesh, use_mesh
from tests.kernels.test_fused_attention import CASES, ROWS, arguments, assert_close, with_gradients


def assert_same(given, **options):
    ours, reference = (
        with_gradients(functools.partial(function, **options)) for function in (cpu_attention, attention)
    )
    assert_close(ours(*given), reference(*given), 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_equal_the_references(name):
    assert_same(arguments(**CASES[name]))


def test_dropout_drops_the_same_weights():
    def drop(weights):
        return weights * jax.random.bernoulli(jax.random.key(0), 0.7, weights.shape) / 0.7

    assert_same(arguments(**CASES["grouped"]), dropout=drop)


def test_a_bias_that_differs_by_row_gets_its_gradient():
    assert_same(arguments(**CASES["prefix"], keys=CASES["prefix"]["queries"]._replace(position=ROWS[1][:, ::-1])))


def test_a_pattern_hides_the_same_keys():
    assert_same(arguments(**CASES["prefix"]), pattern=Window(8))


def test_a_mesh_changes_nothing():
    with use_mesh(make_mesh("data=2,tensor=2")):
        assert_same(arguments(**CASES["grouped"]))
