"""Running chemical plant."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from coachlite.environments.wrapper import StepResult


class Reactor(gymnasium.Env[Any, Any]):
    """Hold a stirred tank's concentration at a changing set point, by the temperature of its jacket."""

    # The concentration and its set point in mol a litre, the tank in kelvin, and the feed in mol a litre.
    observation_space = spaces.Box(0, np.inf, (4,))
    action_space = spaces.Box(310, 370, (1,))  # kelvin
    MINUTES, FLOW, COOLING = 120, 0.2, 0.5  # the last two as shares of the tank in a minute

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.minute, self.feed = 0, 2e-3
        self.concentration, self.kelvin = self.np_random.uniform([7e-4, 335], [1.3e-3, 345])
        return self._observation(), {}

    def _observation(self) -> np.ndarray:
        if self.minute % 30 == 0:
            self.set_point = self.np_random.uniform(7e-4, 1.3e-3)
        return np.array([self.concentration, self.set_point, self.kelvin, self.feed], np.float32)

    def step(self, action: np.ndarray) -> StepResult:
        self.kelvin += self.COOLING * (float(action[0]) - self.kelvin) + self.np_random.normal(0, 0.3)
        rate = 0.2 * math.exp(6000 * (1 / 340 - 1 / self.kelvin))  # Arrhenius's law
        self.concentration = (self.concentration + self.FLOW * self.feed) / (1 + self.FLOW + rate)
        error = self.concentration - self.set_point
        self.feed += 0.1 * (2e-3 - self.feed) + self.np_random.normal(0, 6e-5)
        self.minute += 1
        return self._observation(), -abs(error), False, self.minute == self.MINUTES, {}

    def reference_action(self) -> np.ndarray:
        """Inverts the model, to halve the error at each step."""
        aim = (self.concentration + self.set_point) / 2
        rate = max((self.concentration + self.FLOW * self.feed) / aim - 1 - self.FLOW, 1e-3)
        kelvin = 1 / (1 / 340 - math.log(rate / 0.2) / 6000)
        return np.array([min(max(self.kelvin + (kelvin - self.kelvin) / self.COOLING, 310), 370)], np.float32)


class Fermenter(gymnasium.Env[Any, Any]):
    """Feed sugar to a batch for a day. Too much inhibits growth, and only the harvest is paid."""

    observation_space = spaces.Box(0, np.inf, (3,))  # the hour, and cells and sugar in grams a litre
    action_space = spaces.Box(0, 60, (1,))  # kilograms an hour, into 10,000 litres
    HOURS, LITRES, YIELD = 24, 10_000, 0.5
    SATURATION, INHIBITION = 1.0, 4.0  # grams a litre, in Haldane's law

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hour, (self.cells, self.sugar) = 0, self.np_random.uniform([0.2, 0], [1.2, 3])
        return np.array([self.hour, self.cells, self.sugar], np.float32), {}

    def _growth(self, sugar: float) -> float:
        return 0.3 * sugar / (self.SATURATION + sugar + sugar**2 / self.INHIBITION)

    def step(self, action: np.ndarray) -> StepResult:
        self.sugar += 1000 * float(action[0]) / self.LITRES
        vigour = self.np_random.uniform(0.8, 1.2)
        grown = min(vigour * self._growth(self.sugar) * self.cells, self.YIELD * self.sugar)
        self.cells, self.sugar = self.cells + grown, max(self.sugar - grown / self.YIELD, 0)
        self.hour += 1
        is_harvest = self.hour == self.HOURS
        euros = 0.04 * self.LITRES * self.cells if is_harvest else 0.0
        return np.array([self.hour, self.cells, self.sugar], np.float32), euros, is_harvest, False, {}

    def reference_action(self) -> np.ndarray:
        """Tops the sugar up to where cells grow fastest, or to what they can eat in an hour."""
        fastest = math.sqrt(self.SATURATION * self.INHIBITION)
        wanted = max(fastest, self._growth(fastest) * self.cells / self.YIELD)
        return np.array([min(max(wanted - self.sugar, 0) * self.LITRES / 1000, 60)], np.float32)
