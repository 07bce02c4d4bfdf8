"""The package works outside the checkout, with only the dependencies that it declares."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TEST_SETTINGS = ("JAX_NUM_CPU_DEVICES", "JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS")


def call(*words, **options):
    subprocess.run(list(map(str, words)), check=True, **options)


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in TEST_SETTINGS}
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/t5x-like"
    call(pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    call(pip, "install", "--quiet", "--no-compile", *tmp_path.glob("*.whl"))
    call(command, "demo", "--out", "demo", cwd=tmp_path, env=environment)

    # This demo finds its runs finished, but for one.
    call(pip, "uninstall", "--quiet", "--yes", "t5x_like")
    call(pip, "install", "--quiet", "--no-compile", f"git+{ROOT.as_uri()}")
    lost = min((tmp_path / "demo").rglob("continuation.json"))
    for file in (lost, *(tmp_path / "demo").glob("report.*"), tmp_path / "demo/results.csv"):
        file.unlink()
    call(command, "demo", "--out", "demo", cwd=tmp_path, env=environment)

    assert lost.is_file()
    assert "data:image/svg+xml" in (tmp_path / "demo/report.html").read_text()
    with (tmp_path / "demo/results.csv").open(encoding="utf-8-sig") as file:
        assert len({(row["architecture"], row["objective"]) for row in csv.DictReader(file)}) == 6
