"""A worker's share of the environments, whether it is a process here or an actor elsewhere."""

from typing import Any, NamedTuple

from coachlite.config.sections import TuningParameters
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.seeds import derive_seed, seed_globals


class Share(NamedTuple):
    parameters: TuningParameters
    indices: list[int]
    phase: RunPhase


class Host:
    def __init__(self, share: Share) -> None:
        self._share = share
        self._copies: LocalCopies | None = None
        seed_globals(derive_seed(share.parameters.seed, "worker", share.indices[0]))

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """The environments are made at the first call, so that a failure has someone to go to."""
        parameters, indices, phase = self._share
        try:
            self._copies = self._copies or LocalCopies(parameters, indices, phase=phase)
            return getattr(self._copies, method)(*arguments)
        except (PresetError, UserCodeError) as error:
            return error

    def close(self) -> None:
        if self._copies:
            self._copies.close()
