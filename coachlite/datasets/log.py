"""Episodes as their source holds them, in the environment's own terms."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError
from coachlite.memories.minibatches import Columns
from coachlite.system.resources import shortage, spare_memory


def value_count(observations: Observations) -> int:
    """How many values a log has for the ordinary parts."""
    return sum(math.prod(part["shape"]) for part in observations.ordinary)


def require_room(steps: int, observations: Observations) -> None:
    """Before reading. Each observation is held as it was read, as its step's, and as the last step's next."""
    values = value_count(observations) + observations.max_items * observations.slot_size
    needed = 3 * steps * values * observations.dtype().itemsize
    if needed > (spare := spare_memory()):
        raise PresetError(f"its {steps:,} steps need {shortage(needed, spare)}")


@dataclass(frozen=True)
class Log:
    """A row for each observation, episode after episode.

    `fields` holds `observation` and `action`, as [row, component], and `reward` and `terminated`. It may hold
    `action_probability`, `action_mask` and `measurements`. An episode's last row may be only an observation.
    """

    name: str
    fields: Columns
    episode_start: np.ndarray
    is_step: np.ndarray
    place: Callable[[int, str, int], str]  # where a row's field, and a component of it, stand in the source
    observations: Observations | None = None  # the spaces, where the source declares them
    actions: Actions | None = None
    layout: str = ""  # for the user: what was read from where
    added_rows: int = 0  # final observations that have no row of their own in the source
    observation_columns: tuple[str, ...] = ()  # where only the file's order told which is which

    def require(self, field: str, valid: np.ndarray, expected: Callable[[int], str]) -> None:
        """Refuses the first value of the field that is not valid. `expected` is given its component."""
        valid = valid.reshape(len(valid), -1)
        if field in ("action", "reward", "action_probability"):
            valid = valid | ~self.is_step[:, None]
        if not valid.all():
            row, component = divmod(int(valid.argmin()), valid.shape[1])
            value = np.ravel(self.fields[field][row])[component]
            raise PresetError(
                f"{self.place(row, field, component)}: expected {expected(component)}, not {value:g}."
            )

    def checksum(self) -> str:
        """Of the values and not of their spelling, so that saving a file again does not change it."""
        digest = hashlib.sha256()
        for name, values in sorted(
            (self.fields | {"start": self.episode_start, "step": self.is_step}).items()
        ):
            digest.update(f"{name}{values.shape}".encode())
            # Adding zero makes -0.0 into 0.0.
            digest.update(np.ascontiguousarray(values + 0 if values.dtype.kind == "f" else values).data)
        return digest.hexdigest()
