"""Keeping queues short."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from coachlite.environments.wrapper import StepResult


class Autoscaler(gymnasium.Env[Any, Any]):
    """Rent 1 to 10 servers each minute of a day. They start a minute later, and waiting bytes cost too."""

    # Bytes waiting, bytes that came in the last minute, and servers running.
    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(10, start=1)
    MINUTES, THROUGHPUT, BUFFER = 1440, 6e9, 2e11  # bytes, the second for a server in a minute
    RENT, WAITING_COST, DROPPING_COST = 0.004, 5e-13, 1e-11  # euros for a server, and for a byte

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.minute, self.waiting, self.servers, self.log_load = 0, 0.0, 4, self.np_random.normal(0, 0.4)
        return np.array([0, 2.2e10 * math.exp(self.log_load), self.servers], np.float32), {}

    def step(self, action: int) -> StepResult:
        self.log_load = min(0.95 * self.log_load + self.np_random.normal(0, 0.13), 1.0)
        arrived = 2.2e10 * math.exp(self.log_load)
        queued = max(self.waiting + arrived - self.servers * self.THROUGHPUT, 0)
        self.waiting, self.servers = min(queued, self.BUFFER), action
        cost = (
            self.RENT * action
            + self.WAITING_COST * self.waiting
            + self.DROPPING_COST * (queued - self.waiting)
        )
        self.minute += 1
        observation = np.array([self.waiting, arrived, self.servers], np.float32)
        return observation, -cost, False, self.minute == self.MINUTES, {}

    def reference_action(self) -> int:
        """Enough for the present load, and for what will still be waiting when they start."""
        load = 2.2e10 * math.exp(self.log_load)
        waiting = max(self.waiting + load - self.servers * self.THROUGHPUT, 0)
        return min(max(round((load + waiting) / self.THROUGHPUT), 1), 10)


class Dispatch(gymnasium.Env[Any, Any]):
    """Send each job to one of four unequal machines, unless its queue is full. Every second's delay costs."""

    observation_space = spaces.Box(0, np.inf, (5,))  # seconds of work at each machine, and the job's parts
    action_space = spaces.Discrete(4)
    JOBS, MEAN_GAP, FULL = 100, 60.0, 1500.0  # the last two in seconds
    SECONDS_PER_PART = np.array([0.4, 0.8, 1.2, 2.0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.jobs, self.work = 0, self.np_random.uniform(0, 200, 4)
        return self._next_job()

    def _next_job(self) -> tuple[np.ndarray, dict[str, Any]]:
        self.work = np.maximum(self.work - self.np_random.exponential(self.MEAN_GAP), 0)
        self.parts = self.np_random.uniform(20, 420)
        self.has_room = self.work <= max(self.FULL, self.work.min())
        return np.array([*self.work, self.parts], np.float32), {"action_mask": self.has_room}

    def step(self, action: int) -> StepResult:
        self.work[action] += self.parts * self.SECONDS_PER_PART[action]
        delay = float(self.work[action])
        self.jobs += 1
        observation, info = self._next_job()
        return observation, -delay, False, self.jobs == self.JOBS, info

    def reference_action(self) -> int:
        """The machine at which the job would be done soonest."""
        done = self.work + self.parts * self.SECONDS_PER_PART
        return int(np.where(self.has_room, done, np.inf).argmin())
