"""Progress of long work, on standard error: a bar on a terminal, an occasional log line anywhere else."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Protocol

import rich.console
import rich.progress

from t5x_like.errors import visible

console = rich.console.Console(stderr=True)
log = logging.getLogger("t5x_like")

_SECONDS_BETWEEN_LINES = 10
_keys = itertools.count()


class Advance(Protocol):
    """Is called with the amount of work that has been done since the last call."""

    def __call__(self, amount: int = 1, note: str | None = None) -> None: ...


def duration(seconds: float) -> str:
    """Writes a time in the largest unit of which there are two."""
    units = {"years": 365 * 86_400, "days": 86_400, "h": 3600, "min": 60}
    unit, size = next(((unit, size) for unit, size in units.items() if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.1f} {unit}"


@contextlib.contextmanager
def log_only(is_shown: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Leaves out of the log the messages that `is_shown` refuses."""
    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def each_message_once() -> contextlib.AbstractContextManager[None]:
    """Leaves repeats out of the log, since every run of a study meets the same missing sets and overlong examples."""
    seen = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in seen
        seen.add(record.getMessage())
        return not known

    return log_only(is_new)


class Bar(NamedTuple):
    """How far one piece of work has got."""

    description: str
    total: int | None
    done: int
    note: str = ""


class Display(Protocol):
    """Shows progress bars."""

    def show(self, key: Hashable, bar: Bar | None) -> None:
        """Adds or changes the bar that has this key, or with None removes it."""


class ConsoleDisplay:
    """Draws the bars, one below the other. Where there is no terminal, each logs a line now and then."""

    def __init__(self) -> None:
        self._rich = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.fields[note]}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self._tasks: dict[Hashable, rich.progress.TaskID] = {}
        self._last_lines: dict[Hashable, float] = {}

    def show(self, key: Hashable, bar: Bar | None) -> None:
        if bar is None:
            self._last_lines.pop(key, None)
            if key in self._tasks:
                self._rich.remove_task(self._tasks.pop(key))
                if not self._tasks:
                    self._rich.stop()
        elif key in self._tasks:
            self._rich.update(self._tasks[key], completed=bar.done, note=bar.note)
        elif console.is_terminal:
            self._tasks[key] = self._rich.add_task(bar.description, total=bar.total, completed=bar.done, note=bar.note)
            self._rich.start()
        elif time.monotonic() - self._last_lines.setdefault(key, time.monotonic()) > _SECONDS_BETWEEN_LINES:
            self._last_lines[key] = time.monotonic()
            of_total = f"/{bar.total:,}" if bar.total else ""
            log.info(f"{bar.description} {bar.done:,}{of_total} {bar.note}".rstrip())


display: Display = ConsoleDisplay()  # A sweep's worker process puts one here that reports to its parent.


@contextlib.contextmanager
def progress(description: str, total: int | None = None, done: int = 0) -> Iterator[Advance]:
    """Yields a function to call as work gets done. Bars may nest."""
    key, bar = next(_keys), Bar(visible(description), total, done)

    def advance(amount: int = 1, note: str | None = None) -> None:
        nonlocal bar
        bar = bar._replace(done=bar.done + int(amount), note=bar.note if note is None else note)
        display.show(key, bar)

    display.show(key, bar)
    try:
        yield advance
    finally:
        display.show(key, None)


@functools.lru_cache(maxsize=4)
def warn_once(message: str) -> None:
    """Logs a warning unless it was just given, for work that is done in parts or again at each validation."""
    log.warning(message)
