"""Telling an evaluation's episodes apart, by a checksum of their observations and rewards."""

import zlib

import numpy as np

from coachlite.environments.vector.time_step import TimeStep

_MOST_ACTIONS_KEPT = 100_000
_ROUNDING = 1e-4  # in an agent's actions, which are from -1 to 1


class Checksums:
    """For one evaluation. Each list has an entry for each copy that is still playing."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.running: list[int] = []
        self._actions: dict[int, np.ndarray] = {}  # by a checksum that several copies have had at once

    def begin(self, observations: np.ndarray) -> None:
        self.starts = self.running = [zlib.crc32(row.tobytes()) for row in observations]

    def add(self, step: TimeStep) -> None:
        observations, rewards = step.observation, step.reward
        self.running = [
            zlib.crc32(observations[row].tobytes() + rewards[row].tobytes(), checksum)
            for row, checksum in enumerate(self.running)
        ]

    def keep(self, rows: np.ndarray) -> None:
        self.starts, self.running = ([each[row] for row in rows] for each in (self.starts, self.running))

    def without_rounding_differences(self, actions: np.ndarray) -> np.ndarray:
        """Gives copies that have the same history the same action, where theirs differ only by rounding.

        A matrix product rounds equal rows differently, which would make one episode look like several.
        """
        running, kept = self.running, self._actions
        has_twins = len(set(running)) < len(running)
        if actions.dtype.kind != "f" or not (has_twins or any(checksum in kept for checksum in running)):
            return actions
        firsts: dict[int, np.ndarray] = {}
        rows = zip(running, actions, strict=True)
        wanted = np.array([firsts.setdefault(checksum, kept.get(checksum, own)) for checksum, own in rows])
        if has_twins and len(kept) < _MOST_ACTIONS_KEPT:  # for later rounds, which may have fewer copies
            kept.update((checksum, action.copy()) for checksum, action in firsts.items())
        return np.where(np.abs(actions - wanted) < _ROUNDING, wanted, actions)
