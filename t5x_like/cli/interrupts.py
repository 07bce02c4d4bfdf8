"""Makes sure that Ctrl-C ends a command.

Python raises KeyboardInterrupt once, wherever the main thread is. A finalizer or a library's `except` may swallow it,
as often happens during imports, and a long call of compiled code does not let Python raise it at all.
"""

import atexit
import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from t5x_like.errors import is_unwinding

STATUS = 130
_REMINDER = signal.SIGURG  # Nothing else uses it, and by default it is ignored.
_SECONDS_BETWEEN_REMINDERS = 0.05
_SECONDS_TO_ANSWER = 1.0


class Interrupts:
    """Raises KeyboardInterrupt again until it takes effect. A second Ctrl-C also ends code that Python cannot."""

    def __init__(self) -> None:
        self.raised = False  # It stays false while training or a launcher handles Ctrl-C in its own way.
        self.over = False
        self._answered = threading.Event()

    def on_interrupt(self, *_: object) -> None:
        if not self.over:
            self.raised = True
            raise KeyboardInterrupt

    def on_reminder(self, *_: object) -> None:
        self._answered.set()
        if self.raised and not self.over and not is_unwinding(sys.exception()):
            raise KeyboardInterrupt

    def on_exit(self) -> None:
        """Skips the interpreter's teardown, which crashes while XLA's threads go on with an interrupted compilation."""
        if self.raised:
            with contextlib.suppress(OSError, ValueError):  # It may be closed.
                sys.stdout.flush()
            os._exit(STATUS)

    def watch(self, signals: int) -> None:
        """Runs on a thread, and reads the number of each signal as it arrives, whatever the main thread is doing."""
        presses, main = 0, threading.main_thread().ident or 0
        while not self.over:
            if select.select([signals], [], [], _SECONDS_BETWEEN_REMINDERS if presses else None)[0]:
                presses += os.read(signals, 1024).count(signal.SIGINT)
            if self.raised or presses > 1:
                self._answered.clear()
                signal.pthread_kill(main, _REMINDER)
                if not self._answered.wait(_SECONDS_TO_ANSWER) and presses > 1 and not self.over:
                    _leave()
                time.sleep(_SECONDS_BETWEEN_REMINDERS)


def _leave() -> None:
    """Ends the process as a kill would, which every command is written to survive."""
    show_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""  # A progress bar hides it.
    os.write(2, show_cursor + b"Interrupted.\n")
    os._exit(STATUS)


@contextlib.contextmanager
def enforced() -> Iterator[None]:
    """Takes over Ctrl-C for the rest of the process. Any error that follows one becomes a KeyboardInterrupt."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # A shell's background job ignores it.
        yield
        return
    interrupts, (signals, wakeup), report = Interrupts(), os.pipe(), sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            report(unraisable)

    sys.unraisablehook = report_others
    atexit.register(interrupts.on_exit)  # Before any library's handler, so it runs after them all.
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(_REMINDER, interrupts.on_reminder)
    threading.Thread(target=interrupts.watch, args=[signals], daemon=True).start()
    signal.signal(signal.SIGINT, interrupts.on_interrupt)
    try:
        yield
    except Exception as error:
        if interrupts.raised:  # An extension module that was interrupted raises an ImportError, say.
            raise KeyboardInterrupt from error
        raise
    finally:
        interrupts.over = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would ignore it in its exit handlers.
