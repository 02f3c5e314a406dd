"""A worker's share of the environments, whether it is a process here or an actor elsewhere."""

from typing import Any

from coachlite.config.sections import TuningParameters
from coachlite.environments.vector.copies import Calls, LocalBatch
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.seeds import derive_seed, seed_globals


class Host:
    def __init__(self, tuning_parameters: TuningParameters, indices: list[int]) -> None:
        self._tuning_parameters, self._indices = tuning_parameters, indices
        self._batch: LocalBatch | None = None
        seed_globals(derive_seed(tuning_parameters.seed, "worker", indices[0]))

    def answer(self, method: str, calls: Calls) -> list[Any] | Exception:
        """The environments are made at the first call, so that a failure has someone to go to."""
        try:
            self._batch = self._batch or LocalBatch(self._tuning_parameters, self._indices)
            return self._batch.call(method, calls)
        except (PresetError, UserCodeError) as error:
            return error

    def close(self) -> None:
        if self._batch:
            self._batch.close()
