"""An environment worker as a process on this machine."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import subprocess
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from coachlite.config.sections import EnvSettings
from coachlite.environments.vector.host import Host, Share, WorkerLost
from coachlite.errors import PresetError, one_line
from coachlite.system.context import get_context
from coachlite.system.pickling import pack
from coachlite.system.process import keep_freed_memory, wake_without_preempting
from coachlite.system.signals import STOP_SIGNALS, heeded_signals, signals_held
from coachlite.system.streams import outlast_readers
from coachlite.system.watchdog import name_in, watched, watched_call

_WHERE = signal.SIGUSR1  # asks a worker for its stack
_SIGNALS = (*STOP_SIGNALS, _WHERE)
_SHOWN_FRAMES = 4


def _serve(connection: Any, stack_pipe: Any, share: Share) -> None:
    # A group of its own, so that the simulator's processes hear no Ctrl-C, and can be ended with it.
    os.setsid()
    # A scheduler signals every process. That is for the trainer, which needs its workers in order to save.
    # Unlike SIG_IGN, an empty handler is not inherited by a simulator's own processes.
    for number in heeded_signals():
        signal.signal(number, lambda *_: None)
    _answer_where(stack_pipe.fileno())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    outlast_readers()
    keep_freed_memory()
    wake_without_preempting()
    with (
        _ended_with_trainer(),
        contextlib.closing(Host(share)) as host,
        contextlib.suppress(EOFError, ConnectionError),
    ):
        while True:
            # `send` would use an older protocol, which copies each array twice more.
            connection.send_bytes(pickle.dumps(host.answer(*connection.recv()), protocol=5))


def _answer_where(pipe: int) -> None:
    """The stack is written even from inside compiled code. The copy's name follows only from Python."""

    def name_copy(number: int, frame: FrameType | None) -> None:
        if call := watched_call(frame):
            with contextlib.suppress(OSError):
                os.write(pipe, f"{name_in(call)}\n".encode())

    os.set_blocking(pipe, False)
    signal.signal(_WHERE, name_copy)
    faulthandler.register(_WHERE, pipe, all_threads=False, chain=True)


@contextlib.contextmanager
def _ended_with_trainer() -> Iterator[None]:
    """A worker notices a closed pipe by itself, unless its simulator hangs, which may stop threads too."""
    trainer = multiprocessing.parent_process()
    assert trainer
    script = 'trap "" HUP INT TERM; read _; sleep 1; kill -s KILL 0'
    with subprocess.Popen(["/bin/sh", "-c", script], stdin=trainer.sentinel) as shell:
        try:
            yield
        finally:
            if trainer.is_alive():
                shell.kill()


def _require_picklable(settings: EnvSettings) -> None:
    values: dict[str, Any] = {"level": settings.level, "wrappers": settings.wrappers}
    for section in ("kwargs", "evaluation_kwargs"):
        values |= {f"{section}.{name}": value for name, value in getattr(settings, section).items()}
    for key, value in values.items():
        try:
            pack(value)
        except Exception as error:
            raise PresetError(
                f"env.{key} cannot be sent to a worker, since pickling it or something that it refers to "
                f"failed with {one_line(error)}. Make that inside the environment, or use no workers."
            ) from error


class ProcessWorker:
    def __init__(self, share: Share) -> None:
        self.share, self.name = share, f"The worker of {share.name}"
        self._is_ended = False
        context = get_context()
        self.connection, far_end = context.Pipe()
        self._stack_pipe, far_stack_pipe = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(far_end, far_stack_pipe, share))
        try:
            with far_end, far_stack_pipe, signals_held(_SIGNALS):
                self.process.start()
        except Exception:
            self.hang_up()
            _require_picklable(share.parameters.env)
            raise
        assert self.process.pid
        self._id = self.process.pid

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self.connection.send_bytes(pickle.dumps((method, arguments), protocol=5))

    @watched
    def receive(self, deadline: float) -> Any:
        """Raises `TimeoutError` at the deadline."""
        with contextlib.suppress(EOFError, ConnectionError):
            while not self.connection.poll(min(max(deadline - time.monotonic(), 0), 1)):
                if not self.process.is_alive():  # a dead worker's pipe stays open if its simulator forked
                    raise EOFError
                if time.monotonic() >= deadline:
                    raise TimeoutError
            return self.connection.recv()
        self.process.join(1)
        return WorkerLost(f"{self.name} died with exit code {self.process.exitcode}")

    def whereabouts(self) -> tuple[str, str]:
        answer = b""
        with contextlib.suppress(OSError):
            os.kill(self._id, _WHERE)
            while self._stack_pipe.poll(0.25) and (more := os.read(self._stack_pipe.fileno(), 4096)):
                answer += more
        _, *lines = answer.decode().splitlines() or [""]
        name = lines.pop() if lines and not lines[-1].startswith(" ") else self.name
        return name, "\n".join(reversed(lines[:_SHOWN_FRAMES])) or "  its start"

    def hang_up(self) -> None:
        self.connection.close()

    def end(self, patience: float) -> None:
        if self._is_ended:
            return
        self._is_ended = True
        self.process.join(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._id, signal.SIGKILL)
        self.process.kill()  # it may not have had a group yet
        self.process.join()
        self._stack_pipe.close()
