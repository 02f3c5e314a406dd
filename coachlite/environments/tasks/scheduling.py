"""Queues and jobs: how many servers to run, which job comes next, and where it is done."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from coachlite.environments.wrapper import StepResult


class Autoscaler(gymnasium.Env[Any, Any]):
    """Each minute for a day, choose how many servers to rent, from 1 to 10.

    A new server starts a minute later. The costs are the rent, and charges for queued and dropped bytes.
    """

    # Bytes waiting, bytes that came in the last minute, and servers running.
    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(10, start=1)
    MINUTES = 1440
    THROUGHPUT = 6e9  # bytes a minute for each server
    BUFFER = 2e11  # bytes
    # In euros: for one server for a minute, for one byte queued for a minute, and for one dropped byte.
    RENT, WAITING_COST, DROPPING_COST = 0.004, 5e-13, 1e-11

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
        """Returns enough servers for the current load, plus the bytes that will be queued in a minute."""
        load = 2.2e10 * math.exp(self.log_load)
        waiting = max(self.waiting + load - self.servers * self.THROUGHPUT, 0)
        return min(max(round((load + waiting) / self.THROUGHPUT), 1), 10)


class Dispatch(gymnasium.Env[Any, Any]):
    """Send each job to one of four machines of different speeds. The cost is the job's delay.

    A machine whose queue is full cannot be chosen.
    """

    # The seconds of work queued at each machine, and the number of parts in the new job.
    observation_space = spaces.Box(0, np.inf, (5,))
    action_space = spaces.Discrete(4)
    # In seconds, MEAN_GAP is the mean time between jobs, and FULL is the amount of work that fills a queue.
    JOBS, MEAN_GAP, FULL = 100, 60.0, 1500.0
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
        """Returns the machine at which the job would be done soonest."""
        done = self.work + self.parts * self.SECONDS_PER_PART
        return int(np.where(self.has_room, done, np.inf).argmin())


class Milling(gymnasium.Env[Any, Any]):
    """Send each part to one of four mills, and say how fast to cut. Both tool wear and delay cost money."""

    # Minutes of work at each mill, the cubic centimetres to cut, and the euros for each minute of delay.
    observation_space = spaces.Box(0, np.inf, (6,))
    action_space = spaces.Dict(mill=spaces.Discrete(4), rate=spaces.Box(40, 280, ()))  # cm³ a minute
    PARTS, MEAN_GAP = 100, 5.0  # MEAN_GAP is the mean time between parts, in minutes
    # Each mill's costs, in euros per cm³ cut. WEAR is the cost at a cutting rate of 100 cm³ a minute, and the
    # actual cost grows with the square of the rate.
    HIRE, WEAR = np.array([0.002, 0.006, 0.010, 0.013]), np.array([0.016, 0.007, 0.003, 0.0015])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.parts, self.work = 0, self.np_random.uniform(0, 10, 4)
        return self._next_part(), {}

    def _next_part(self) -> np.ndarray:
        self.work = np.maximum(self.work - self.np_random.exponential(self.MEAN_GAP), 0)
        self.volume, self.urgency = self.np_random.uniform((200, 0.3), (1800, 3.0))
        return np.array([*self.work, self.volume, self.urgency], np.float32)

    def _cutting_cost(self, mill: Any, rate: Any) -> Any:
        return self.volume * (self.HIRE[mill] + self.WEAR[mill] * (rate / 100) ** 2)

    def step(self, action: dict[str, Any]) -> StepResult:
        mill, rate = action["mill"], float(action["rate"])
        self.work[mill] += self.volume / rate
        cost = self._cutting_cost(mill, rate) + self.urgency * self.work[mill]
        self.parts += 1
        return self._next_part(), -float(cost), False, self.parts == self.PARTS, {}

    def reference_action(self) -> dict[str, Any]:
        """Returns the mill and the rate at which this part costs least. Planning ahead gains nothing."""
        rates = np.clip(100 * (self.urgency / (200 * self.WEAR)) ** (1 / 3), 40, 280)
        costs = self._cutting_cost(slice(None), rates) + self.urgency * (self.work + self.volume / rates)
        mill = int(costs.argmin())
        return {"mill": mill, "rate": np.array(rates[mill], np.float32)}


class PaintShop(gymnasium.Env[Any, Any]):
    """Choose the next job for a paint booth, while new jobs arrive.

    Late jobs cost money, and a change of colour takes time. A day begins with `jobs` jobs, and the queue
    never grows beyond that. The task needs `env.action_selects: jobs`.
    """

    COLOURS, CLEANING, CHANCE_OF_ARRIVAL = 3, 20.0, 0.5  # cleaning is in minutes
    _job = spaces.Dict(
        colour=spaces.Discrete(COLOURS),
        minutes=spaces.Box(0, np.inf, ()),
        due=spaces.Box(0, np.inf, ()),  # minutes until it is due, or 0 once it is late
        penalty=spaces.Box(0, np.inf, ()),  # euros for each minute that it is late
    )
    observation_space = spaces.Dict(colour=spaces.Discrete(COLOURS), jobs=spaces.Sequence(_job, stack=True))
    action_space: spaces.Discrete[Any] = spaces.Discrete(10)
    action_selects = "jobs"

    def __init__(self, jobs: int = 10) -> None:
        self.action_space = spaces.Discrete(jobs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.colour, self.jobs = int(self.np_random.integers(self.COLOURS)), self._drawn(self.action_space.n)
        return self._observation(), {}

    def _drawn(self, count: Any) -> np.ndarray:
        """Draws `count` jobs, each a row of colour, minutes, due time and penalty."""
        jobs = self.np_random.uniform((0, 5, 20, 0.5), (self.COLOURS, 60, 360, 5), (count, 4))
        jobs[:, 0] //= 1
        return jobs

    def _observation(self) -> dict[str, Any]:
        colour, minutes, due, penalty = self.jobs.T.astype(np.float32)
        jobs = {"colour": colour.astype(np.int64), "minutes": minutes, "due": due, "penalty": penalty}
        return {"colour": self.colour, "jobs": jobs}

    def step(self, action: int) -> StepResult:
        colour, minutes = self.jobs[action, :2]
        minutes += self.CLEANING * (colour != self.colour)
        # Each waiting job is charged for the minutes of this step in which it is overdue.
        cost = self.jobs[:, 3] @ np.maximum(minutes - self.jobs[:, 2], 0)
        self.colour, self.jobs = int(colour), np.delete(self.jobs, action, 0)
        self.jobs[:, 2] = np.maximum(self.jobs[:, 2] - minutes, 0)
        if self.np_random.random() < self.CHANCE_OF_ARRIVAL:
            self.jobs = np.concatenate([self.jobs, self._drawn(1)])
        return self._observation(), -float(cost), not len(self.jobs), False, {}

    def reference_action(self) -> int:
        """Chooses a job by the rule "apparent tardiness cost with setups" (Lee, Bhaskaran and Pinedo, 1997).

        The rule's parameters are tuned for this task.
        """
        colour, minutes, due, penalty = self.jobs.T
        slack = np.maximum(due - minutes, 0) / (2 * minutes.mean())
        return int((np.log(penalty / minutes) - slack - (colour != self.colour)).argmax())
