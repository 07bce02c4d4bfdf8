import os
import platform
import subprocess
import sys

import pytest

from t5x_like import machine

# The pages that the system supplies while 64 MiB are written for the second time.
FAULTS = """
import resource, sys
{setup}
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * int(sys.argv[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
faults()
print(faults())
"""
COMMAND = """
from t5x_like.cli import doctor, main
doctor.run, sys.argv[1:] = lambda _: 0, ["doctor"]
main.{}()
sys.argv[1] = str(2**26)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is glibc's")
@pytest.mark.parametrize(
    ("setup", "variables", "kept"),
    [
        (COMMAND.format("program"), {}, True),
        (COMMAND.format("program"), {"MALLOC_ARENA_MAX": "2"}, False),
        (COMMAND.format("main"), {}, False),
        ("import t5x_like.machine, t5x_like.cli.main", {}, False),
    ],
    ids=["the command", "the user's own setting", "a command inside a program", "an import"],
)
def test_only_the_command_keeps_freed_memory(setup, variables, kept):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    faults = subprocess.check_output(
        [sys.executable, "-c", FAULTS.format(setup=setup), str(2**26)], env=plain | variables
    )
    assert (int(faults) < 16) == kept


@pytest.mark.parametrize(
    ("listing", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job\n3:cpu:/", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_limit_on_memory_counts_at_any_level(listing, file, tmp_path, monkeypatch):
    for name, text in {"own": listing, "memory.max": "max\n", file: "1000\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    assert machine.available_memory() == 1000
    (tmp_path / file).with_name("memory.stat").write_text(f"file 500\n{'anon' if 'max' in file else 'total_rss'} 300\n")
    assert machine.available_memory() == 700


def test_workers_share_out_the_cores_within_a_quota(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 4, 5, 8, 9}, raising=False)
    taken = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: taken.append(cores), raising=False)
    for number in range(2):
        machine.take_share_of_cores(number, 2)
    assert (taken, os.environ["PJRT_NPROC"]) == ([[2, 3, 4], [5, 8, 9]], "2")
