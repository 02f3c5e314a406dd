"""Turning SIGINT and SIGTERM into a request that the training loop honours between steps."""

import contextlib
import math
import multiprocessing
import multiprocessing.resource_tracker
import signal
import threading
import time
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Launchers often deliver one signal twice: to the process, and to its group.
REPEAT_SECONDS = 3.0


class StopRequest:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._received_at = 0.0

    def _receive(self, signal_number: int, frame: object) -> None:
        if self.signal_number is None:
            self.signal_number, self._received_at = signal_number, time.monotonic()
        elif signal_number == signal.SIGINT and time.monotonic() - self._received_at > REPEAT_SECONDS:
            raise KeyboardInterrupt  # the way out of an environment that hangs

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._receive) for number in STOP_SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def interrupt_once() -> None:
    """Makes SIGINT raise KeyboardInterrupt, but not a second time while the first is being handled."""
    last = -math.inf

    def interrupt(signal_number: int, frame: object) -> None:
        nonlocal last
        if time.monotonic() - last > REPEAT_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)


@contextlib.contextmanager
def signals_held(numbers: tuple[int, ...] = STOP_SIGNALS) -> Iterator[None]:
    """A child that is started inside inherits the hold, and lifts it once its own handlers stand."""
    multiprocessing.resource_tracker.ensure_running()  # on starting, that would lift the hold
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def after_parent_dies(action: Callable[[], object]) -> None:
    """In a child: runs `action` in a thread once the parent is gone, however it went."""
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        action()

    threading.Thread(target=watch, daemon=True).start()
