"""Real processes that are killed, or run out of disk."""

import random
import re
import signal
import time

import pytest

from t5x_like.runtime.run_folder import RunFolder
from tests import processes
from tests.training.real_runs import assert_same_weights, command, losses, mishap

pytestmark = pytest.mark.slow
LONG = {"train.steps": 80}


@pytest.fixture(scope="module")
def unbroken(unmeasured, tmp_path_factory):
    run = RunFolder(tmp_path_factory.mktemp("unbroken"))
    (ended,) = processes.run(command(unmeasured, run.path, LONG | {"checkpoint.every": 1000}))
    assert ended.status == 0, ended.err
    return run


def test_twenty_kills_change_no_bit(unmeasured, unbroken, tmp_path):
    run, draw = RunFolder(tmp_path / "run"), random.Random(0)

    def changed(look):
        def now():
            try:
                return look()
            except FileNotFoundError:
                return None

        before = now()
        return lambda: now() not in (before, None)

    moments = {  # What to wait for, and the longest pause after it.
        "starting": (lambda: lambda: True, 1.0),
        "recording": (lambda: changed(lambda: (run.path / "example.json").stat().st_mtime_ns), 0.02),
        "stepping": (lambda: changed(lambda: run.metrics_file.stat().st_mtime_ns), 0.2),
        "saving": (lambda: changed(lambda: saving(run) or None), 0.05),
        "pruning": (lambda: changed(lambda: run.saved_steps()), 0.01),
    }
    order, cut_saves, reached = [*moments] * 3 + ["saving"] * 3 + ["pruning"] * 2, 0, set()
    for name in draw.sample(order, 20):
        condition, left = moments[name][0](), saving(run)
        with processes.start(command(unmeasured, run.path, LONG)) as job:
            assert job.until(condition), job.outputs()
            time.sleep(draw.uniform(0, moments[name][1]))
            job.signal(0, signal.SIGKILL)
            (ended,) = job.wait()
        assert ended.status == -signal.SIGKILL and "cannot be read" not in ended.err, ended.err
        cut_saves += bool(saving(run) - left)
        reached.add(max(run.saved_steps(), default=0))
    assert cut_saves >= 3 and len(reached) >= 4

    (ended,) = processes.run(command(unmeasured, run.path, LONG))
    assert ended.status == 0, ended.err
    assert losses(run) == losses(unbroken)
    assert_same_weights(run, unbroken)
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["76", "80"]


def saving(run):
    return {(path.name, path.stat().st_mtime_ns) for path in run.checkpoints.glob("*tmp*")}


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_resumes(unmeasured, unbroken, tmp_path):
    run, line = RunFolder(tmp_path), command(unmeasured, tmp_path, {"checkpoint.keep": 1})
    (ended,) = processes.run(line, **mishap("full", 6))
    assert ended.status == 2
    assert re.fullmatch(
        r"warning: .*validation.*\nUsing .*\nerror: Cannot save step 8 .* step 4 is kept\. Make room.*\n", ended.err
    ), ended.err
    assert [path.name for path in run.checkpoints.iterdir()] == ["4"]
    assert processes.run(line)[0].status == 0
    assert losses(run) == losses(unbroken)[:12]


def test_a_second_job_is_refused_until_the_first_is_dead(unmeasured, tmp_path):
    line = command(unmeasured, tmp_path)
    with processes.start(line, **mishap("SIGSTOP", 6)) as first:
        assert first.until(lambda: len(RunFolder(tmp_path).metrics()) == 5)
        (second,) = processes.run(line)
        assert second.status == 2 and "Another process is training" in second.err
    assert '"resumed_from": 4' in processes.run(line)[0].out
