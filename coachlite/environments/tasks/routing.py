"""Visiting places in a good order."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from coachlite.environments.wrapper import StepResult

# Kilometres east and north. The last is the depot.
SITES = np.array(
    [[3, 41], [12, 8], [18, 55], [25, 30], [33, 4], [41, 47], [48, 19], [57, 58], [64, 33], [70, 6], [35, 25]]
)
DEPOT = len(SITES) - 1
KILOMETRES = np.linalg.norm(SITES[:, None] - SITES, axis=-1)


class Courier(gymnasium.Env[Any, Any]):
    """Drive to the day's customers, six of ten, and back to the depot, in the fewest kilometres."""

    observation_space = spaces.Dict(at=spaces.Discrete(len(SITES)), waiting=spaces.MultiBinary(DEPOT))
    action_space = spaces.Discrete(DEPOT)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.at, self.waiting = DEPOT, self.np_random.permutation(DEPOT) < 6
        return {"at": self.at, "waiting": self.waiting.astype(np.int8)}, {"action_mask": self.waiting.copy()}

    def step(self, action: int) -> StepResult:
        self.waiting[action] = False
        is_done = not self.waiting.any()
        driven = KILOMETRES[self.at, action] + is_done * KILOMETRES[action, DEPOT]
        self.at = action
        observation = {"at": self.at, "waiting": self.waiting.astype(np.int8)}
        return observation, -float(driven), is_done, False, {"action_mask": self.waiting.copy()}

    def reference_action(self) -> int:
        """The shortest tour, by dynamic programming (Held and Karp, 1962)."""
        return _shortest(int(self.at), frozenset(np.flatnonzero(self.waiting).tolist()))[1]


@functools.cache
def _shortest(at: int, waiting: frozenset[int]) -> tuple[float, int]:
    """The rest of the tour's length, and its next stop."""
    if not waiting:
        return KILOMETRES[at, DEPOT], DEPOT
    return min((KILOMETRES[at, site] + _shortest(site, waiting - {site})[0], site) for site in waiting)
