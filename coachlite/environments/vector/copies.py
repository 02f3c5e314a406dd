"""Several environments that are called together."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from coachlite.config.sections import TuningParameters
from coachlite.environments.rendering.camera import is_watched
from coachlite.environments.rendering.watching import TrainingViewing
from coachlite.environments.runner import Runner, failure
from coachlite.environments.types import create_copy
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.errors import PresetError, one_line

log = logging.getLogger(__name__)

Calls = Mapping[int, tuple[Any, ...]]


class EnvironmentBatch(Protocol):
    def call(self, method: str, calls: Calls) -> list[Any]:
        """Calls a `Runner` method of the environments with these indices, each with its arguments."""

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


class LocalBatch:
    """Environments in this process. One that is `borrowed` serves as the first, and is left open."""

    def __init__(
        self,
        tuning_parameters: TuningParameters,
        indices: Iterable[int],
        borrowed: EnvironmentWrapper | None = None,
    ) -> None:
        self._owned: list[EnvironmentWrapper] = []
        self._runners: dict[int, Runner] = {}
        self._viewing = TrainingViewing(tuning_parameters)
        try:
            for index in indices:
                env = borrowed
                if env is None or index != 0:
                    env = open_copy(tuning_parameters, index, RunPhase.TRAIN)
                    self._owned.append(env)
                self._runners[index] = Runner(env, tuning_parameters.spaces, f"Environment {index}")
                if is_watched(tuning_parameters, index, RunPhase.TRAIN):
                    self._runners[index].spectators.append(self._viewing)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, calls: Calls) -> list[Any]:
        return [self._runners[index].call(method, *arguments) for index, arguments in calls.items()]

    def close(self) -> None:
        self._viewing.close()
        while self._owned:
            close_or_warn(self._owned.pop().close)
