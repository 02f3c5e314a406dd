"""Single environments, called one after another."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.rendering.camera import is_watched
from coachlite.environments.rendering.watching import EvaluationViewing, TrainingViewing
from coachlite.environments.runner import Runner, failure, raise_as_users
from coachlite.environments.types import create_copy, evaluation_index
from coachlite.environments.vector.time_step import TimeStep
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError, one_line

log = logging.getLogger(__name__)

Calls = Mapping[int, tuple[Any, ...]]


class Copies(Protocol):
    """In this process or in workers. Results have a row for each of `copies`, which are in rising order."""

    def reset(self, copies: np.ndarray, seeds: np.ndarray, numbers: np.ndarray | None = None) -> TimeStep:
        """`numbers` count a training copy's episodes, for its videos."""

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep: ...

    def call(self, method: str, calls: Calls) -> list[Any]:
        """Calls a `Runner` method of the copies with these indices, each with its arguments."""

    def close(self) -> None: ...


def open_copy(tuning_parameters: TuningParameters, index: int, phase: RunPhase) -> EnvironmentWrapper:
    try:
        return create_copy(tuning_parameters, index, phase)
    except PresetError:
        raise
    except Exception as error:
        raise failure(f"Making copy {index} of the environment", error) from error


def close_or_warn(close: Callable[[], None]) -> None:
    """A simulator that fails to shut down is no reason to lose what was learned in it."""
    try:
        close()
    except Exception as error:
        log.warning("Closing an environment failed with %s", one_line(error))


class LocalCopies:
    """Those in this process. One that is `borrowed` serves as the first, and is left open."""

    def __init__(
        self,
        parameters: TuningParameters,
        indices: Sequence[int],
        borrowed: EnvironmentWrapper | None = None,
        phase: RunPhase = RunPhase.TRAIN,
    ) -> None:
        self.runners: dict[int, Runner] = {}
        self._actions = parameters.spaces.actions
        evaluates = phase is RunPhase.TEST
        first = evaluation_index(parameters) if evaluates else 0
        with contextlib.ExitStack() as cleanup:
            for index in indices:
                env = borrowed
                if env is None or index != 0:
                    env = open_copy(parameters, first + index, phase)
                    cleanup.callback(close_or_warn, env.close)
                name = "The evaluation's environment" if evaluates else f"Environment {index}"
                runner = self.runners[index] = Runner(env, parameters.spaces, name)
                if is_watched(parameters, index, phase):
                    viewing: Any = (
                        EvaluationViewing(env, parameters) if evaluates else TrainingViewing(parameters)
                    )
                    runner.spectators.append(cleanup.enter_context(viewing))
            self.cleanup = cleanup.pop_all()

    def reset(self, copies: np.ndarray, seeds: np.ndarray, numbers: np.ndarray | None = None) -> TimeStep:
        counts = [None] * len(copies) if numbers is None else numbers.tolist()
        calls = zip(copies.tolist(), seeds.tolist(), counts, strict=True)
        return TimeStep.of([self.runners[index].call("reset", *arguments) for index, *arguments in calls])

    def step(self, copies: np.ndarray, actions: np.ndarray) -> TimeStep:
        outcomes = []
        for index, action in zip(copies.tolist(), self._actions.decode_each(actions), strict=True):
            runner = self.runners[index]
            try:
                outcomes.append(runner.take(action))
            except (Exception, SystemExit) as error:
                raise_as_users(runner.name, error)
        return TimeStep.of(outcomes)

    def call(self, method: str, calls: Calls) -> list[Any]:
        return [self.runners[index].call(method, *arguments) for index, arguments in calls.items()]

    def close(self) -> None:
        self.cleanup.close()
