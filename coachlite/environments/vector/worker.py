"""One worker and the copies that it holds, as a process on this machine or as a Ray actor."""

import contextlib
import faulthandler
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from coachlite.config.bundle import Bundle
from coachlite.config.sections import EnvSettings
from coachlite.environments.factory import EnvFactory
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.time_step import CopiesFailed
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError, one_line
from coachlite.system import watchdog
from coachlite.system.cluster import import_ray
from coachlite.system.context import get_context, pack, unpack
from coachlite.system.guardian import main_stack
from coachlite.system.process import keep_freed_memory, outlast_readers, wake_without_preempting
from coachlite.system.seeds import derive_seed, seed_globals
from coachlite.system.signals import STOP_SIGNALS, heeded_signals, signals_held
from coachlite.system.watchdog import watched


class Share(NamedTuple):
    """The copies that one worker holds."""

    factory: EnvFactory
    indices: list[int]
    phase: RunPhase
    restarts: int = 0  # part of the worker's seed, so that a restarted worker draws new random numbers

    @property
    def name(self) -> str:
        if self.phase is RunPhase.TEST:
            return "the evaluation's environment"
        return f"environment {', '.join(map(str, self.indices))}"


class WorkerLost(UserCodeError):
    """The worker died, or did not answer in time."""


class Host:
    """Runs inside a worker, and answers the trainer's requests."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._copies: LocalCopies | None = None
        restarts = [share.restarts] if share.restarts else []
        seed_globals(derive_seed(share.factory.seed, "worker", share.indices[0], *restarts))

    def answer(self, method: str | Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Calls a method of `LocalCopies`, or a function that takes the factory. An error is the reply.

        The copies are made at the first call, so that a failure to make them can be sent as its reply.
        """
        factory, indices, phase, _ = self._share
        try:
            if callable(method):
                return method(factory, *arguments)
            self._copies = self._copies or LocalCopies(factory, indices, phase)
            return getattr(self._copies, method)(*arguments)
        except UserCodeError as error:
            is_down = self._copies is None and factory.settings.max_restarts
            return CopiesFailed([str(error)], indices) if is_down else error
        except PresetError as error:
            return error

    def close(self) -> None:
        if self._copies:
            self._copies.close()


def _serve(connection: Any, asking: Any, dumps: Any, share: Share) -> None:
    # In a process group of its own, the simulator's processes get no Ctrl-C and can all be killed at once.
    os.setsid()
    # A job scheduler signals every process. Workers ignore that, since the trainer needs them to save.
    # Unlike SIG_IGN, an empty handler is not inherited by a simulator's own processes.
    for number in heeded_signals():
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_report_stack, args=(asking, dumps, threading.get_ident()), daemon=True).start()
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


def _report_stack(asking: Any, dumps: Any, main_thread: int) -> None:
    """A thread that reports the main thread's stack. If compiled code blocks it, faulthandler does so."""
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
    """A shell kills the worker's process group once the trainer is gone, even if the simulator hangs."""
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
            _require_picklable(share.factory.settings)
            raise
        assert self.process.pid
        self._id = self.process.pid

    def send(self, method: str | Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports a dead worker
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
        self.process.kill()  # in case it had not yet made its process group
        self.process.join()
        self._asking.close()
        self._dumps.close()


class _Actor:
    """Uses pickles, since the user's classes need the bundle first, and Ray's arrays are read-only."""

    def __init__(self, bundle: Bundle, payload: bytes) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="coachlite-")
        self._host: Host | None = None
        os.environ.update(bundle.variables)
        try:
            bundle.unpack(Path(self._scratch.name).resolve())
            self._host = Host(unpack(payload))
        except PresetError as error:
            self._refusal = error

    def answer(self, request: bytes) -> bytes:
        return pack(self._host.answer(*unpack(request)) if self._host else self._refusal)

    def close(self) -> None:
        with self._scratch:
            if self._host:
                self._host.close()


class ActorWorker:
    def __init__(self, share: Share) -> None:
        self.share, settings = share, share.factory.settings
        self.name = f"The Ray actor of {share.name}"
        self._ray = ray = import_ray()
        # With fewer CPUs than actors, each asks for a fraction of one, or some would never start.
        sharing = math.ceil(settings.num_workers / max(1, ray.cluster_resources().get("CPU", 0)))
        actor_class = ray.remote(num_cpus=(1000 // sharing) / 1000, scheduling_strategy="SPREAD")(_Actor)
        bundle = Bundle(settings.model_dump())
        self._actor = actor_class.remote(bundle, pack(share))

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._reply = self._actor.answer.remote(pack((method, arguments)))

    @watched
    def receive(self, deadline: float) -> Any:
        """Raises `TimeoutError` at the deadline."""
        while not self._ray.wait([self._reply], timeout=min(max(deadline - time.monotonic(), 0), 1))[0]:
            if time.monotonic() >= deadline:
                raise TimeoutError
        try:
            return unpack(self._ray.get(self._reply))
        except self._ray.exceptions.RayError as error:
            return WorkerLost(f"{self.name} was lost:\n{error}")

    def whereabouts(self) -> tuple[str, str]:
        return self.name, "  a place that `ray stack` shows, on its node"

    def hang_up(self) -> None:
        self._reply = self._actor.close.remote()

    def end(self, patience: float) -> None:
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get(self._reply, timeout=patience)
        self._ray.kill(self._actor)
