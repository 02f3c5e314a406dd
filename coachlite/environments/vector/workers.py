"""Environments in workers: processes on this machine, or actors on a Ray cluster."""

import contextlib
import faulthandler
import itertools
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.bundle import Bundle
from coachlite.config.env import EnvSettings
from coachlite.environments.factory import EnvFactory
from coachlite.environments.vector.copies import Borrowed, Calls, LocalCopies
from coachlite.environments.vector.time_step import CopiesFailed, TimeStep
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

CLOSING_SECONDS = 5.0
# Requests other than a step or a reset get at least this many seconds, even if `env.step_timeout` is shorter.
STARTING_SECONDS = 300.0


class Share(NamedTuple):
    """Describes the copies of the environment that one worker runs."""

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
        """Calls the `LocalCopies` method named `method`. If `method` is a function, calls it on the factory.

        Errors are returned instead of raised. The environments are not created until the first call that
        needs them, so that a failure to create them can be sent as that call's reply.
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
    # In a separate process group, the simulator's processes do not receive the terminal's Ctrl-C, and can all
    # be killed with one signal.
    os.setsid()
    # A job scheduler sends its stop signal to every process. Workers ignore the signal, since the trainer
    # needs them to save the run. Unlike SIG_IGN, an empty handler is not inherited by the simulator's
    # processes.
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
            # `connection.send` uses an older pickle protocol, which makes two extra copies of each array.
            connection.send_bytes(pickle.dumps(host.answer(*connection.recv()), protocol=5))


def _report_stack(asking: Any, dumps: Any, main_thread: int) -> None:
    """Sends the main thread's stack whenever the trainer asks for it.

    If compiled code holds the GIL, this thread cannot run either. `faulthandler` then writes the stack to
    `dumps` instead.
    """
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
    """Starts a shell that kills the worker's process group if the trainer dies, even if the worker hangs."""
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
        # Ignored here, since `receive` will report the dead worker.
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(pickle.dumps((method, arguments), protocol=5))

    @watched
    def receive(self, deadline: float) -> Any:
        """Returns the worker's reply, or a `WorkerLost` if it died. Raises `TimeoutError` at the deadline."""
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
            while self._asking.poll():  # discard late answers to earlier requests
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
        self.process.kill()  # in case the worker had not yet made its process group
        self.process.join()
        self._asking.close()
        self._dumps.close()


