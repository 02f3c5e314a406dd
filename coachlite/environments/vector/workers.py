"""Environments in workers: processes on this machine, or actors on a Ray cluster."""

import contextlib
import itertools
import os
import pickle
import signal
import time
from typing import Any

import numpy as np

from coachlite.config.sections import EnvSettings, TuningParameters
from coachlite.environments.types import for_environments
from coachlite.environments.vector.actors import ActorWorker
from coachlite.environments.vector.copies import Calls
from coachlite.environments.vector.host import Host, Share
from coachlite.environments.vector.time_step import TimeStep
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError, one_line
from coachlite.system.context import get_context
from coachlite.system.pickling import pack
from coachlite.system.process import keep_freed_memory, wake_without_preempting
from coachlite.system.signals import STOP_SIGNALS, after_parent_dies, signals_held

CLOSING_SECONDS = 5.0


def _serve(connection: Any, share: Share) -> None:
    # A signal to the whole group is for the trainer, which needs its workers in order to save.
    # Unlike SIG_IGN, an empty handler is not inherited by a simulator's own processes.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    after_parent_dies(_exit_soon)
    keep_freed_memory()
    wake_without_preempting()
    with (
        contextlib.closing(Host(share)) as host,
        contextlib.suppress(EOFError, ConnectionError),
    ):
        while True:
            # `send` would use an older protocol, which copies each array twice more.
            connection.send_bytes(pickle.dumps(host.answer(*connection.recv()), protocol=5))


def _exit_soon() -> None:
    """A worker notices a closed pipe by itself, unless its simulator hangs."""
    time.sleep(1)
    os._exit(1)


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


class _Worker:
    def __init__(self, share: Share) -> None:
        self.indices = share.indices
        context = get_context()
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, share))
        try:
            with far_end, signals_held():
                self.process.start()
        except Exception:
            self.connection.close()
            _require_picklable(share.parameters.env)
            raise

    def send(self, method: str, arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self.connection.send_bytes(pickle.dumps((method, arguments), protocol=5))

    def receive(self) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            # A dead worker's pipe stays open if its simulator forked.
            while not self.connection.poll(1.0):
                if not self.process.is_alive():
                    raise EOFError
            return self.connection.recv()
        self.process.join(CLOSING_SECONDS)
        copies = ", ".join(map(str, self.indices))
        return UserCodeError(
            f"The worker of environment {copies} died with exit code {self.process.exitcode}"
        )

    def hang_up(self) -> None:
        self.connection.close()

    def end(self, patience: float) -> None:
        self.process.join(patience)
        self.process.kill()
        self.process.join()


class WorkerCopies:
    def __init__(
        self, parameters: TuningParameters, num_envs: int, num_workers: int, phase: RunPhase = RunPhase.TRAIN
    ) -> None:
        worker_class = ActorWorker if parameters.cluster else _Worker
        self._workers: list[_Worker | ActorWorker] = []
        try:
            for indices in np.array_split(np.arange(num_envs), num_workers):
                self._workers.append(
                    worker_class(Share(for_environments(parameters), indices.tolist(), phase))
                )
        except BaseException:
            self.close()
            raise

    def reset(self, copies: np.ndarray, seeds: np.ndarray, numbers: np.ndarray | None = None) -> TimeStep:
        return self._spread("reset", copies, seeds, *([] if numbers is None else [numbers]))

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        return self._spread("step", copies, actions)

    def _spread(self, method: str, copies: np.ndarray, *columns: np.ndarray) -> TimeStep:
        edges = [0, *copies.searchsorted([worker.indices[-1] for worker in self._workers], "right").tolist()]
        shares = [slice(*ends) for ends in itertools.pairwise(edges)]
        requests = [len(copies[share]) and tuple(c[share] for c in (copies, *columns)) for share in shares]
        return TimeStep.joined(self._ask(method, requests))

    def call(self, method: str, calls: Calls) -> list[Any]:
        shares = [{index: calls[index] for index in w.indices if index in calls} for w in self._workers]
        replies = self._ask("call", [share and (method, share) for share in shares])
        return [result for reply in replies for result in reply]

    def _ask(self, method: str, requests: list[Any]) -> list[Any]:
        """Each worker that has a request gets it as the arguments of `LocalCopies`' method."""
        busy = [pair for pair in zip(self._workers, requests, strict=True) if pair[1]]
        for worker, arguments in busy:
            worker.send(method, arguments)
        replies = [worker.receive() for worker, _ in busy]  # all are read, so that none is left in a pipe
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + CLOSING_SECONDS
        while self._workers:
            self._workers.pop().end(max(0, deadline - time.monotonic()))
