"""The worker processes of one `sweep` command: each has cores of its own, and all report to one display.

A small model's step cannot keep several cores busy, and tracing and compiling use one. Workers that take different
runs do. They are forked from a server that has done the slow imports, so they start at once and share that memory.
"""

import contextlib
import dataclasses
import logging
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Hashable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from t5x_like import machine, progress
from t5x_like.errors import UserError, is_unwinding
from t5x_like.launch.local import ending, relay_signals
from t5x_like.progress import Bar, log

if TYPE_CHECKING:
    from t5x_like.study.sweep.running import Outcome

_PRELOADED = ["t5x_like.study.sweep.running", "tensorboardX"]
SWEEP_BAR = "Sweep"
SECONDS_BETWEEN_STOPS = 0.2
_DEEPEST_BAR = 1  # The sweep's own bar, and below it one for each worker.


@dataclasses.dataclass(frozen=True)
class Pool:
    """Lets a sweep hand its runs to worker processes."""

    work: Callable[[], "Outcome"]  # What each worker calls: the same sweep, without a pool. It is pickled.
    workers: int | None = None  # None is as many as the runs, the cores and the memory allow.

    def run(self, workers: int) -> int:
        """Waits for the workers, and returns how many runs they trained. What a dead one left, the others do."""
        context: Any = multiprocessing.get_context("forkserver" if start_server() else "spawn")
        children: dict[Connection, BaseProcess] = {}
        started: list[BaseProcess] = []
        with relay_signals(started) as stopping, contextlib.closing(_Reports()) as reports:
            try:
                for number in range(workers):
                    reader, writer = context.Pipe(duplex=False)
                    arguments = self.work, number, workers, writer, log.getEffectiveLevel()
                    children[reader] = context.Process(target=_work, args=arguments)
                    with _starting_a_process():
                        children[reader].start()
                    writer.close()
                    started.append(children[reader])
                    if stopping.is_set():
                        children[reader].terminate()
                        break
                _listen(children, reports, stopping)
            finally:
                for child in started:
                    child.terminate()
                    child.join()
        if stopping.is_set():
            raise KeyboardInterrupt("Interrupted. The same command resumes.")
        return reports.trained


def start_server() -> bool:
    """Starts the process that workers are forked from. It returns at once, so its imports can overlap the caller's.

    It says whether there is such a server. There is none if TMPDIR is too long a path for its socket, and each worker
    then does the imports for itself.
    """
    multiprocessing.set_forkserver_preload(_PRELOADED)
    with _starting_a_process():
        multiprocessing.resource_tracker.ensure_running()  # It undoes the mask of signals.
    try:
        with _starting_a_process():
            multiprocessing.forkserver.ensure_running()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _starting_a_process() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        # A terminal sends Ctrl-C to every process. Workers must hear of it only once, from their parent.
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, usual)
        # It starts as `python -c`, which would import a user's random.py from the current folder.
        if Path.cwd() not in map(Path.resolve, map(Path, sys.path)) and "PYTHONSAFEPATH" not in os.environ:
            os.environ["PYTHONSAFEPATH"] = "1"
            undo.callback(os.environ.pop, "PYTHONSAFEPATH")
        # It would run the caller's script again, and with it the sweep.
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = types.ModuleType("__main__")
        yield


class _Reports:
    """Shows what the workers send, as if one process did all the work."""

    def __init__(self) -> None:
        self.trained = 0
        self._open: dict[Connection, list[Hashable]] = {}  # Each worker's bars, outermost first.
        self._units_done = 0

    def receive(self, worker: Connection) -> None:
        match worker.recv():
            case "log", level, message:
                log.log(level, message)
            case "bar", key, bar:
                self._show(worker, key, bar)
            case "trained", count:
                self.trained += count

    def forget(self, worker: Connection) -> None:
        for key in self._open.pop(worker, []):
            progress.display.show((worker, key), None)

    def close(self) -> None:
        for worker in list(self._open):
            self.forget(worker)
        progress.display.show(self, None)

    def _show(self, worker: Connection, key: Hashable, bar: Bar | None) -> None:
        keys = self._open.setdefault(worker, [])
        if key not in keys:
            keys.append(key)
        depth = keys.index(key)
        if bar is None:
            keys.remove(key)
            progress.display.show((worker, key), None)
        elif bar.description == SWEEP_BAR:  # Every worker counts all of the sweep's units, whenever it finishes one.
            self._units_done = max(self._units_done, bar.done)
            progress.display.show(self, bar._replace(done=self._units_done))
        elif depth <= _DEEPEST_BAR:
            progress.display.show((worker, key), bar)


def _listen(children: dict[Connection, BaseProcess], reports: _Reports, stopping: threading.Event) -> None:
    while children:
        ready: list[Any] = multiprocessing.connection.wait(list(children))
        for worker in ready:
            try:
                reports.receive(worker)
            except (EOFError, OSError):  # The latter is a message that a kill cut short.
                reports.forget(worker)
                (child := children.pop(worker)).join()
                if child.exitcode and not stopping.is_set():
                    log.warning(f"A worker {ending(child.exitcode)}. The rest of the sweep goes on without it.")


class _ToParent(logging.Handler):
    """A worker's display and log."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._sending = pipe, threading.RLock()

    def send(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(BrokenPipeError):  # With no parent, it is about to save and stop.
            self._pipe.send(message)

    def show(self, key: Hashable, bar: Bar | None) -> None:
        self.send("bar", key, bar)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, record.getMessage())


def _work(work: Callable[[], "Outcome"], number: int, workers: int, pipe: Connection, level: int) -> None:
    machine.keep_freed_memory()
    machine.take_share_of_cores(number, workers)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    progress.display = parent = _ToParent(pipe)
    log.handlers, log.propagate = [parent], False
    log.setLevel(level)
    try:
        with interrupted_by_sigterm():
            parent.send("trained", work().trained)
    except KeyboardInterrupt:  # Its run is saved.
        raise SystemExit(130) from None
    except (UserError, OSError) as error:
        log.warning(str(error))
        raise SystemExit(2) from None


@contextlib.contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """Outside the training loop, which saves first, a stop unwinds the stack, so that the worker's locks are freed.

    A finalizer or a library's `except` may swallow the KeyboardInterrupt, so it is raised again until it takes effect.
    """
    asked = threading.Event()

    def interrupt(*_: object) -> None:
        asked.set()
        if not is_unwinding(sys.exception()):
            raise KeyboardInterrupt

    def repeat() -> None:
        asked.wait()
        while True:
            time.sleep(SECONDS_BETWEEN_STOPS)
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=repeat, daemon=True).start()
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN if asked.is_set() else signal.SIG_DFL)


def _stop_with_parent() -> None:
    """Even a parent that is killed outright leaves no worker behind."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
