"""A worker's share of the environments, whether it is a process here or an actor elsewhere."""

from collections.abc import Callable
from typing import Any, NamedTuple

from coachlite.config.sections import TuningParameters
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.restarts import CopiesFailed
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.seeds import derive_seed, seed_globals


class Share(NamedTuple):
    parameters: TuningParameters
    indices: list[int]
    phase: RunPhase
    restarts: int = 0  # so that a new worker does not draw what the last one drew

    @property
    def name(self) -> str:
        if self.phase is RunPhase.TEST:
            return "the evaluation's environment"
        return f"environment {', '.join(map(str, self.indices))}"


class WorkerLost(UserCodeError):
    """It died, or did not answer in time."""


class Host:
    def __init__(self, share: Share) -> None:
        self._share = share
        self._copies: LocalCopies | None = None
        restarts = [share.restarts] if share.restarts else []
        seed_globals(derive_seed(share.parameters.seed, "worker", share.indices[0], *restarts))

    def answer(self, method: str | Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """`method` is one of `LocalCopies`, or a function of the parameters that makes its own copies.

        The environments are made at the first call, so that a failure has someone to go to.
        """
        parameters, indices, phase, _ = self._share
        try:
            if callable(method):
                return method(parameters, *arguments)
            self._copies = self._copies or LocalCopies(parameters, indices, phase=phase)
            return getattr(self._copies, method)(*arguments)
        except UserCodeError as error:
            is_down = self._copies is None and parameters.env.max_restarts
            return CopiesFailed([str(error)], indices) if is_down else error
        except PresetError as error:
            return error

    def close(self) -> None:
        if self._copies:
            self._copies.close()
