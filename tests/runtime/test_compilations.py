import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from t5x_like.runtime import compilations


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.slow  # Later tests must trace again.
@pytest.mark.skipif(sys.platform != "linux", reason="the limit on mappings is Linux's")
def test_programs_are_unloaded_only_when_their_mappings_pass_the_limit(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU's programs take mappings")
    traced = []

    @jax.jit
    def program(x):
        traced.append(x.shape)
        return jax.numpy.sin(x).cumsum()

    for length in range(2, 42):
        program(np.ones(length))
    full = mappings()
    monkeypatch.setattr(compilations, "_MOST_MAPPINGS", full + 1000)
    compilations.keep_compilations()
    program(np.ones(2))
    assert len(traced) == 40

    monkeypatch.setattr(compilations, "_MOST_MAPPINGS", full - 100)
    compilations.keep_compilations()
    assert mappings() < full - 100


@pytest.mark.parametrize(("back_end", "hosts", "cached"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)])
def test_several_gpu_hosts_use_no_cache_so_that_all_of_them_autotune(back_end, hosts, cached, monkeypatch):
    settings = {}
    monkeypatch.setattr(jax, "default_backend", lambda: back_end)
    monkeypatch.setattr(jax, "process_count", lambda: hosts)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    compilations._use_disk.__wrapped__()
    assert settings.get("jax_enable_compilation_cache", True) == cached
