"""Whether an environment follows its seed, from the resets that evaluations make in any case."""

import zlib
from typing import Any

import numpy as np

_MOST_RESETS = 16


class SeedCheck:
    def __init__(self) -> None:
        self._starts: dict[str, int] = {}  # checksums: of the first observations, by that of the seeds
        self._repeated: dict[str, bool] = {}  # at the latest try, since the user may have mended it

    def note(self, seeds: np.ndarray, kwargs: str, observations: np.ndarray) -> None:
        """`kwargs` tells environments apart that were made with different arguments."""
        key, start = (
            f"{zlib.crc32(seeds.tobytes() + kwargs.encode()):08x}",
            zlib.crc32(observations.tobytes()),
        )
        if key in self._starts:
            self._repeated[key] = start == self._starts[key]
        if key in self._starts or len(self._starts) < _MOST_RESETS:
            self._starts[key] = start

    def get_state(self) -> dict[str, Any]:
        return {"starts": self._starts, "repeated": self._repeated}

    def set_state(self, state: dict[str, Any]) -> None:
        self._starts, self._repeated = state["starts"], state["repeated"]
