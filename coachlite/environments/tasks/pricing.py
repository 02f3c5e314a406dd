"""Selling a fixed stock before a deadline."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from coachlite.environments.wrapper import StepResult


class Tickets(gymnasium.Env[Any, Any]):
    """Price a flight's remaining seats on each of its last 14 days. Late buyers will pay more."""

    observation_space = spaces.Box(0, np.inf, (2,))  # seats and days left
    action_space = spaces.Discrete(8)
    FARES = np.array([49, 69, 99, 129, 169, 219, 289, 379])  # euros
    DAYS, MOST_SEATS, VISITORS = 14, 120, 24  # the last in a day

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.seats, self.days_left = int(self.np_random.integers(10, self.MOST_SEATS + 1)), self.DAYS
        return np.array([self.seats, self.days_left], np.float32), {}

    @classmethod
    def _chance_to_buy(cls, fare: Any, days_left: int) -> Any:
        typical_limit = 70 + 150 * (1 - days_left / cls.DAYS) ** 2
        return 2.0 ** -((fare / typical_limit) ** 2)

    def step(self, action: int) -> StepResult:
        fare = float(self.FARES[action])
        buyers = self.np_random.random(self.VISITORS) < self._chance_to_buy(fare, self.days_left)
        sold = min(int(np.count_nonzero(buyers)), self.seats)
        self.seats, self.days_left = self.seats - sold, self.days_left - 1
        is_over = 0 in (self.seats, self.days_left)
        return np.array([self.seats, self.days_left], np.float32), fare * sold, is_over, False, {}

    def reference_action(self) -> int:
        """Optimal, by dynamic programming."""
        return int(self._best_fares()[self.days_left][self.seats])

    @classmethod
    @functools.cache
    def _best_fares(cls) -> dict[int, np.ndarray]:
        from scipy.stats import binom

        seats, buyers = np.arange(cls.MOST_SEATS + 1)[:, None], np.arange(cls.VISITORS + 1)
        sold, value, best = np.minimum(buyers, seats), np.zeros(len(seats)), {}
        for days_left in range(1, cls.DAYS + 1):
            chance = binom.pmf(buyers[:, None], cls.VISITORS, cls._chance_to_buy(cls.FARES, days_left))
            values = cls.FARES * (sold @ chance) + value[seats - sold] @ chance
            value, best[days_left] = values.max(1), values.argmax(1)
        return best
