"""All of the cuDNN path but cuDNN itself: XLA answers the same public call. test_accelerator.py runs the real one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5x_like import masks
from t5x_like.kernels.attention import attention
from t5x_like.kernels.fused_attention import Target, fused_attention
from t5x_like.runtime.mesh import make_mesh, use_mesh
from tests.kernels.test_fused_attention import CASES, ROWS, arguments, assert_close, packed, with_gradients

pytestmark = pytest.mark.usefixtures("xla_for_cudnn")


def cudnn(kernel="cudnn"):
    return with_gradients(functools.partial(fused_attention, target=Target("gpu", 64, kernel)))


@pytest.mark.parametrize("name", ["prefix", "permuted", "cross"])
def test_outputs_and_gradients_equal_the_references(name):
    given = arguments(**CASES[name], size=20)
    assert_close(cudnn()(*given), with_gradients(attention)(*given), 1e-5)


def test_plain_causal_rows_need_no_mask_on_any_mesh(xla_for_cudnn):
    given = arguments(masks.causal(*packed([[57], [30]], 57)), kv_heads=2)
    with use_mesh(make_mesh("data=2,tensor=4")):
        found = cudnn("cudnn_causal")(*given)
    assert_close(found, with_gradients(attention)(*given), 1e-5)
    assert xla_for_cudnn == [{"bias": None, "mask": None}]


@pytest.mark.parametrize("visibility", [masks.causal(*ROWS), masks.prefix(*ROWS, np.array([[0], [9]]))])
def test_a_row_that_the_causal_kernel_would_misread_gives_nan(visibility):
    out, _ = cudnn("cudnn_causal")(*arguments(visibility))
    assert np.isfinite(out[0]).all() and np.isnan(out[1]).all()


@pytest.mark.parametrize("kernel", ["cudnn", "cudnn_causal"])
def test_jaxs_own_cudnn_wrapper_accepts_the_call_and_its_gradient(kernel, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
    given = arguments(masks.causal(*packed([[57], [30]], 57)), reach=8 if kernel == "cudnn" else None, size=20)
    given = *(x.astype(jnp.bfloat16) for x in given[:4]), *given[4:]
    text = cudnn(kernel).trace(*given).lower(lowering_platforms=("cuda",)).as_text()
    name = "__cudnn$fmhaScaleBiasSoftmax" if kernel == "cudnn" else "__cudnn$fmhaSoftmax"
    assert re.findall(r"__cudnn\$\w+", text) == [name, f"{name}Backward"]
    if kernel == "cudnn":
        (backward,) = [
            eqn for eqn in equations(jax.make_jaxpr(cudnn())(*given)) if "attention_bwd" in str(eqn.primitive)
        ]
        assert backward.outvars[3].aval.shape == (2, 4, 64, 64)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        if inner := equation.params.get("jaxpr"):
            yield from equations(inner)
