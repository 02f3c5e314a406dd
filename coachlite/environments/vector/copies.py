"""Copies of a single environment in this process, called one after another."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from coachlite.environments.factory import EnvFactory
from coachlite.environments.games.runner import runner_for
from coachlite.environments.rendering.watching import EvaluationViewing, TrainingViewing
from coachlite.environments.runner import Observer, Runner, failure, raise_as_users
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.vector.time_step import CopiesFailed, TimeStep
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
    """Copies of an environment, in this process or in workers.

    The `copies` argument of a method holds sorted indices, and the result has a row for each index.

    If `env.max_restarts` is set, a failed step or reset raises `CopiesFailed`. So does any call during which
    a worker dies or times out.
    """

    def reset(self, copies: np.ndarray, seeds: np.ndarray, numbers: np.ndarray | None = None) -> TimeStep:
        """Resets the environments with the indices `copies`.

        In training, `numbers` are the new episodes' numbers, which decide when a video is recorded.
        """

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep: ...

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Calls a `Runner` method in several environments. `calls` maps each one's index to its arguments."""

    def close(self) -> None: ...


@watched
def _create(factory: EnvFactory, index: int, phase: RunPhase) -> EnvironmentWrapper:
    try:
        return factory.create(index, phase)
    except PresetError:
        raise
    except Exception as error:
        message = str(failure(f"Making copy {index} of the environment", error))
        if index and not isinstance(error, TypeError | ValueError):
            # If a copy other than the first fails, the simulator may limit how many can be open, so add that
            # hint. A TypeError or ValueError suggests a bad argument instead.
            message = message.replace(":\n", _IF_LIMITED, 1)
        raise UserCodeError(message) from error


@watched
def close_or_warn(close: Callable[[], None]) -> None:
    """Calls `close`, and only warns if it raises, so that a failed shutdown does not fail the run."""
    try:
        close()
    except Exception as error:
        log.warning("Closing an environment failed with %s", one_line(error))


class Borrowed(NamedTuple):
    """The agent's own environment, if it has one, and a function that makes the agent close it."""

    env: EnvironmentWrapper | None = None
    close: Callable[[], None] = lambda: None


class LocalCopies:
    """Copies of an environment that run in this process.

    If `borrowed` holds an existing environment, that one serves as copy 0. This class closes it only if it
    fails.
    """

    def __init__(
        self,
        factory: EnvFactory,
        indices: Sequence[int],
        phase: RunPhase = RunPhase.TRAIN,
        borrowed: Borrowed | None = None,
    ) -> None:
        self.runners: dict[int, Runner] = {}
        self._factory, self._phase, self._borrowed = factory, phase, borrowed or Borrowed()
        self._actions = factory.spaces.actions
        # Keyed by environment index. The observers are kept when their environment is restarted.
        self._observers: dict[int, list[Observer]] = {}
        with contextlib.ExitStack() as self.cleanup:
            self.cleanup.callback(self._close_own)
            self.make(indices)
            self.cleanup = self.cleanup.pop_all()

    def make(self, indices: Iterable[int]) -> None:
        """Creates the environments with these indices, unless they are already open."""
        for index in indices:
            if index not in self.runners:
                try:
                    self.runners[index] = self._open(index)
                except UserCodeError as error:
                    if index not in self._observers:  # an environment that never worked is not restarted
                        raise
                    raise CopiesFailed([str(error)], [index]) from error

    def _open(self, index: int) -> Runner:
        factory, evaluates = self._factory, self._phase is RunPhase.TEST
        with contextlib.ExitStack() as on_failure:
            env = self._borrowed.env
            if env is None or index != 0:
                env = _create(factory, index + (factory.evaluation_index if evaluates else 0), self._phase)
                on_failure.callback(close_or_warn, env.close)
            name = "The evaluation's environment" if evaluates else f"Environment {index}"
            spaces = factory.spaces.growing() if evaluates else factory.spaces
            runner = runner_for(env, spaces, name, trains=not evaluates)
            if index not in self._observers and factory.is_watched(index, self._phase):
                display = factory.display
                viewing: Any = (
                    EvaluationViewing(env, display) if evaluates else TrainingViewing(display, factory.seed)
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
        split = self._actions.for_each if isinstance(actions, Decoded) else self._actions.decode_each
        for index, action in zip(copies.tolist(), split(actions), strict=True):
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
        """Closes a failed environment, and returns the error's text.

        If `env.max_restarts` is 0, raises the error instead.
        """
        if not self._factory.settings.max_restarts:
            raise error
        env = self.runners.pop(index).env
        if env is self._borrowed.env:
            close_or_warn(self._borrowed.close)
            self._borrowed = Borrowed()
        else:
            close_or_warn(env.close)
        return str(error)

    def _close_own(self) -> None:
        while self.runners:
            if (env := self.runners.popitem()[1].env) is not self._borrowed.env:
                close_or_warn(env.close)

    def close(self) -> None:
        self.cleanup.close()
