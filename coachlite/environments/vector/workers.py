"""Environments in workers: processes on this machine, or actors on a Ray cluster."""

import contextlib
import os
import pickle
import signal
import time
from typing import Any

import numpy as np

from coachlite.config.sections import EnvSettings, TuningParameters
from coachlite.environments.types import for_environments
from coachlite.environments.vector.actors import ActorWorker
from coachlite.environments.vector.copies import Calls, EnvironmentBatch, LocalBatch
from coachlite.environments.vector.host import Host
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError, UserCodeError, one_line
from coachlite.system.context import get_context
from coachlite.system.pickling import pack
from coachlite.system.process import keep_freed_memory, wake_without_preempting
from coachlite.system.signals import STOP_SIGNALS, after_parent_dies, signals_held

CLOSING_SECONDS = 5.0


def _serve(connection: Any, tuning_parameters: TuningParameters, indices: list[int]) -> None:
    # A signal to the whole group is for the trainer, which needs its workers in order to save.
    # Unlike SIG_IGN, an empty handler is not inherited by a simulator's own processes.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    after_parent_dies(_exit_soon)
    keep_freed_memory()
    wake_without_preempting()
    with (
        contextlib.closing(Host(tuning_parameters, indices)) as host,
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
    def __init__(self, tuning_parameters: TuningParameters, indices: list[int]) -> None:
        self.indices = indices
        context = get_context()
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, tuning_parameters, indices))
        try:
            with far_end, signals_held():
                self.process.start()
        except Exception:
            self.connection.close()
            _require_picklable(tuning_parameters.env)
            raise

    def send(self, method: str, calls: Calls) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self.connection.send((method, calls))

    def receive(self) -> list[Any] | Exception:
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


def open_environments(
    tuning_parameters: TuningParameters, borrowed: EnvironmentWrapper | None
) -> EnvironmentBatch:
    if not tuning_parameters.env.num_workers:
        return LocalBatch(tuning_parameters, range(tuning_parameters.env.num_envs), borrowed)
    return WorkerBatch(tuning_parameters)


class WorkerBatch:
    def __init__(self, tuning_parameters: TuningParameters) -> None:
        settings = tuning_parameters.env
        worker_class = ActorWorker if tuning_parameters.cluster else _Worker
        self._workers: list[_Worker | ActorWorker] = []
        try:
            for share in np.array_split(np.arange(settings.num_envs), settings.num_workers):
                self._workers.append(worker_class(for_environments(tuning_parameters), share.tolist()))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, calls: Calls) -> list[Any]:
        busy = []
        for worker in self._workers:
            if share := {index: calls[index] for index in worker.indices if index in calls}:
                worker.send(method, share)
                busy.append(worker)
        results = []
        for reply in [worker.receive() for worker in busy]:  # all are read, so that none is left in a pipe
            if isinstance(reply, Exception):
                raise reply
            results += reply
        return results

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + CLOSING_SECONDS
        while self._workers:
            self._workers.pop().end(max(0, deadline - time.monotonic()))
