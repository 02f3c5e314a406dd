"""Turns signals into a stop request, which the training loop checks between steps."""

import contextlib
import faulthandler
import math
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from coachlite.system.guardian import SILENT_SECONDS, guarded
from coachlite.system.watchdog import Watchdog, name_in, noticing_hangs, watched_call

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A signal that repeats within this time counts only once. Launchers often deliver one signal twice: to the
# process, and to its group.
REPEAT_SECONDS = 3.0
# Together, the next two limits fit into the 30 s that Slurm waits between its stop signal and SIGKILL.
RETURNING_SECONDS = 18.0  # the time that the user's code gets to return after a stop signal
ENDING_SECONDS = 10.0  # the time that is then left for saving the run

_may_end_process = False


def allow_ending_process() -> None:
    """Allows coachlite to kill this process if it hangs. Not called when a user's program uses the API."""
    global _may_end_process
    _may_end_process = True


class Stuck(KeyboardInterrupt):
    """Raised inside the user's code when the run must stop and that code does not return."""


class StopRequest:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.deadline = math.inf  # a value of `time.monotonic()`
        self._received_at = 0.0
        self._terminated_at: float | None = None
        self._overdue: FrameType | None = None  # the hung call that the next signal should interrupt
        self._interrupts = False
        self._forced_exit: threading.Timer | None = None

    def _receive(self, signal_number: int, frame: FrameType | None) -> None:
        if overdue := self._overdue:
            self._overdue = None
            if watched_call(frame) is overdue:
                raise Stuck(f"{name_in(overdue)} did not answer")
            return
        if signal_number != signal.SIGINT:
            self._terminated_at = self._terminated_at or time.monotonic()
        if self.signal_number is None:
            self.signal_number, self._received_at = signal_number, time.monotonic()
            if self._interrupts:
                raise Stuck("It was told to stop")
        elif signal_number == signal.SIGINT and time.monotonic() - self._received_at > REPEAT_SECONDS:
            # The first Ctrl-C only requests a stop. This is the second, which interrupts a slow simulator.
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as undo:
            for number in heeded_signals() if in_main_thread else ():
                undo.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Makes a stop signal raise `Stuck` at once during the block."""
        self._interrupts = True
        try:
            yield
        finally:
            self._interrupts = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Warns if the user's code hangs during the block, and interrupts it once the run must stop."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as undo:
            heartbeat = undo.enter_context(guarded()) if in_main_thread and _may_end_process else None
            undo.callback(self._cancel_forced_exit)

            def after_look(watchdog: Watchdog) -> None:
                if heartbeat:
                    heartbeat()
                if in_main_thread and not self._forced_exit and self._is_overdue(watchdog):
                    self._interrupt(watchdog)

            undo.enter_context(noticing_hangs(after_look))
            yield

    def _is_overdue(self, watchdog: Watchdog) -> bool:
        if watchdog.call is None:
            return False
        now, began = time.monotonic(), watchdog.call.seen_at
        if self._terminated_at is not None:
            return now - max(began, self._terminated_at) > RETURNING_SECONDS
        return now > self.deadline and watchdog.lasted > 3 * watchdog.patience

    def _interrupt(self, watchdog: Watchdog) -> None:
        assert watchdog.call
        watchdog.warn()
        # Exit by force if the interrupt fails: the user's code may catch the exception, never receive it, or
        # hang again in `close`.
        status = 128 + self.signal_number if self.signal_number else 1
        self._forced_exit = threading.Timer(ENDING_SECONDS, os._exit, [status])
        self._forced_exit.daemon = True
        if _may_end_process or self._terminated_at:
            self._forced_exit.start()
        self._overdue = watchdog.call.frame
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _cancel_forced_exit(self) -> None:
        if self._forced_exit and not _may_end_process:
            self._forced_exit.cancel()


@contextlib.contextmanager
def noticing_compiled_hangs() -> Iterator[None]:
    """Works like `noticing_hangs`, and also reports hangs in compiled code.

    If compiled code blocks all threads, a `faulthandler` timer prints their stacks, so no helper process is
    needed. A process has only one such timer, so the timer is left alone when a user's own program calls the
    Python API.
    """
    if not _may_end_process:
        with noticing_hangs():
            yield
        return

    def put_off_dump(_: Watchdog | None = None) -> None:
        faulthandler.dump_traceback_later(SILENT_SECONDS, file=2)

    put_off_dump()
    try:
        with noticing_hangs(put_off_dump):
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def heeded_signals() -> list[signal.Signals]:
    """Returns the stop signals to handle. SIGHUP is left out under `nohup`, which ignores it."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (is_under_nohup and number == signal.SIGHUP)]


def interrupt_once() -> None:
    """Makes SIGINT raise KeyboardInterrupt, but ignores a repeat within `REPEAT_SECONDS`."""
    last = -math.inf

    def interrupt(signal_number: int, frame: object) -> None:
        nonlocal last
        if time.monotonic() - last > REPEAT_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)


@contextlib.contextmanager
def signals_held(numbers: tuple[int, ...] = STOP_SIGNALS) -> Iterator[None]:
    """Blocks the signals during the block. A child process started inside inherits the blocked mask."""
    # Start multiprocessing's resource tracker first, since starting it later would unblock the signals.
    multiprocessing.resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def after_parent_dies(action: Callable[[], object]) -> None:
    """Runs `action` in a thread of this child process as soon as the parent process ends."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        action()

    threading.Thread(target=watch, daemon=True).start()
