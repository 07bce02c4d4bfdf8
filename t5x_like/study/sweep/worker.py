"""One of any number of workers that take a sweep's units. They talk only through the folder.

A worker may be several hosts. Its leader claims and decides, and the others do what it names.
"""

import collections
import contextlib
import datetime
import os
import socket
import traceback
from collections.abc import Callable, Hashable

from t5x_like.errors import UserError
from t5x_like.progress import Advance, log, progress
from t5x_like.runtime import hosts
from t5x_like.storage.records import write_atomically
from t5x_like.study.sweep import claims
from t5x_like.study.sweep.folder import error_file, failure_of
from t5x_like.study.sweep.pool import SWEEP_BAR
from t5x_like.study.sweep.reading import MALFORMED
from t5x_like.study.sweep.work_items import WorkItem
from t5x_like.training.recorder import Diverged


class Worker:
    """Claims and does a sweep's work items until none is left."""

    def __init__(self, units: list[WorkItem], after_each: Callable[[WorkItem], None], wait: bool = True) -> None:
        self.causes: dict[WorkItem, str] = {}  # Of each unit that is over. Empty unless it failed.
        self._units, self._after_each, self._wait = units, after_each, wait
        # What failed before this worker began is tried again. What fails later is not.
        self._old_failures = {unit: failure_of(unit.run) for unit in units if hosts.is_leader()}
        self._compiled: set[Hashable] = set()
        self._has_company, self._shown = False, 0

    def work(self) -> None:
        """Returns when every unit is over, so a unit whose worker is killed always finds another."""
        if hosts.is_leader():
            self._shown = len(self._units) - len(self.left())
        with progress(SWEEP_BAR, len(self._units), self._shown) as advance:
            while True:
                with contextlib.ExitStack() as held:
                    if (number := hosts.on_leader(lambda: self._next(held, advance))) is None:
                        return
                    self._attempt(self._units[number])

    def left(self) -> list[WorkItem]:
        """Looks at the folder, and gives the units that are not over."""
        self._ready()
        return [unit for unit in self._units if unit not in self.causes]

    def _next(self, held: contextlib.ExitStack, advance: Advance) -> int | None:
        """Waits for a unit that needs the devices, and leaves its claim in `held`."""
        waited = False
        while True:
            known, ready = len(self.causes), self._ready()
            self._has_company |= any(not cause for cause in list(self.causes.values())[known:])
            advance(len(self.causes) - self._shown)
            self._shown = len(self.causes)
            if not ready:
                return None
            if unit := self._claim_one(ready, held):
                if not self._notice_end(unit) and self._prepare(unit):
                    return self._units.index(unit)
                held.close()
            elif not self._wait and all(x in self.causes or x in ready or x.scores for x in self._units):
                log.info("Other workers hold all that is left.")
                return None
            else:
                if not waited:
                    log.info("Waiting for other workers, which have all the work that can start.")
                waited = True
                claims.pause(ready[0].folder.path)

    def _ready(self) -> list[WorkItem]:
        waiting = (x for x in self._units if x not in self.causes and all(need in self.causes for need in x.needs))
        return [unit for unit in waiting if not self._notice_end(unit)]

    def _notice_end(self, unit: WorkItem) -> bool:
        if unit.scores and (cause := self.causes[unit.needs[0]]):
            self.causes[unit] = cause
        elif failure := failure_of(unit.run):
            if failure != self._old_failures[unit]:
                self.causes[unit] = failure.partition("\n")[0]
        elif _seems_done(unit):
            self.causes[unit] = ""
        return unit in self.causes

    def _claim_one(self, ready: list[WorkItem], held: contextlib.ExitStack) -> WorkItem | None:
        """In company, it prefers programs that it has compiled, and then those that the fewest others are running."""
        crowd = collections.Counter[Hashable]()

        def cost(unit: WorkItem) -> tuple[bool, int]:
            return (False, 0) if unit.programs in self._compiled else (True, crowd[unit.programs])

        untried = list(ready)
        while untried:
            untried.remove(unit := min(untried, key=cost) if self._has_company else untried[0])
            if held.enter_context(claims.claim(unit.folder.path, unit.name)):
                return unit
            held.close()
            self._has_company = True
            crowd[unit.programs] += 1
        return None

    def _prepare(self, unit: WorkItem) -> bool:
        error_file(unit.run).unlink(missing_ok=True)
        try:
            if unit.prepare():
                return True
            self._succeed(unit)
        except Exception as error:
            self._fail(unit, error)
        return False

    def _attempt(self, unit: WorkItem) -> None:
        self._compiled.add(unit.programs)
        try:
            unit.do()
            if hosts.is_leader():
                self._succeed(unit)
        except Exception as error:
            if _interrupted(error):
                raise KeyboardInterrupt(f"Interrupted, and {unit.run.path} could not be saved: {error}") from error
            # Any error but divergence may have reached one host alone, while the others wait for it.
            alone = hosts.count() > 1 and not isinstance(error, Diverged)
            if alone or hosts.is_leader():
                self._fail(unit, error)
            if alone:
                raise

    def _succeed(self, unit: WorkItem) -> None:
        self._after_each(unit)
        self.causes[unit] = ""

    def _fail(self, unit: WorkItem, error: Exception) -> None:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        # The last line also tells this failure from an earlier one with the same cause.
        where = f"{datetime.datetime.now(datetime.UTC).isoformat()}, {socket.gethostname()}, process {os.getpid()}"
        write_atomically(error_file(unit.run), f"{cause}\n\n{traceback.format_exc()}\n{where}\n")
        self.causes[unit] = cause.partition("\n")[0]
        log.warning(f"{unit.run.path} failed: {self.causes[unit]}")


def _seems_done(unit: WorkItem) -> bool:
    """A record that cannot be read is damaged, or is being removed. Whoever claims the unit finds out which."""
    try:
        return unit.is_done()
    except (UserError, OSError, *MALFORMED):
        return False


def _interrupted(error: BaseException | None) -> bool:
    """An error in the last save hides the interruption that led to it."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _interrupted(error.__context__))
