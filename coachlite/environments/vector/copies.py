"""Single environments, called one after another."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.games.runner import runner_for
from coachlite.environments.rendering.camera import is_watched
from coachlite.environments.rendering.watching import EvaluationViewing, TrainingViewing
from coachlite.environments.runner import Observer, Runner, failure, raise_as_users
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.types import create_copy, evaluation_index
from coachlite.environments.vector.restarts import CopiesFailed
from coachlite.environments.vector.time_step import TimeStep
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError, UserCodeError, one_line
from coachlite.system.watchdog import watched

log = logging.getLogger(__name__)

Calls = Mapping[int, tuple[Any, ...]]

_IF_LIMITED = (
    ". If only so many copies can be open at once, lower env.num_envs or schedule.evaluation_envs, or "
    "set schedule.evaluate_every to 0, since evaluating during training takes one more.\n"
)


class Copies(Protocol):
    """In this process or in workers. Results have a row for each of `copies`, which are in rising order.

    With `env.max_restarts`, a failed step or reset, and any call that loses a worker, raise `CopiesFailed`.
    """

    def reset(self, copies: np.ndarray, seeds: np.ndarray, numbers: np.ndarray | None = None) -> TimeStep:
        """`numbers` count a training copy's episodes, for its videos."""

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep: ...

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Calls a `Runner` method of the copies with these indices, each with its arguments."""

    def close(self) -> None: ...


@watched
def open_copy(tuning_parameters: TuningParameters, index: int, phase: RunPhase) -> EnvironmentWrapper:
    try:
        return create_copy(tuning_parameters, index, phase)
    except PresetError:
        raise
    except Exception as error:
        message = str(failure(f"Making copy {index} of the environment", error))
        if index and not isinstance(error, TypeError | ValueError):  # these two point to a bad argument
            message = message.replace(":\n", _IF_LIMITED, 1)
        raise UserCodeError(message) from error


@watched
def close_or_warn(close: Callable[[], None]) -> None:
    """A simulator that fails to shut down is no reason to lose what was learned in it."""
    try:
        close()
    except Exception as error:
        log.warning("Closing an environment failed with %s", one_line(error))


class LocalCopies:
    """Those in this process. One that is `borrowed` serves as the first, and is closed only if it fails."""

    def __init__(
        self,
        parameters: TuningParameters,
        indices: Sequence[int],
        borrowed: EnvironmentWrapper | None = None,
        phase: RunPhase = RunPhase.TRAIN,
        close_borrowed: Callable[[], None] | None = None,
    ) -> None:
        self.runners: dict[int, Runner] = {}
        self._parameters, self._phase = parameters, phase
        self._actions = parameters.spaces.actions
        self._borrowed, self._close_borrowed = borrowed, close_borrowed
        self._observers: dict[int, list[Observer]] = {}  # they outlast a copy that fails
        with contextlib.ExitStack() as self.cleanup:
            self.cleanup.callback(self._close_own)
            self.make(indices)
            self.cleanup = self.cleanup.pop_all()

    def make(self, indices: Iterable[int]) -> None:
        """Those of them that are yet to be made, or have failed."""
        for index in indices:
            if index not in self.runners:
                try:
                    self.runners[index] = self._open(index)
                except UserCodeError as error:
                    if index not in self._observers:  # it has never worked
                        raise
                    raise CopiesFailed([str(error)], [index]) from error

    def _open(self, index: int) -> Runner:
        parameters, evaluates = self._parameters, self._phase is RunPhase.TEST
        with contextlib.ExitStack() as on_failure:
            env = self._borrowed
            if env is None or index != 0:
                env = open_copy(parameters, index + (evaluates and evaluation_index(parameters)), self._phase)
                on_failure.callback(close_or_warn, env.close)
            name = "The evaluation's environment" if evaluates else f"Environment {index}"
            spaces = parameters.spaces.growing() if evaluates else parameters.spaces
            runner = runner_for(env, spaces, name, trains=not evaluates)
            if index not in self._observers and is_watched(parameters, index, self._phase):
                viewing: Any = (
                    EvaluationViewing(env, parameters) if evaluates else TrainingViewing(parameters)
                )
                runner.observers.append(self.cleanup.enter_context(viewing))
            runner.observers = self._observers.setdefault(index, runner.observers)
            on_failure.pop_all()
        return runner

    def reset(self, copies: np.ndarray, seeds: np.ndarray, numbers: np.ndarray | None = None) -> TimeStep:
        self.make(copies.tolist())
        outcomes, counts = [], [None] * len(copies) if numbers is None else numbers.tolist()
        for index, *arguments in zip(copies.tolist(), seeds.tolist(), counts, strict=True):
            try:
                outcomes.append(self.runners[index].call("reset", *arguments))
            except UserCodeError as error:
                raise CopiesFailed([self._give_up(index, error)], [index]) from error
        return TimeStep.of(outcomes)

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        outcomes, reasons = [], {}
        taken = (self._actions.for_each if isinstance(actions, Decoded) else self._actions.decode_each)(
            actions
        )
        for index, action in zip(copies.tolist(), taken, strict=True):
            runner = self.runners[index]
            try:
                try:
                    outcomes.append(runner.take(action))
                except (Exception, SystemExit) as error:
                    raise_as_users(runner.name, error)
            except UserCodeError as error:
                reasons[index] = self._give_up(index, error)
        if reasons:
            raise CopiesFailed([*reasons.values()], [*reasons], TimeStep.of(outcomes) if outcomes else None)
        return TimeStep.of(outcomes)

    def call(self, method: str, calls: Calls) -> list[Any]:
        self.make(calls)
        return [self.runners[index].call(method, *arguments) for index, arguments in calls.items()]

    def _give_up(self, index: int, error: UserCodeError) -> str:
        """Closes the copy and returns the reason, unless the error is to end the run."""
        if not self._parameters.env.max_restarts:
            raise error
        env = self.runners.pop(index).env
        close_or_warn(self._close_borrowed if env is self._borrowed and self._close_borrowed else env.close)
        if env is self._borrowed:
            self._borrowed = None
        return str(error)

    def _close_own(self) -> None:
        while self.runners:
            if (env := self.runners.popitem()[1].env) is not self._borrowed:
                close_or_warn(env.close)

    def close(self) -> None:
        self.cleanup.close()
