"""What XLA's GPU compiler makes of the real programs. It needs no GPU: `make test-slow` installs it."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import site
from pathlib import Path
from unittest import mock

import pytest

from tests import gpu_compiler
from tests.gpu_compiler import command, decoding, training_step

pytestmark = pytest.mark.slow

# Apart from the other packages, since JAX would look for a GPU in every process that can see the plug-in.
COMPILER = Path(__file__).parents[1] / ".venv" / "gpu-compiler"
LENGTH = 1280  # No other size of the model, so a shape that has it twice is a length x length array.
BASE = {"model.layers": 1, "model.vocab_size": 8192, "train.batch_size": 32, "data.length": LENGTH}
# AdamW has fewer kernels to compile than the Adafactor that the encoder-decoder keeps.
LM = BASE | {"architecture": "causal_decoder", "objective": "lm", "train.optimizer.name": "adamw"}
EXPERTS = LM | {"model.experts": 8, "model.experts_per_token": 2}
STEPS = {  # Fields, and the layers of full attention. Each has three kernels.
    "causal_decoder": (LM | {"model.layers": 2, "model.scan": True, "model.remat": "dots"}, 1),
    "noncausal_decoder": (LM | {"architecture": "noncausal_decoder", "objective": "prefix_lm"}, 1),
    "encoder_decoder": (BASE | {"architecture": "encoder_decoder", "objective": "span_corruption"}, 3),
    "experts": (EXPERTS, 1),
    **{name: (LM | {"model.mixer": name}, 0) for name in ("window", "strided", "linear", "performer", "mamba")},
}


@contextlib.contextmanager
def process(*folders, **variables):
    """Calls functions in a new process, which also finds the packages in `folders`."""
    fresh = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    setup = {"initializer": site.addsitedir, "initargs": tuple(map(str, folders))} if folders else {}
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **setup) as pool:
        with mock.patch.dict(os.environ, fresh | variables):
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def ask():
    if not (COMPILER / "jax_plugins").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs XLA's GPU compiler: run `make test-slow`")
    with process(COMPILER) as call:
        yield call


def check_step(step, attentions):
    assert step["attention"] == ("fused" if attentions else "reference")
    assert step["kernels"] >= 3 * attentions
    assert "bf16" in step["types"]
    assert step["loops_on_data"] == 0
    assert squares(step) == []
    assert step["estimate"] == pytest.approx(step["bytes"], rel=0.2)


def squares(found):
    """The shapes with two axes as long as a row of tokens, padded or not."""
    lengths = {n + -n % block for n in (found["row"].source, found["row"].stream) if n for block in (1, 64)}
    return sorted(shape for shape in found["shapes"] if sum(size in lengths for size in shape) > 1)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_for_an_h100(ask, name):
    fields, attentions = STEPS[name]
    step = ask(training_step, fields)
    check_step(step, attentions)
    assert step["loops"] > 0 or name == "encoder_decoder"  # The loss's chunks, at least.
    assert (step["collectives"], step["branches"]) == (set(), 0)


@pytest.mark.parametrize("kind", ["a100", "l4"])
def test_a_step_for_an_older_or_smaller_card(ask, kind):
    check_step(ask(training_step, LM | {"model.head_size": 128, "model.heads": 6}, kind), 1)


def test_dense_attention_does_show_as_a_square(ask):
    step = ask(training_step, LM | {"model.attention": "reference"})
    assert (step["kernels"], bool(squares(step))) == (0, True)
    assert step["estimate"] == pytest.approx(step["bytes"], rel=0.2)


@pytest.mark.parametrize(
    ("fields", "mesh", "needed"),
    [
        (LM, "data=4", {"all-reduce"}),
        (LM, "fsdp=2,tensor=2", {"all-gather", "all-reduce", "reduce-scatter"}),
        (EXPERTS, "expert=4", {"all-gather", "all-reduce", "reduce-scatter"}),
    ],
)
def test_a_step_on_four_h100s_has_the_collectives_of_its_mesh(ask, fields, mesh, needed):
    step = ask(training_step, fields | {"mesh": mesh, "train.batch_size": 128}, "h100", 4)
    check_step(step, 1)
    assert step["collectives"] == needed


@pytest.mark.parametrize("architecture", ["causal_decoder", "encoder_decoder"])
def test_decoding_after_a_long_context_holds_no_square(ask, architecture):
    found = ask(decoding, STEPS[architecture][0], 8192)
    assert gpu_compiler.largest(found) < 8 * 8192**2
    assert found["loops_on_data"] == 1  # It ends when every row has.


def test_plan_gives_the_compilers_figure_for_a_gpu_that_is_not_here(ask):
    found = ask(command, "plan", "--config=tiny", "--kind=h100", "--devices=16", "--compile")
    assert found["mesh"] == {"data": 2, "fsdp": 8, "tensor": 1}
    assert found["compiled_bytes_per_device"] > found["memory"]["parameters"]


def test_plan_says_what_to_install_when_the_plug_in_or_ptxas_is_missing(ask, tmp_path):
    words = "plan", "--config=tiny", "--kind=h100", "--compile"
    with process() as call:
        assert "needs JAX's CUDA plug-in" in call(command, *words)
    # XLA would also find a toolkit in /usr/local, so the ptxas that it finds first is one that cannot work.
    (ptxas := tmp_path / "bin" / "ptxas").parent.mkdir()
    ptxas.write_text('#!/bin/sh\necho "Cuda compilation tools, release 13.0, V13.0.88"\n[ "$1" = --version ]\n')
    ptxas.chmod(0o755)
    with process(COMPILER, CUDA_ROOT=str(tmp_path)) as call:
        assert "needs ptxas" in call(command, *words)
