"""Runs `t5x-like` as real processes, alone or as the hosts of one job on loopback.

    leader, other = run(["train", "--config", "tiny", ...], processes=2)
    assert leader.status == 0, leader.err

Processes are forked from a server that has done the slow imports once. Mark tests that use this `slow`.
"""

import atexit
import contextlib
import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["t5x_like.training.loop", "t5x_like.evaluation.evaluate", "tensorboardX"])


class Ended(NamedTuple):
    status: int  # Negative for a signal.
    out: str
    err: str


class Job:
    def __init__(self, processes, folder):
        self.processes, self._folder = processes, folder

    def signal(self, host, number):
        os.kill(self.processes[host].pid, number)

    def until(self, condition, timeout=240):
        """Waits for `condition()`, and returns False if a process ends first."""
        deadline = time.monotonic() + timeout
        while not condition():
            if not all(process.is_alive() for process in self.processes):
                return False
            assert time.monotonic() < deadline, self.outputs()
            time.sleep(0.002)
        return True

    def wait(self, timeout=240):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            assert process.exitcode is not None, f"The job hangs: {self.outputs()}"
        return self.outputs()

    def outputs(self):
        return [
            Ended(process.exitcode, *((self._folder / f"{host}.{name}").read_text() for name in ("out", "err")))
            for host, process in enumerate(self.processes)
        ]


@contextlib.contextmanager
def start(arguments, processes=1, devices=1, env=None, setup=None):
    """Each process has `devices` devices, and "{host}" in an argument becomes its number.

    `setup` is "module:function", which each process calls before the command.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        job = Job([], Path(folder))
        try:
            for host in range(processes):
                variables = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
                if processes > 1:
                    variables |= {"T5X_LIKE_COORDINATOR": address, "T5X_LIKE_PROCESSES": str(processes)}
                    variables |= {"T5X_LIKE_PROCESS": str(host)}
                files = [Path(folder, f"{host}.{name}") for name in ("out", "err")]
                for file in files:
                    file.touch()
                words = [str(word).replace("{host}", str(host)) for word in arguments]
                process = _FORKS.Process(target=_main, args=(words, variables | (env or {}), devices, files, setup))
                process.start()
                job.processes.append(process)
            yield job
        finally:
            for process in job.processes:
                process.kill()
                process.join()


def run(arguments, processes=1, devices=1, env=None, setup=None):
    """How each process ended, the leader first."""
    with start(arguments, processes, devices, env, setup) as job:
        return job.wait()


def _main(arguments, variables, devices, files, setup):
    import jax

    from t5x_like.cli.main import main

    os.environ.clear()
    os.environ.update(variables)
    for number, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), number)
    jax.config.update("jax_num_cpu_devices", devices)
    if setup:
        module, function = setup.split(":")
        getattr(importlib.import_module(module), function)()
    try:
        status = main(arguments)
    except Exception:  # As the interpreter would; multiprocessing calls neither this hook nor the exit functions.
        sys.excepthook(*sys.exc_info())
        status = 1
    threading._shutdown()  # In the interpreter's order: after its exit function, TensorStore answers no thread.
    atexit._run_exitfuncs()
    sys.exit(status)
