"""Noticing that a call into the user's code does not return, at no cost to the calls that do."""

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
_watchdogs: dict[int, "Watchdog | None"] = {}  # by the thread that is watched


def watched(function: Function) -> Function:
    """Marks a function that calls the user's code. Warnings use its local `name`, or else `self.name`.

    If that code runs in another process, `self.whereabouts()` gives the name and the stack there.
    """
    _watched.add(function.__code__)
    return function


def watched_call(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of a `watched` function, at or above this frame."""
    while frame and frame.f_code not in _watched:
        frame = frame.f_back
    return frame


def name_in(call: FrameType) -> str:
    return call.f_locals.get("name") or getattr(call.f_locals.get("self"), "name", "An environment")


def whereabouts(thread: int) -> tuple[str, str]:
    """The name of the user's code that the thread is running, and the end of its stack."""
    top = sys._current_frames().get(thread)
    call = watched_call(top)
    return name_in(call) if call else "An environment", "".join(traceback.format_stack(top, _SHOWN_FRAMES))


class Call(NamedTuple):
    frame: FrameType
    seen_at: float


class Watchdog:
    """Samples the stack of the thread that made it. A call hangs if its frame stays there for too long."""

    def __init__(self) -> None:
        self.call: Call | None = None
        self.lasted = 0.0  # seconds, counted by samples, so that time spent suspended is left out
        self._thread = threading.get_ident()
        self._longest = 0.0  # the duration of the slowest call that returned
        self._has_warned = False

    @property
    def patience(self) -> float:
        """The seconds before a warning. A simulator that has been slow before gets longer."""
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
    """Inside, a call into the user's code that does not return draws a warning. It may be nested."""
    outer = _watchdogs.get(thread := threading.get_ident())
    is_over, watchdog = threading.Event(), Watchdog()

    def watch() -> None:
        # A signal that this thread took would not wake a main thread that hangs in a system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        while not is_over.wait(LOOK_SECONDS):
            if _watchdogs[thread] is watchdog:  # only the innermost looks, so that a hang warns once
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
