"""Environments in workers: processes on this machine, or actors on a Ray cluster."""

import itertools
import math
import time
from typing import Any

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.types import for_environments
from coachlite.environments.vector.actors import ActorWorker
from coachlite.environments.vector.copies import Calls
from coachlite.environments.vector.host import Share, WorkerLost
from coachlite.environments.vector.process import ProcessWorker
from coachlite.environments.vector.restarts import CopiesFailed
from coachlite.environments.vector.time_step import TimeStep
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import UserCodeError

CLOSING_SECONDS = 5.0
# Under `env.step_timeout`, the least that making a copy, and any call but a step or a reset, may take.
STARTING_SECONDS = 300.0


class WorkerCopies:
    def __init__(
        self, parameters: TuningParameters, num_envs: int, num_workers: int, phase: RunPhase = RunPhase.TRAIN
    ) -> None:
        self._settings = parameters.env
        self._start = ActorWorker if parameters.cluster else ProcessWorker
        self._workers: list[ProcessWorker | ActorWorker] = []
        self._unmade = set(range(num_workers))  # the positions of workers that have copies to make
        self._lost: dict[int, WorkerLost] = {}  # by position
        try:
            for indices in np.array_split(np.arange(num_envs), num_workers):
                self._workers.append(
                    self._start(Share(for_environments(parameters), indices.tolist(), phase))
                )
        except BaseException:
            self.close()
            raise
        self._indices = [worker.share.indices for worker in self._workers]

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
        """Each worker that has a request gets it as the arguments of `LocalCopies`' method."""
        asked = {position: each for position, each in enumerate(requests) if each}
        if self._unmade:
            self._make(sorted(self._unmade & asked.keys()))
        return self._exchange(method, asked)

    def _make(self, positions: list[int]) -> None:
        """A request of its own, since it may take longer than a step."""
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
            for position in requests.keys() - replies.keys():  # a late reply would pass for the next one
                self._lost[position] = WorkerLost(f"{self._workers[position].name} did not answer")
            raise
        for reply in replies.values():
            if isinstance(reply, Exception):
                raise self._failure(method, replies)
        return list(replies.values())

    def _allowance(self, method: str, arguments: tuple[Any, ...]) -> float:
        timeout = self._settings.step_timeout or math.inf
        return timeout * len(arguments[0]) if method in ("step", "reset") else max(timeout, STARTING_SECONDS)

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
        """One error for all the workers."""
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
        if fatal and not (reasons and method == "call"):  # a call is made again, and fails then
            return fatal[0]
        return CopiesFailed(reasons, copies, TimeStep.joined(others) if others else None)

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + CLOSING_SECONDS / (5 if self._lost else 1)  # time is short after a hang
        while self._workers:
            self._workers.pop().end(max(0, deadline - time.monotonic()))
