import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5x_like.kernels.chunked_loss import chunked_loss
from t5x_like.kernels.loss import Projection, whole_loss
from t5x_like.runtime.mesh import make_mesh, use_mesh

RANDOM = np.random.default_rng(0)
OUTPUT = Projection(*(jnp.asarray(RANDOM.normal(size=shape)) for shape in [(4, 57, 12), (12, 50), (50,)]))
LABELS, WEIGHTS = RANDOM.integers(50, size=(4, 57)), (RANDOM.random((4, 57)) * (RANDOM.random((4, 57)) < 0.2))


def with_gradients(loss, smoothing=0.0, **options):
    def scaled(output, weights):
        total, z_part = loss(output, LABELS, weights, smoothing, 0.01, **options)
        return total / 7, z_part

    return jax.jit(jax.value_and_grad(scaled, has_aux=True))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("mesh", "size"), [("data=1", 16), ("data=1", 1000), ("data=2,fsdp=2", 8), ("data=2,fsdp=2,tensor=2", 8)]
)
def test_sums_and_gradients_equal_the_references(mesh, size, smoothing):
    expected = with_gradients(whole_loss, smoothing)(OUTPUT, WEIGHTS)
    with use_mesh(make_mesh(mesh)):
        found = with_gradients(chunked_loss, smoothing, size=size)(OUTPUT, WEIGHTS)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), found, expected)


def test_a_gpus_fixed_number_of_chunks_gives_the_same(monkeypatch):
    monkeypatch.setattr("t5x_like.kernels.chunked_loss.platform", lambda: "gpu")
    run = with_gradients(chunked_loss, size=16)
    assert "while" not in str(run.trace(OUTPUT, WEIGHTS).jaxpr)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
    jax.tree.map(close, run(OUTPUT, WEIGHTS), with_gradients(whole_loss)(OUTPUT, WEIGHTS))


def test_positions_with_no_weight_are_not_projected():
    poisoned = OUTPUT._replace(
        hidden=jnp.where((WEIGHTS == 0)[..., None] & (np.arange(4) > 0)[:, None, None], jnp.nan, OUTPUT.hidden)
    )
    run = with_gradients(chunked_loss, size=16)
    jax.tree.map(np.testing.assert_array_equal, run(poisoned, WEIGHTS), run(OUTPUT, WEIGHTS))
    assert run(OUTPUT, WEIGHTS * 0)[0] == (0, 0)


def test_only_a_chunks_logits_are_ever_held():
    def most_logits(function):
        shapes = re.findall(r"f32\[([\d,]+),50\]", function.lower(OUTPUT, WEIGHTS).compile().as_text())
        return max(np.prod(list(map(int, shape.split(",")))) for shape in shapes)

    assert (most_logits(with_gradients(chunked_loss, size=16)), most_logits(with_gradients(whole_loss))) == (16, 4 * 57)
