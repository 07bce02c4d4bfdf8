"""The workers of one `sweep` command."""

import dataclasses
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import rich.console

from t5x_like import Adapt, Grid, UserError, machine, progress, status, sweep
from t5x_like.runtime.run_folder import RunFolder
from t5x_like.study.sweep import pool, pool_size
from t5x_like.study.sweep.agenda import Agenda
from t5x_like.study.sweep.folder import SweepFolder
from t5x_like.study.sweep.work_items import work_items_of

GIB = 2**30


@pytest.fixture
def count(quick, monkeypatch):
    def count(cores=8, memory=64 * GIB, asked=None, seeds=20, **fields):
        monkeypatch.setattr(machine, "usable_cores", lambda: cores)
        monkeypatch.setattr(machine, "available_memory", lambda: memory)
        schedule = Agenda.of(Grid({}, seeds=range(seeds), stages=[Adapt("more")]), quick | fields, None, None)
        return pool_size.worker_count(
            asked, work_items_of(SweepFolder(Path(), "", "", "tokens", ()), schedule, None, "")
        )

    return count


def test_small_runs_get_a_worker_a_core_as_far_as_memory_and_the_runs_allow(count):
    assert [count(), count(memory=7 * GIB), count(memory=GIB), count(seeds=3), count(cores=1)] == [8, 3, 1, 3, 1]


def test_a_step_that_fills_several_cores_gets_them(count):
    assert count(mesh="data=4") == 2
    assert count(**{"model.width": 1024, "model.mlp_size": 4096, "train.batch_size": 512}) == 1


def test_an_option_or_a_launcher_overrules_the_count(count, monkeypatch):
    assert [count(asked=12), count(asked=12, seeds=2)] == [12, 2]
    monkeypatch.setenv("PJRT_NPROC", "4")
    assert count() == 1


