"""Detects calls into the user's code that hang, without slowing the calls that return."""

import contextlib
import logging
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

log = logging.getLogger(__name__)

WARNING_SECONDS = 20.0
LOOK_SECONDS = 0.5
_SHOWN_FRAMES = 4

Function = TypeVar("Function", bound=Callable[..., Any])
_watched: set[CodeType] = set()
_watchdogs: dict[int, "Watchdog | None"] = {}  # the innermost watchdog of each thread, by thread id


def watched(function: Function) -> Function:
    """Marks a function that calls the user's code, so that the watchdog times it.

    A warning about a hang identifies that code by the function's local variable `name`, or else by
    `self.name`. If the user's code runs in another process, `self.whereabouts()` must return that code's name
    and stack.
    """
    _watched.add(function.__code__)
    return function


def watched_call(frame: FrameType | None) -> FrameType | None:
    """Returns the innermost frame of a `watched` function among `frame` and its callers."""
    while frame and frame.f_code not in _watched:
        frame = frame.f_back
    return frame


def name_in(call: FrameType) -> str:
    return call.f_locals.get("name") or getattr(call.f_locals.get("self"), "name", "An environment")


def whereabouts(thread: int) -> tuple[str, str]:
    """Returns the name of the user's code that the thread is running, and the thread's innermost frames."""
    top = sys._current_frames().get(thread)
    call = watched_call(top)
    return name_in(call) if call else "An environment", "".join(traceback.format_stack(top, _SHOWN_FRAMES))


class Call(NamedTuple):
    frame: FrameType
    seen_at: float


class Watchdog:
    """Warns if a call to a `watched` function lasts too long.

    It finds such calls by sampling the stack of the thread that created the watchdog.
    """

    def __init__(self) -> None:
        self.call: Call | None = None
        # The seconds that the current call has lasted. They are counted by sampling and not by the clock, so
        # that time during which the process was suspended is left out.
        self.lasted = 0.0
        self._thread = threading.get_ident()
        self._longest = 0.0  # the duration of the slowest call that returned
        self._has_warned = False

    @property
    def patience(self) -> float:
        """The seconds before a warning. The wait is longer if an earlier call was slow."""
        return max(WARNING_SECONDS, 3 * self._longest)

    def look(self) -> None:
        frame = watched_call(sys._current_frames().get(self._thread))
        self.lasted += LOOK_SECONDS
        if self.call is None or frame is not self.call.frame:
            self._longest, self.lasted = max(self._longest, self.lasted), 0.0
            self.call, self._has_warned = Call(frame, time.monotonic()) if frame else None, False
        elif self.lasted > self.patience:
            self.warn()

    def warn(self) -> None:
        if self.call and not self._has_warned:
            self._has_warned = True
            name, stack = self._whereabouts(self.call.frame)
            log.warning("%s has not answered for %.0f s. It is at:\n%s", name, self.lasted, stack.rstrip())

    def _whereabouts(self, call: FrameType) -> tuple[str, str]:
        if elsewhere := getattr(call.f_locals.get("self"), "whereabouts", None):
            return elsewhere()
        return whereabouts(self._thread)


@contextlib.contextmanager
def noticing_hangs(after_look: Callable[[Watchdog], None] | None = None) -> Iterator[None]:
    """Warns if a call into the user's code hangs during the block. Blocks may be nested."""
    outer = _watchdogs.get(thread := threading.get_ident())
    is_over, watchdog = threading.Event(), Watchdog()

    def watch() -> None:
        # Block the signals in this thread, so that they reach the main thread and wake it from a system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        while not is_over.wait(LOOK_SECONDS):
            # If blocks are nested, only the innermost watchdog samples, so that a hang gives one warning.
            if _watchdogs[thread] is watchdog:
                watchdog.look()
            if after_look:
                after_look(watchdog)

    _watchdogs[thread] = watchdog
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
        _watchdogs[thread] = outer
