"""Where in their episodes the copies begin to train, and which steps of an episode training has met."""

from typing import Any

import numpy as np


class Starts:
    """A copy's age is the number of steps of its current episode, with any that were skipped."""

    def __init__(self, num_envs: int) -> None:
        self.episode_steps = 0  # over which the starts are spread, or 0 if they are not
        self.to_skip = np.zeros(num_envs, np.int64)
        self.skipped = np.zeros(num_envs, np.int64)  # of each copy's current episode
        self._longest: float = 0  # of the past episodes that were trained on from their first step
        self._stretches: list[list[int]] = []  # of the other past episodes: from which age, and to which

    def end(self, copies: np.ndarray, ages: np.ndarray) -> None:
        """These copies' episodes are over, at these ages."""
        if self.episode_steps:
            skipped, self.skipped[copies], self.to_skip[copies] = self.skipped[copies], 0, 0
            self._stretches += np.column_stack([skipped, ages])[skipped > 0].tolist()
            ages = ages[skipped == 0]
        self._longest = max(self._longest, int(ages.max(initial=0)))

    def steps_met(self, ages: np.ndarray, length: int) -> int:
        """How many of an episode's first `length` steps some copy has trained on."""
        is_met = np.arange(length) < self._longest
        for start, stop in [*self._stretches, *zip(self.skipped, ages, strict=True)]:
            is_met[start:stop] = True
        return int(is_met.sum())

    def get_state(self) -> dict[str, Any]:
        return {
            "episode_steps": self.episode_steps,
            "to_skip": self.to_skip.copy(),
            "skipped": self.skipped.copy(),
            "longest": self._longest,
            "stretches": np.array(self._stretches, np.int64),
        }

    def set_state(self, state: dict[str, Any] | None) -> None:
        if state is None:  # an older run kept no count, so nothing is known to be unmet
            self._longest = np.iinfo(np.int64).max
            return
        self.episode_steps, self._longest = state["episode_steps"], state["longest"]
        self.to_skip, self.skipped = state["to_skip"], state["skipped"]
        self._stretches = state["stretches"].tolist()
