"""Storing energy, and selling it when it is dear."""

import functools
import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from coachlite.environments.wrapper import StepResult


def _chances(grid: np.ndarray, persistence: float, deviation: float) -> np.ndarray:
    """How an autoregressive process moves between the grid's points, as [from, to]."""
    density = np.exp(-0.5 * ((grid - persistence * grid[:, None]) / deviation) ** 2)
    return density / density.sum(1, keepdims=True)


class Battery(gymnasium.Env[Any, Any]):
    """Trade 8 MWh of storage by the hour for a week, at up to 2 MW. Positive power sells."""

    # The charge in kWh, the price in euros a MWh, and the hour as a sine and a cosine.
    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-2000, 2000, (1,))  # kW
    HOURS, CAPACITY, EFFICIENCY = 168, 8000, 0.94  # each way
    USUAL_PRICE = tuple(90 - 35 * math.cos(math.tau * (hour - 4) / 24) for hour in range(24))
    PERSISTENCE, SURPRISE = 0.8, 14.0  # of the price's distance from the usual
    _PREMIUMS = np.linspace(-90, 90, 61)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hour, self.charge, self.premium = 0, self.np_random.uniform(0, self.CAPACITY), 0.0
        return self._observation(), {}

    def _observation(self) -> np.ndarray:
        angle, self.price = math.tau * self.hour / 24, self.USUAL_PRICE[self.hour % 24] + self.premium
        return np.array([self.charge, self.price, math.sin(angle), math.cos(angle)], np.float32)

    def step(self, action: np.ndarray) -> StepResult:
        drawn = min(max(float(action[0]), self.charge - self.CAPACITY), self.charge)
        self.charge -= drawn
        euros = self.price / 1000 * min(drawn * self.EFFICIENCY, drawn / self.EFFICIENCY)
        self.premium = self.PERSISTENCE * self.premium + self.np_random.normal(0, self.SURPRISE)
        self.hour += 1
        return self._observation(), euros, False, self.hour == self.HOURS, {}

    def reference_action(self) -> np.ndarray:
        """Optimal in the long run, by value iteration on a grid."""
        premium = np.abs(self._PREMIUMS - self.premium).argmin()
        return np.array([self._best_power()[self.hour % 24, premium, round(self.charge / 250)]], np.float32)

    @classmethod
    @functools.cache
    def _best_power(cls) -> np.ndarray:
        levels, moves = np.arange(cls.CAPACITY // 250 + 1)[:, None], np.arange(-8, 9)
        after = np.clip(levels - moves, 0, levels[-1])
        drawn = 250 * (levels - after)
        sold = np.minimum(drawn * cls.EFFICIENCY, drawn / cls.EFFICIENCY) / 1000
        chances = _chances(cls._PREMIUMS, cls.PERSISTENCE, cls.SURPRISE)
        value, best = np.zeros((len(chances), len(levels))), np.zeros((24, len(chances), len(levels)))
        for hour in reversed(range(cls.HOURS)):
            prices = cls.USUAL_PRICE[hour % 24] + cls._PREMIUMS
            values = prices[:, None, None] * sold + (chances @ value)[:, after]
            value, best[hour % 24] = values.max(-1), 250 * moves[values.argmax(-1)]
        return best


class Reservoir(gymnasium.Env[Any, Any]):
    """Run up to four turbines each day for two years. A fuller lake gives more power, until it spills."""

    # The lake in cubic metres, the river in cubic metres a second, and the price in euros a kWh.
    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(5)
    DAYS, CAPACITY, TURBINE = 730, 4e7, 2e6  # cubic metres, the last in a day
    PERSISTENCE, SURPRISE = 0.7, 0.25  # of the price's logarithm
    _LOG_PRICES = np.linspace(-1.4, 1.4, 41)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.volume, self.log_price = 0, self.np_random.uniform(0.3, 0.9) * self.CAPACITY, 0.0
        return self._observation(), {}

    def _observation(self) -> np.ndarray:
        self.inflow = self.np_random.uniform(1e6, 5e6)
        return np.array([self.volume, self.inflow / 86_400, 0.08 * math.exp(self.log_price)], np.float32)

    @classmethod
    def _euros(cls, volume: Any, released: Any, log_price: Any) -> Any:
        head = 60 + 20 * volume / cls.CAPACITY  # metres
        return 0.08 * math.e**log_price * 0.0024 * head * released

    def step(self, action: int) -> StepResult:
        released = min(action * self.TURBINE, self.volume + self.inflow)
        euros = self._euros(self.volume, released, self.log_price)
        self.volume = min(self.volume + self.inflow - released, self.CAPACITY)
        self.log_price = self.PERSISTENCE * self.log_price + self.np_random.normal(0, self.SURPRISE)
        self.day += 1
        return self._observation(), euros, False, self.day == self.DAYS, {}

    def reference_action(self) -> int:
        """Optimal in the long run, by value iteration on a grid."""
        price = np.abs(self._LOG_PRICES - self.log_price).argmin()
        return int(self._best_turbines()[price, round(self.volume / 1e6), int(self.inflow / 1e6) - 1])

    @classmethod
    @functools.cache
    def _best_turbines(cls) -> np.ndarray:
        volume = np.arange(0, cls.CAPACITY + 1, 1e6)[:, None, None]
        water = volume + np.array([1e6, 2e6, 4e6, 5e6])[:, None]
        released = np.minimum(np.arange(5) * cls.TURBINE, water)
        after = (np.minimum(water - released, cls.CAPACITY) / 1e6).astype(int)
        euros = cls._euros(volume, released, cls._LOG_PRICES[:, None, None, None])
        chances = _chances(cls._LOG_PRICES, cls.PERSISTENCE, cls.SURPRISE)
        value = np.zeros((len(chances), len(volume)))
        for _ in range(200):
            values = euros + (chances @ value)[:, after]
            value = values.max(-1).mean(-1)
        return values.argmax(-1)
