"""Bringing an environment back to where a checkpoint left it, without pickling it."""

import struct
import zlib
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from coachlite.environments.runner import Outcome
from coachlite.environments.vector.copies import EnvironmentBatch

MAX_REPLAYED_STEPS = 100_000
# One episode can replay well by luck in a simulator that carries state across resets, so a few
# earlier ones must replay too before a resume counts as exact.
EARLIER_EPISODES, EARLIER_STEPS = 4, 10_000

_SCALARS = struct.Struct("d??")


def fingerprint(outcome: Outcome, so_far: int = 0) -> int:
    so_far = zlib.crc32(outcome.observation.tobytes(), so_far)
    return zlib.crc32(_SCALARS.pack(outcome.reward, outcome.terminated, outcome.truncated), so_far)


@dataclass
class EpisodeLog:
    """All that was done to an environment in one episode, and a checksum of all that it answered."""

    seed: int
    checksum: int
    attributes: dict[str, Any]  # as set when the episode began
    changes: list[tuple[int, str, Any]] = field(default_factory=list)  # before which action, and what
    actions: list[np.ndarray] = field(default_factory=list)
    length: int = 0
    total_reward: float = 0.0
    over: bool = False

    def add(self, action: np.ndarray, outcome: Outcome) -> None:
        self.length += 1
        self.total_reward += outcome.reward
        self.over = outcome.terminated or outcome.truncated
        if self.length <= MAX_REPLAYED_STEPS:
            self.actions.append(action)
            self.checksum = fingerprint(outcome, self.checksum)
        else:
            self.actions.clear()
            self.changes.clear()

    def replays_in(self, batch: EnvironmentBatch, index: int) -> bool:
        (outcome,) = batch.call("reset", {index: (self.seed,)})
        checksum, changes = fingerprint(outcome), deque(self.changes)
        for position, action in enumerate(self.actions):
            if outcome.terminated or outcome.truncated or not _allows(outcome.action_mask, action):
                return False
            while changes and changes[0][0] == position:
                batch.call("set_attribute", {index: changes.popleft()[1:]})
            (outcome,) = batch.call("step", {index: (action,)})
            checksum = fingerprint(outcome, checksum)
        for change in changes:
            batch.call("set_attribute", {index: change[1:]})
        return checksum == self.checksum


def _allows(mask: np.ndarray | None, action: np.ndarray) -> bool:
    return mask is None or action.ndim > 0 or bool(mask[action])


class History:
    """One environment's current episode, and the few before it."""

    def __init__(self) -> None:
        self.episodes_begun = 0
        self.logs: deque[EpisodeLog] = deque(maxlen=EARLIER_EPISODES + 1)

    def begin(self, seed: int, outcome: Outcome, attributes: dict[str, Any]) -> None:
        self.episodes_begun += 1
        while len(self.logs) > 1 and sum(log.length for log in self.logs) > EARLIER_STEPS:
            self.logs.popleft()
        if self.logs and self.logs[-1].length > MAX_REPLAYED_STEPS:
            self.logs.clear()
        self.logs.append(EpisodeLog(seed, fingerprint(outcome), dict(attributes)))

    def note_change(self, name: str, value: Any) -> None:
        if self.logs:
            self.logs[-1].changes.append((self.logs[-1].length, name, value))

    @property
    def in_episode(self) -> bool:
        return bool(self.logs) and not self.logs[-1].over

    def replays_in(self, batch: EnvironmentBatch, index: int) -> bool:
        for name, value in self.logs[0].attributes.items():
            batch.call("set_attribute", {index: (name, value)})
        return all(log.replays_in(batch, index) for log in self.logs)

    def get_state(self) -> dict[str, Any]:
        logs = [vars(log) | {"actions": np.array(log.actions)} for log in self.logs]
        return {"episodes_begun": self.episodes_begun, "logs": logs}

    def set_state(self, state: dict[str, Any]) -> None:
        self.episodes_begun = state["episodes_begun"]
        self.logs.clear()
        self.logs.extend(EpisodeLog(**log | {"actions": list(log["actions"])}) for log in state["logs"])
