"""A helper process that kills the trainer after a stop signal, if the trainer hangs in compiled code.

Compiled code that hangs while holding the GIL blocks every Python thread and signal handler. Only the
interpreter's C signal handler still runs. It writes each signal's number to a pipe, which the guardian reads.
This file is run as a script, and imports only the standard library.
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
_STOPS = {signal.SIGTERM, signal.SIGHUP}
_HEARTBEAT = b"\0"


@contextlib.contextmanager
def guarded() -> Iterator[Callable[[], None]]:
    """Starts the guardian, and yields a heartbeat function that a thread must call about every second."""
    parent = multiprocessing.parent_process()
    sentinels = [parent.sentinel] if parent else []
    command = [sys.executable, "-IS", __file__, *map(str, (os.getpid(), SILENT_SECONDS, *sentinels))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=sentinels, process_group=0) as guardian:
        assert guardian.stdin
        pipe = guardian.stdin.fileno()
        os.set_blocking(pipe, False)
        previous = signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)

        def heartbeat() -> None:
            with contextlib.suppress(OSError):
                os.write(pipe, _HEARTBEAT)
            # Restart a timer that dumps all stacks if the heartbeats stop. The guardian does not request the
            # stacks with a signal, since that could make a system call fail in a healthy simulator.
            faulthandler.dump_traceback_later(SILENT_SECONDS - 1, file=pipe)

        try:
            heartbeat()
            yield heartbeat
        finally:
            signal.set_wakeup_fd(previous)
            faulthandler.cancel_dump_traceback_later()
            guardian.kill()


def main_stack(dump: bytes) -> str:
    """Returns the main thread's innermost frames from a `faulthandler` dump, which lists that thread last."""
    _, *frames = dump.decode(errors="replace").rpartition("Thread 0x")[2].splitlines() or [""]
    return "\n".join(reversed(frames[:4]))


def _guard(trainer: int, patience: int, *sentinels: int) -> None:
    silent, dump, interrupts, is_told_to_stop, has_warned = 0, b"", 0, False, False
    sources = [0, *sentinels]
    while os.getppid() == trainer:
        ready = select.select(sources, [], [], 1)[0]
        silent = 0 if _is_suspended(trainer) else silent + (not ready)
        if set(ready) - {0}:  # any ready source but stdin means that the trainer's parent has died
            is_told_to_stop, sources = True, [0]
        if 0 in ready:
            if not (received := os.read(0, 65536)):
                return
            interrupts += received.count(signal.SIGINT)
            is_told_to_stop |= bool(_STOPS & set(received)) or interrupts > 1
            silent, dump = (0, b"") if _HEARTBEAT in received else (silent, dump + received)
        if silent >= patience and not has_warned:
            has_warned = True
            with contextlib.suppress(OSError):
                os.write(2, _WARNING.format(silent, main_stack(dump)).encode())
        elif silent >= patience and is_told_to_stop:
            os.kill(trainer, signal.SIGKILL)


def _is_suspended(process: int) -> bool:
    """Returns whether Ctrl-Z, a debugger or a scheduler has suspended the process.

    Always returns False on systems other than Linux.
    """
    with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].split()[0] in b"Tt"
    return False


_WARNING = (
    "Warning: Compiled code, most likely an environment's, has not returned for {} s. SIGTERM or a second "
    "Ctrl-C will end the run without saving. With env.num_workers, the trainer would not hang. "
    "The code is at:\n{}\n"
)

if __name__ == "__main__":
    _guard(*map(int, sys.argv[1:]))