class _Actor:
    """A `Host` inside a Ray actor.

    Messages are pickled here and not by Ray, for two reasons. The user's classes can be loaded only after the
    `Bundle` with their code has been unpacked, and the arrays that Ray passes are read-only.
    """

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
        # If there are fewer CPUs than actors, each actor asks for a fraction of a CPU so that all can start.
        sharing = math.ceil(settings.num_workers / max(1, ray.cluster_resources().get("CPU", 0)))
        actor_class = ray.remote(num_cpus=(1000 // sharing) / 1000, scheduling_strategy="SPREAD")(_Actor)
        bundle = Bundle(settings.model_dump())
        self._actor = actor_class.remote(bundle, pack(share))

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        self._reply = self._actor.answer.remote(pack((method, arguments)))

    @watched
    def receive(self, deadline: float) -> Any:
        """Returns the worker's reply, or a `WorkerLost` if it died. Raises `TimeoutError` at the deadline."""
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


def open_copies(
    factory: EnvFactory,
    indices: Sequence[int],
    phase: RunPhase,
    workers: int,
    borrowed: Borrowed | None = None,
) -> "LocalCopies | WorkerCopies":
    """Opens copies of the environment in `workers` workers, or in this process if `workers` is 0.

    `borrowed` is used only when there are no workers.
    """
    if workers:
        return WorkerCopies(factory, indices, workers, phase)
    return LocalCopies(factory, indices, phase, borrowed)


class WorkerCopies:
    """Copies of an environment that are divided among worker processes or Ray actors."""

    # Whether `env.step_timeout` also applies to steps and resets that are sent through `call`. It is off by
    # default, because a resume replays episodes through `call`, and a timeout there would lose them.
    limits_called_steps = False

    def __init__(
        self, factory: EnvFactory, indices: Sequence[int], num_workers: int, phase: RunPhase = RunPhase.TRAIN
    ) -> None:
        self._settings = factory.settings
        self._start = ActorWorker if factory.cluster and phase is not RunPhase.TEST else ProcessWorker
        self._workers: list[ProcessWorker | ActorWorker] = []
        # The indices of the environments that each worker runs.
        self._indices = [share.tolist() for share in np.array_split(indices, num_workers)]
        self._unmade = set(range(num_workers))  # the workers that still have environments to create
        # The error of each worker that died or timed out, keyed by the worker's index in `_workers`.
        self._lost: dict[int, WorkerLost] = {}
        try:
            for share in self._indices:
                self._workers.append(self._start(Share(factory, share, phase)))
        except BaseException:
            self.close()
            raise

    def reset(self, copies: np.ndarray, seeds: np.ndarray, numbers: np.ndarray | None = None) -> TimeStep:
        return self._spread("reset", copies, seeds, *([] if numbers is None else [numbers]))

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        return self._spread("step", copies, actions)

    def _spread(self, method: str, copies: np.ndarray, *columns: np.ndarray) -> TimeStep:
        edges = [0, *copies.searchsorted([indices[-1] for indices in self._indices], "right").tolist()]
        shares = [slice(*ends) for ends in itertools.pairwise(edges)]
        requests = [len(copies[share]) and tuple(c[share] for c in (copies, *columns)) for share in shares]
        return TimeStep.joined(self._ask(method, requests))

    def call(self, method: str, calls: Calls) -> list[Any]:
        shares = [{index: calls[index] for index in indices if index in calls} for indices in self._indices]
        replies = self._ask("call", [share and (method, share) for share in shares])
        return [result for reply in replies for result in reply]

    def _ask(self, method: str, requests: list[Any]) -> list[Any]:
        """Calls a `LocalCopies` method in the workers, skipping any whose entry in `requests` is empty."""
        asked = {position: each for position, each in enumerate(requests) if each}
        if self._unmade:
            self._make(sorted(self._unmade & asked.keys()))
        return self._exchange(method, asked)

    def _make(self, positions: list[int]) -> None:
        """Has these workers create their environments.

        This is a separate request, since it may take longer than the time allowed for a step.
        """
        self._unmade.difference_update(positions)
        for position in self._lost.keys() & positions:
            share = self._workers[position].share
            self._workers[position] = self._start(share._replace(restarts=share.restarts + 1))
            del self._lost[position]
        self._exchange("make", {position: (self._indices[position],) for position in positions})

    def _exchange(self, method: str, requests: dict[int, tuple[Any, ...]]) -> list[Any]:
        for position in self._lost.keys() & requests.keys() if self._lost else ():
            raise UserCodeError(str(self._lost[position]))
        for position, arguments in requests.items():
            self._workers[position].send(method, arguments)
        replies, sent_at = {}, time.monotonic()
        try:
            for position, arguments in requests.items():  # read every reply, so that none stays in a pipe
                replies[position] = self._receive(position, sent_at, self._allowance(method, arguments))
        except KeyboardInterrupt:
            # Mark the workers that have not replied as lost, since a late reply would be mistaken for the
            # answer to the next request.
            for position in requests.keys() - replies.keys():
                self._lost[position] = WorkerLost(f"{self._workers[position].name} did not answer")
            raise
        for reply in replies.values():
            if isinstance(reply, Exception):
                raise self._failure(method, replies)
        return list(replies.values())

    def _allowance(self, method: str, arguments: tuple[Any, ...]) -> float:
        """Returns the seconds that a worker has to answer a request."""
        timeout, copies = self._settings.step_timeout or math.inf, arguments[0]
        if method == "call" and self.limits_called_steps:
            method, copies = arguments
        return timeout * len(copies) if method in ("step", "reset") else max(timeout, STARTING_SECONDS)

    def _receive(self, position: int, sent_at: float, seconds: float) -> Any:
        worker = self._workers[position]
        try:
            reply = worker.receive(sent_at + seconds)
        except TimeoutError:
            name, stack = worker.whereabouts()
            reply = WorkerLost(
                f"{name} passed env.step_timeout, with no answer in {seconds:g} s, at:\n{stack}"
            )
        if isinstance(reply, WorkerLost):
            self._lost[position] = reply
            worker.hang_up()
            worker.end(0)
        return reply

    def _failure(self, method: str, replies: dict[int, Any]) -> Exception:
        """Combines the workers' replies, of which at least one is an error, into one error."""
        reasons: list[str] = []
        copies: list[int] = []
        others, fatal = [], []
        for position, reply in replies.items():
            if isinstance(reply, WorkerLost) and self._settings.max_restarts:
                reply = CopiesFailed([str(reply)], self._indices[position])
            if isinstance(reply, CopiesFailed):
                self._unmade.add(position)
                reasons += reply.reasons
                copies += reply.copies
                reply = reply.others
            if isinstance(reply, Exception):
                fatal.append(reply)
            elif method == "step" and reply is not None:
                others.append(reply)
        # If one worker must be restarted and another raised an ordinary error, a `call` reports only the
        # restart. The call is then retried, and raises the other error.
        if fatal and not (reasons and method == "call"):
            return fatal[0]
        return CopiesFailed(reasons, copies, TimeStep.joined(others) if others else None)

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        # Wait less if a worker has already died or timed out.
        deadline = time.monotonic() + CLOSING_SECONDS / (5 if self._lost else 1)
        while self._workers:
            self._workers.pop().end(max(0, deadline - time.monotonic()))
