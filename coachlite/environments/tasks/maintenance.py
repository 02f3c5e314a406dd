"""Replacing parts before they fail."""

import functools
import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from coachlite.environments.wrapper import StepResult


class Bearing(gymnasium.Env[Any, Any]):
    """Each week, run on (0) or replace a wearing bearing (1). Most weeks cost nothing, and a failure much."""

    observation_space = spaces.Box(0, np.inf, (2,))  # the wear in metres, and the crew's quote in euros
    action_space = spaces.Discrete(2)
    WEEKS, MEAN_WEAR, FAILURE_COST = 260, 1e-5, 60_000.0
    QUOTES = 4000.0, 7000.0, 10_000.0
    _WEARS = np.arange(600) * 1e-6

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.week, self.wear = 0, self.np_random.uniform(0, 1e-4)
        return self._observation(), {}

    def _observation(self) -> np.ndarray:
        self.quote = int(3 * self.np_random.random())
        return np.array([self.wear, self.QUOTES[self.quote]], np.float32)

    @staticmethod
    def _chance_of_failure(wear: Any) -> Any:
        return (wear / 3.5e-4) ** 6

    def step(self, action: int) -> StepResult:
        cost, luck = 0.0, self.np_random.random()
        if action:
            cost, self.wear = self.QUOTES[self.quote], 0.0
        if luck < self._chance_of_failure(self.wear):
            cost, self.wear = self.FAILURE_COST, 0.0
        self.wear += self.np_random.uniform(0, 2 * self.MEAN_WEAR)
        self.week += 1
        return self._observation(), -cost, False, self.week == self.WEEKS, {}

    def reference_action(self) -> int:
        """Optimal in the long run: a limit on wear for each quote, by value iteration."""
        return int(self.wear >= self._limits()[self.quote])

    @classmethod
    @functools.cache
    def _limits(cls) -> np.ndarray:
        fails, to_go = np.minimum(cls._chance_of_failure(cls._WEARS), 1), np.zeros(len(cls._WEARS))
        later = np.minimum(np.arange(len(to_go))[:, None] + np.arange(21), len(to_go) - 1)
        for _ in range(500):
            worn = to_go[later].mean(1)
            running = fails * (cls.FAILURE_COST + worn[0]) + (1 - fails) * worn
            replacing = np.array(cls.QUOTES)[:, None] + worn[0]
            to_go = np.minimum(running, replacing).mean(0)
        return cls._WEARS[(replacing < running).argmax(1)]


class Gearbox(gymnasium.Env[Any, Any]):
    """Each day, run on (0) or overhaul (1). A crack is hidden, and shows only as a little more vibration."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))  # millimetres a second
    action_space = spaces.Discrete(2)
    DAYS, CHANCE_OF_CRACK = 200, 0.03
    SOUND, CRACKED, NOISE = 2.8, 3.6, 0.6  # vibration
    SCRAP_COST, OVERHAUL_COST = 900.0, 2500.0  # euros, the first for each day with a crack

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.is_cracked, self.belief = 0, False, 0.0
        return self._observation(), {}

    def _observation(self) -> np.ndarray:
        self.is_cracked |= self.np_random.random() < self.CHANCE_OF_CRACK
        vibration = self.np_random.normal(self.CRACKED if self.is_cracked else self.SOUND, self.NOISE)
        # What Bayes's rule makes of the readings since the last overhaul. Only the reference uses it.
        prior = self.belief + (1 - self.belief) * self.CHANCE_OF_CRACK
        evidence = ((vibration - self.SOUND) ** 2 - (vibration - self.CRACKED) ** 2) / (2 * self.NOISE**2)
        self.belief = prior / (prior + (1 - prior) * math.exp(-evidence))
        return np.array([vibration], np.float32)

    def step(self, action: int) -> StepResult:
        if action:
            self.is_cracked, self.belief = False, 0.0
        cost = self.OVERHAUL_COST * action + self.SCRAP_COST * self.is_cracked
        self.day += 1
        return self._observation(), -float(cost), False, self.day == self.DAYS, {}

    def reference_action(self) -> int:
        """A limit on the chance of a crack, which is the form of the optimal policy."""
        return int(self.belief > 0.5)
