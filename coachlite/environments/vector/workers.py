"""Environments in workers: processes on this machine, or actors on a Ray cluster."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from coachlite.environments.factory import EnvFactory
from coachlite.environments.vector.copies import Borrowed, Calls, LocalCopies
from coachlite.environments.vector.time_step import CopiesFailed, TimeStep
from coachlite.environments.vector.worker import ActorWorker, ProcessWorker, Share, WorkerLost
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import UserCodeError

CLOSING_SECONDS = 5.0
# With `env.step_timeout`, making a copy and any call other than a step or a reset get at least this long.
STARTING_SECONDS = 300.0


def open_copies(
    factory: EnvFactory,
    indices: Sequence[int],
    phase: RunPhase,
    workers: int,
    borrowed: Borrowed | None = None,
) -> "LocalCopies | WorkerCopies":
    """With 0 `workers` the copies run in this process, and only then is `borrowed` one of them."""
    if workers:
        return WorkerCopies(factory, indices, workers, phase)
    return LocalCopies(factory, indices, phase, borrowed)


class WorkerCopies:
    def __init__(
        self, factory: EnvFactory, indices: Sequence[int], num_workers: int, phase: RunPhase = RunPhase.TRAIN
    ) -> None:
        self._settings = factory.settings
        self._start = ActorWorker if factory.cluster and phase is not RunPhase.TEST else ProcessWorker
        self._workers: list[ProcessWorker | ActorWorker] = []
        self._indices = [share.tolist() for share in np.array_split(indices, num_workers)]  # of each worker
        self._unmade = set(range(num_workers))  # the positions of workers that have copies to make
        self._lost: dict[int, WorkerLost] = {}  # by position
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
        """`requests` holds each worker's arguments for a method of `LocalCopies`. Empty means none."""
        asked = {position: each for position, each in enumerate(requests) if each}
        if self._unmade:
            self._make(sorted(self._unmade & asked.keys()))
        return self._exchange(method, asked)

    def _make(self, positions: list[int]) -> None:
        """Makes these workers' copies in a separate request, which may take longer than a step."""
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
            for position, arguments in requests.items():  # all are read, so that none is left in a pipe
                replies[position] = self._receive(position, sent_at, self._allowance(method, arguments))
        except KeyboardInterrupt:
            for position in requests.keys() - replies.keys():  # a late reply would answer the next request
                self._lost[position] = WorkerLost(f"{self._workers[position].name} did not answer")
            raise
        for reply in replies.values():
            if isinstance(reply, Exception):
                raise self._failure(method, replies)
        return list(replies.values())

    def _allowance(self, method: str, arguments: tuple[Any, ...]) -> float:
        """The seconds that a worker has for a request."""
        timeout, copies = self._settings.step_timeout or math.inf, arguments[0]
        if method == "call":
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
        if fatal and not (reasons and method == "call"):  # a repeated call will raise it again
            return fatal[0]
        return CopiesFailed(reasons, copies, TimeStep.joined(others) if others else None)

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + CLOSING_SECONDS / (5 if self._lost else 1)  # hurry after a hang
        while self._workers:
            self._workers.pop().end(max(0, deadline - time.monotonic()))