def test_workers_on_an_accelerator_are_refused_with_the_remedy(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(pool_size.jax, "default_backend", lambda: "gpu")
    with pytest.raises(UserError, match="use `launch local`"):
        sweep(Grid({}), tmp_path, quick, pool=pool.Pool(None, 3))


@dataclasses.dataclass(eq=False)
class Sender:
    message: tuple = ()

    def recv(self):
        return self.message


def test_one_display_has_the_sweeps_bar_and_one_for_each_worker(monkeypatch):
    terminal = rich.console.Console(file=io.StringIO(), force_terminal=True, width=120)
    monkeypatch.setattr(progress, "console", terminal)
    monkeypatch.setattr(progress, "display", display := progress.ConsoleDisplay())
    reports, first, second = pool._Reports(), Sender(), Sender()

    def send(worker, key, *bar):
        worker.message = "bar", key, progress.Bar(*bar) if bar else None
        reports.receive(worker)
        return [(task.description, task.completed) for task in display._rich.tasks]

    assert send(first, 0, "Tokenizing", 5000, 5000) == [("Tokenizing", 5000)]
    send(first, 0)
    send(first, 0, "Sweep", 9, 4)
    send(second, 0, "Sweep", 9, 2)
    send(first, 1, "Training a", 100, 30)
    send(second, 1, "Training b", 100, 50)
    assert send(second, 2, "Scoring", 5, 0) == [("Sweep", 4), ("Training a", 30), ("Training b", 50)]
    assert send(first, 1) == [("Sweep", 4), ("Training b", 50)]
    reports.close()
    assert not display._rich.live.is_started


# The objective is known only to a process that has run this file.
GRID = """
from t5x_like import Grid
from t5x_like.objectives import register_objective
from t5x_like.registry import OBJECTIVES

@register_objective("mine")
class Mine(OBJECTIVES["lm"]):
    pass

def get_grid():
    return Grid({"objective": ["mine"]}, seeds=range(3))
"""


@pytest.fixture
def start(quick, tmp_path):
    (tmp_path / "grid.py").write_text(GRID)
    (tmp_path / "random.py").write_text("raise SystemExit('A script in the current folder was imported.')")
    started = []

    def start(*flags, steps=6, **variables):
        fields = [f"--config.{name}={value}" for name, value in (quick | {"train.steps": steps}).items()]
        words = [
            Path(sys.executable).with_name("t5x-like"),
            "sweep",
            "grid.py",
            "--out=study",
            "--json",
            *fields,
            *flags,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(words, cwd=tmp_path, env=os.environ | variables, start_new_session=True, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()


def training(command, folder, runs):
    """Waits until so many runs have logged a step, and gives the workers."""
    deadline = time.monotonic() + 240
    while sum(file.stat().st_size > 0 for file in folder.rglob("metrics.jsonl")) < runs:
        assert command.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    return [worker for server in psutil.Process(command.pid).children() for worker in server.children()]


@pytest.mark.slow
@pytest.mark.skipif(machine.usable_cores() < 2, reason="needs two cores")
def test_a_plain_sweep_fills_the_cores_and_learns_what_one_process_does(start, quick, tmp_path):
    from t5x_like import load_config, train

    out, err = (command := start()).communicate(timeout=600)
    assert (command.returncode, json.loads(out)["trained"], json.loads(out)["already_finished"]) == (0, 3, 0), err
    assert f"Starting {min(machine.usable_cores(), 3)} workers" in err
    assert err.count("Using 1 x cpu in float32") == 1
    train(load_config("tiny", quick | {"seed": 2}), tmp_path / "alone")
    runs = next((tmp_path / "study").glob("*/seed-2")), tmp_path / "alone"
    together, alone = ([row["loss"] for row in RunFolder(run).metrics()] for run in runs)
    assert together == pytest.approx(alone, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["Ctrl-C", "SIGKILL"])
def test_no_worker_outlives_the_command_and_each_saves_its_run(start, tmp_path, how):
    workers = training(command := start("--workers=2", steps=10**6), tmp_path, 2)
    if sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1:
        assert not set(workers[0].cpu_affinity()) & set(workers[1].cpu_affinity())
    os.killpg(command.pid, signal.SIGINT) if how == "Ctrl-C" else command.kill()
    _, err = command.communicate(timeout=120)  # The pipes close when the last process that holds them ends.
    assert command.returncode == (130 if how == "Ctrl-C" else -9)
    assert "Traceback" not in err
    assert (len(workers), psutil.wait_procs(workers, timeout=30)[1]) == (2, [])
    assert [run.step > 0 for run in status(tmp_path / "study").runs if run.state == "stopped"] == [True, True]


CARELESS = """
import contextlib, pathlib, time
from t5x_like.study.sweep import pool

def work():
    with contextlib.suppress(KeyboardInterrupt):
        print("working", flush=True)
        time.sleep(60)
    try:
        time.sleep(60)
    finally:
        time.sleep(3 * pool.SECONDS_BETWEEN_STOPS)
        pathlib.Path("cleaned up").touch()

with contextlib.suppress(KeyboardInterrupt), pool.interrupted_by_sigterm():
    work()
    raise SystemExit("It went on.")
"""


def test_a_stop_that_a_library_swallows_is_repeated_and_does_not_cut_the_cleaning_up_short(tmp_path):
    with subprocess.Popen([sys.executable, "-c", CARELESS], cwd=tmp_path, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        worker.terminate()
    assert worker.returncode == 0 and (tmp_path / "cleaned up").exists()


@pytest.mark.slow
def test_workers_start_where_the_temporary_folder_is_too_long_a_path_for_a_socket(start, tmp_path):
    (folder := tmp_path / ("long" * 30)).mkdir()
    out, err = (command := start("--workers=2", TMPDIR=str(folder))).communicate(timeout=600)
    assert (command.returncode, json.loads(out)["trained"]) == (0, 3), err
    assert "A worker" not in err


@pytest.mark.slow
def test_the_command_finishes_what_killed_workers_left(start, tmp_path):
    for worker in training(command := start("--workers=2", steps=200), tmp_path, 1):
        worker.kill()
    _, err = command.communicate(timeout=600)
    assert command.returncode == 0, err
    assert "A worker was ended by a signal" in err
    assert [run.state for run in status(tmp_path / "study").runs] == ["finished"] * 3
