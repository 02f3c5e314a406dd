"""Tasks about industrial equipment: storing energy, controlling a process, and replacing worn parts."""

import functools
import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from coachlite.environments.wrapper import StepResult


def _chances(grid: np.ndarray, persistence: float, deviation: float) -> np.ndarray:
    """Returns the transition probabilities of an autoregressive process on a grid, as [from, to]."""
    density = np.exp(-0.5 * ((grid - persistence * grid[:, None]) / deviation) ** 2)
    return density / density.sum(1, keepdims=True)


class Battery(gymnasium.Env[Any, Any]):
    """Trade electricity each hour for a week, with an 8 MWh, 2 MW battery. A positive action sells."""

    # The charge in kWh, the price in euros a MWh, and the hour as a sine and a cosine.
    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-2000, 2000, (1,))  # kW
    HOURS, CAPACITY, EFFICIENCY = 168, 8000, 0.94  # the efficiency applies to charging and to discharging
    USUAL_PRICE = tuple(90 - 35 * math.cos(math.tau * (hour - 4) / 24) for hour in range(24))
    # The price's deviation from `USUAL_PRICE` is an AR(1) process with this coefficient and noise scale.
    PERSISTENCE, SURPRISE = 0.8, 14.0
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
        """Returns the action that is optimal in the long run, found by value iteration on a grid."""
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

    # The lake's volume (m³), the river's inflow (m³/s), and the price of electricity (euros/kWh).
    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(5)
    # CAPACITY is the lake's largest volume, and TURBINE is one turbine's daily flow. Both are in m³.
    DAYS, CAPACITY, TURBINE = 730, 4e7, 2e6
    PERSISTENCE, SURPRISE = 0.7, 0.25  # AR(1) coefficient and noise of the log price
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
        """Returns the action that is optimal in the long run, found by value iteration on a grid."""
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


class Reactor(gymnasium.Env[Any, Any]):
    """Hold a stirred tank's concentration at a changing set point, by the temperature of its jacket."""

    # The concentration and its set point (mol/L), the tank's temperature (K), and the feed's concentration
    # (mol/L).
    observation_space = spaces.Box(0, np.inf, (4,))
    action_space = spaces.Box(310, 370, (1,))  # kelvin
    # Each minute, the feed adds FLOW of the tank's volume, and the tank's temperature moves COOLING of the
    # way to the jacket's.
    MINUTES, FLOW, COOLING = 120, 0.2, 0.5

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
        """Returns the jacket temperature that halves the error in one step, by inverting the model."""
        aim = (self.concentration + self.set_point) / 2
        rate = max((self.concentration + self.FLOW * self.feed) / aim - 1 - self.FLOW, 1e-3)
        kelvin = 1 / (1 / 340 - math.log(rate / 0.2) / 6000)
        return np.array([min(max(self.kelvin + (kelvin - self.kelvin) / self.COOLING, 310), 370)], np.float32)


class Fermenter(gymnasium.Env[Any, Any]):
    """Feed sugar to a cell culture each hour for a day. Too much sugar inhibits growth.

    The only reward is the value of the cells that are harvested at the end.
    """

    # The hour, and the concentrations of cells and of sugar (g/L).
    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Box(0, 60, (1,))  # kilograms of sugar an hour, fed into a 10,000-litre tank
    HOURS, LITRES, YIELD = 24, 10_000, 0.5
    SATURATION, INHIBITION = 1.0, 4.0  # the constants of Haldane's growth law, in g/L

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
        """Tops the sugar up to the level of fastest growth, or to an hour's consumption if that is more."""
        fastest = math.sqrt(self.SATURATION * self.INHIBITION)
        wanted = max(fastest, self._growth(fastest) * self.cells / self.YIELD)
        return np.array([min(max(wanted - self.sugar, 0) * self.LITRES / 1000, 60)], np.float32)


class Bearing(gymnasium.Env[Any, Any]):
    """Each week, keep a bearing that is wearing out (0) or replace it (1). Failures are rare but costly."""

    # The wear in metres, and this week's quote for a replacement in euros.
    observation_space = spaces.Box(0, np.inf, (2,))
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
        """Replaces the bearing once its wear reaches a limit that depends on this week's quote.

        The optimal limits are found by value iteration.
        """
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
    """Each day, keep a gearbox running (0) or overhaul it (1). A crack shows only as a bit more vibration."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))  # the vibration, in millimetres a second
    action_space = spaces.Discrete(2)
    DAYS, CHANCE_OF_CRACK = 200, 0.03
    # The mean vibration without and with a crack, and the standard deviation of both.
    SOUND, CRACKED, NOISE = 2.8, 3.6, 0.6
    SCRAP_COST, OVERHAUL_COST = 900.0, 2500.0  # euros for each day with a crack, and for an overhaul

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.is_cracked, self.belief = 0, False, 0.0
        return self._observation(), {}

    def _observation(self) -> np.ndarray:
        self.is_cracked |= self.np_random.random() < self.CHANCE_OF_CRACK
        vibration = self.np_random.normal(self.CRACKED if self.is_cracked else self.SOUND, self.NOISE)
        # The probability of a crack, by Bayes's rule. Only the reference policy uses it.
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
        """Overhauls if the probability of a crack exceeds 0.5. The optimal policy also uses a threshold."""
        return int(self.belief > 0.5)
