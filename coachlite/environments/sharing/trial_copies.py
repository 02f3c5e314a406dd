"""Copies that play at random for a trial, in this process or in a worker."""

import contextlib
import math
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from coachlite.config.sections import TuningParameters
from coachlite.environments.runner import Outcome
from coachlite.environments.types import for_environments
from coachlite.environments.vector.copies import Calls, LocalCopies
from coachlite.environments.vector.host import Share
from coachlite.environments.vector.process import ProcessWorker
from coachlite.environments.vector.workers import CLOSING_SECONDS, STARTING_SECONDS
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.seeds import derive_seed, seed_globals, stream

FAILURES = UserCodeError, PresetError


class CopyId(NamedTuple):
    number: int  # among the copies of its phase
    phase: RunPhase


class TrialWorker:
    """A process that holds the copy `which`, or runs a whole trial."""

    def __init__(self, parameters: TuningParameters, which: CopyId) -> None:
        self._worker = ProcessWorker(Share(for_environments(parameters), [which.number], which.phase))

    def ask(self, method: str | Callable[..., Any], *arguments: Any) -> Any:
        self._worker.send(method, arguments)
        if isinstance(reply := self._worker.receive(math.inf), Exception):
            raise reply
        return reply

    def call(self, method: str, calls: Calls) -> list[Any]:
        return self.ask("call", method, calls)

    def close(self) -> None:
        self._worker.hang_up()
        self._worker.end(CLOSING_SECONDS)


@contextlib.contextmanager
def _ending_process_after(seconds: float | None) -> Iterator[None]:
    """The alarm's default action ends a process even where it hangs in compiled code."""
    if seconds:
        signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        if seconds:
            signal.setitimer(signal.ITIMER_REAL, 0)


class TrialCopy:
    """An episode's seed decides its actions, and what `random` and `numpy.random` give at each of its calls.

    So copies that draw from those generators do not appear to disturb each other.
    """

    outcome: Outcome  # of the latest call

    def __init__(self, parameters: TuningParameters, which: CopyId, *, in_worker: bool = False) -> None:
        self._number, self._actions = which.number, parameters.spaces.actions
        # `step_timeout` needs workers, so with it the whole trial runs in a worker, which may be ended.
        timeout = parameters.env.step_timeout
        starting = timeout and max(timeout, STARTING_SECONDS)
        self._timeout = starting if in_worker else timeout  # a worker makes its copy at the first call
        with _ending_process_after(starting):
            self._copies = (
                TrialWorker(parameters, which)
                if in_worker
                else LocalCopies(parameters, [which.number], phase=which.phase)
            )
        self.close = self._copies.close
        self.is_over = True

    def reset(self, seed: int) -> Outcome:
        self._rng = stream(seed, "actions")
        return self._call("reset", seed)

    def step(self) -> Outcome:
        mask = self.outcome.action_mask
        return self._call("step", self._actions.random(self._rng, 1, None if mask is None else mask[None])[0])

    def _call(self, method: str, argument: Any) -> Outcome:
        seed_globals(int(self._rng.integers(2**31)))
        self.is_over = True  # if the call fails
        with _ending_process_after(self._timeout):
            self.outcome = self._copies.call(method, {self._number: (argument,)})[0]
        self.is_over = self.outcome.terminated or self.outcome.truncated
        return self.outcome


class NoNeighbour(Exception):
    """No second copy could be made and reset."""


class Neighbours:
    """The copies that play beside the one under trial. They are made at their first turn."""

    def __init__(self, parameters: TuningParameters, ids: Sequence[CopyId], *, in_workers: bool) -> None:
        self._parameters, self._ids, self._in_workers = parameters, ids, in_workers
        self._copies: list[TrialCopy] = []
        self._cleanup = contextlib.ExitStack()
        self._episodes = 0
        self.close = self._cleanup.close

    def take_turn(self, *, steps: int, reset: bool) -> None:
        if not self._copies:
            self._open()
            reset = False
        for copy in self._copies:
            with contextlib.suppress(*FAILURES):  # it is reset at its next turn
                for step in range(steps):
                    if copy.is_over or (reset and step == 0):
                        copy.reset(self._next_seed())
                    copy.step()

    def _open(self) -> None:
        for which in self._ids:
            with contextlib.suppress(*FAILURES):
                copy = TrialCopy(self._parameters, which, in_worker=self._in_workers)
                self._cleanup.callback(copy.close)
                copy.reset(self._next_seed())
                self._copies.append(copy)
        if not self._copies:
            raise NoNeighbour

    def _next_seed(self) -> int:
        self._episodes += 1
        return derive_seed(self._parameters.seed, "neighbour", self._episodes)
