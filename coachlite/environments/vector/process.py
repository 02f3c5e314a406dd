"""An environment worker as a process on this machine."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from coachlite.config.sections import EnvSettings
from coachlite.environments.vector.host import Host, Share, WorkerLost
from coachlite.errors import PresetError, one_line
from coachlite.system import watchdog
from coachlite.system.context import get_context
from coachlite.system.guardian import main_stack
from coachlite.system.pickling import pack
from coachlite.system.process import keep_freed_memory, wake_without_preempting
from coachlite.system.signals import STOP_SIGNALS, heeded_signals, signals_held
from coachlite.system.streams import outlast_readers
from coachlite.system.watchdog import watched


def _serve(connection: Any, asking: Any, dumps: Any, share: Share) -> None:
    # A group of its own, so that the simulator's processes hear no Ctrl-C, and can be ended with it.
    os.setsid()
    # A scheduler signals every process. That is for the trainer, which needs its workers in order to save.
    # Unlike SIG_IGN, an empty handler is not inherited by a simulator's own processes.
    for number in heeded_signals():
        signal.signal(number, lambda *_: None)
    threading.Thread(
        target=_tell_whereabouts, args=(asking, dumps, threading.get_ident()), daemon=True
    ).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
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


def _tell_whereabouts(asking: Any, dumps: Any, main_thread: int) -> None:
    """In a thread. If compiled code stops that too, the interpreter writes the stack by itself."""
    os.set_blocking(dumps.fileno(), False)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            faulthandler.dump_traceback_later(watchdog.WARNING_SECONDS * 0.9, file=dumps.fileno())
            if asking.poll(1):
                asking.recv()
                asking.send(watchdog.whereabouts(main_thread))
    faulthandler.cancel_dump_traceback_later()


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
        self._asking, asked = context.Pipe()
        self._dumps, dumping = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(far_end, asked, dumping, share))
        try:
            with far_end, asked, dumping, signals_held():
                self.process.start()
        except Exception:
            self.hang_up()
            _require_picklable(share.parameters.env)
            raise
        assert self.process.pid
        self._id = self.process.pid

    def send(self, method: str | Callable[..., Any], arguments: tuple[Any, ...]) -> None:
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
        with contextlib.suppress(EOFError, OSError):
            while self._asking.poll():  # an answer that came too late
                self._asking.recv()
            self._asking.send(None)
            if self._asking.poll(1):
                return self._asking.recv()
        dump = os.read(self._dumps.fileno(), 65536) if self._dumps.poll() else b""
        return self.name, main_stack(dump) or "  its start, or compiled code"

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
        self._asking.close()
        self._dumps.close()
