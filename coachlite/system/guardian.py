"""A process that ends the trainer when it is told to stop and cannot hear.

Compiled code that hangs while it holds Python's lock stops every thread and signal handler. Only the
interpreter's own handler still runs, and writes each signal's number to a pipe, which this process reads.
It is run as a script, and imports only the standard library.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator

SILENT_SECONDS = 20
_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_HEARTBEAT = b"\0"


@contextlib.contextmanager
def guarded() -> Iterator[Callable[[], None]]:
    """Gives a function that some thread must call every second or so."""
    parent = multiprocessing.parent_process()
    sentinels = [parent.sentinel] if parent else []
    command = [sys.executable, "-IS", __file__, *map(str, (os.getpid(), SILENT_SECONDS, *sentinels))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=sentinels, process_group=0) as guardian:
        assert guardian.stdin
        pipe = guardian.stdin.fileno()
        os.set_blocking(pipe, False)
        previous = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
        faulthandler.register(signal.SIGPROF, 2, all_threads=False)

        def heartbeat() -> None:
            with contextlib.suppress(OSError):
                os.write(pipe, _HEARTBEAT)

        try:
            yield heartbeat
        finally:
            signal.set_wakeup_fd(previous)
            guardian.kill()
            faulthandler.unregister(signal.SIGPROF)


def _guard(trainer: int, patience: int, *sentinels: int) -> None:
    silent, is_told_to_stop, has_warned, sources = 0, False, False, [0, *sentinels]
    while os.getppid() == trainer:
        ready = select.select(sources, [], [], 1)[0]
        silent += not ready
        if set(ready) - {0}:  # the trainer's own parent has died
            is_told_to_stop, sources = True, [0]
        if 0 in ready:
            if not (received := os.read(0, 4096)):
                return
            is_told_to_stop |= bool(_STOPS & set(received))
            silent *= _HEARTBEAT not in received
        if silent >= patience and not has_warned and not _is_suspended(trainer):
            has_warned = True
            with contextlib.suppress(OSError):
                os.write(2, _WARNING % silent)
            os.kill(trainer, signal.SIGPROF)
        elif silent >= patience and is_told_to_stop and not _is_suspended(trainer):
            os.kill(trainer, signal.SIGKILL)


def _is_suspended(process: int) -> bool:
    """By Ctrl-Z, a debugger or a cluster's scheduler. Only Linux tells."""
    with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].split()[0] in b"Tt"
    return False


_WARNING = (
    b"Warning: Compiled code, most likely an environment's, has not returned for %d s. A signal to stop "
    b"will end the run without saving. With env.num_workers, the trainer stays free. It is at:\n"
)

if __name__ == "__main__":
    _guard(*map(int, sys.argv[1:]))
