"""Ordering stock, pricing it, and delivering it."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from coachlite.environments.wrapper import StepResult


class Inventory(gymnasium.Env[Any, Any]):
    """Order up to 4,000 parts each day, to arrive two days later. Both stock and backlog cost money."""

    # The stock minus the backlog, and the sizes of the two orders that have not yet arrived.
    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(0, 4000, (1,))
    DAYS, MEAN_DEMAND, DEMAND_DEVIATION = 100, 1000, 300
    HOLDING_COST, BACKLOG_COST = 0.8, 7.2  # euros for one part for one day

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.stock, self.orders = 0, self.np_random.uniform(0, 1500), [1000.0, 1000.0]
        return np.array([self.stock, *self.orders], np.float32), {}

    def step(self, action: np.ndarray) -> StepResult:
        self.orders.append(float(action[0]))
        demand = max(0, self.np_random.normal(self.MEAN_DEMAND, self.DEMAND_DEVIATION))
        self.stock += self.orders.pop(0) - demand
        cost = max(self.HOLDING_COST * self.stock, -self.BACKLOG_COST * self.stock)
        self.day += 1
        return np.array([self.stock, *self.orders], np.float32), -cost, False, self.day == self.DAYS, {}

    def reference_action(self) -> np.ndarray:
        """Follows the optimal base-stock policy, which covers three days' demand with probability 0.9."""
        level = 3 * self.MEAN_DEMAND + 1.2816 * self.DEMAND_DEVIATION * 3**0.5
        return np.array([min(max(level - self.stock - sum(self.orders), 0), 4000)], np.float32)


class BatchedInventory(VectorEnv[Any, Any, Any]):
    """`Inventory` for many warehouses at once. They all reset together, in SAME_STEP mode."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = Inventory.observation_space, Inventory.action_space

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.stock = 0, self.np_random.uniform(0, 1500, self.num_envs)
        self.orders = np.full((self.num_envs, 2), 1000.0)
        return self._observe(), {}

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        demand = self.np_random.normal(Inventory.MEAN_DEMAND, Inventory.DEMAND_DEVIATION, self.num_envs)
        self.stock += self.orders[:, 0] - np.maximum(demand, 0)
        self.orders = np.column_stack([self.orders[:, 1], actions])
        costs = np.maximum(Inventory.HOLDING_COST * self.stock, -Inventory.BACKLOG_COST * self.stock)
        self.day += 1
        truncated = np.full(self.num_envs, self.day == Inventory.DAYS)
        observations, info = self._observe(), {}
        if truncated.all():
            info["final_obs"], (observations, _) = observations, self.reset()
        return observations, -costs, np.zeros(self.num_envs, bool), truncated, info

    def _observe(self) -> np.ndarray:
        return np.column_stack([self.stock, self.orders]).astype(np.float32)

    def get_state(self) -> dict[str, Any]:
        return {"day": self.day, "stock": self.stock, "orders": self.orders}

    def set_state(self, state: dict[str, Any]) -> None:
        self.day, self.stock, self.orders = state["day"], state["stock"], state["orders"]


class Pharmacy(gymnasium.Env[Any, Any]):
    """Order cartons of three drugs each morning. Each drug ordered has a fee, and unmet demand is lost."""

    observation_space = spaces.Box(0, np.inf, (3,))  # packs on the shelf
    action_space = spaces.MultiDiscrete([4, 4, 4])
    DAYS, SHELF_CARTONS = 60, 6
    # For each drug, the number of packs in a carton, and the mean daily demand in packs.
    CARTON, MEAN_DEMAND = np.array([12, 40, 100]), np.array([8, 20, 90])
    LINE_FEE = 14.0  # euros
    # For each drug, in euros: the cost of holding one pack for a day, and of losing the sale of one pack.
    HOLDING_COST, LOST_MARGIN = np.array([0.45, 0.09, 0.04]), np.array([9.0, 2.5, 0.6])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.stock = 0, self.np_random.integers(3 * self.CARTON)
        return self.stock.astype(np.float32), {}

    def step(self, action: np.ndarray) -> StepResult:
        available = np.minimum(self.stock + action * self.CARTON, self.SHELF_CARTONS * self.CARTON)
        demand = self.np_random.negative_binomial(3, 3 / (3 + self.MEAN_DEMAND))
        self.stock = np.maximum(available - demand, 0)
        lost = np.maximum(demand - available, 0)
        cost = (
            self.LINE_FEE * np.count_nonzero(action)
            + self.HOLDING_COST @ self.stock
            + self.LOST_MARGIN @ lost
        )
        self.day += 1
        return self.stock.astype(np.float32), -float(cost), False, self.day == self.DAYS, {}

    def reference_action(self) -> np.ndarray:
        """Returns the orders that are optimal in the long run, found by value iteration for each drug."""
        return np.array([self._best_orders(drug)[stock] for drug, stock in enumerate(self.stock)])

    @classmethod
    @functools.cache
    def _best_orders(cls, drug: int) -> np.ndarray:
        from scipy.stats import nbinom

        carton, mean = cls.CARTON[drug], cls.MEAN_DEMAND[drug]
        stock, demand = np.arange(cls.SHELF_CARTONS * carton + 1)[:, None], np.arange(10 * mean)
        chance, left = nbinom.pmf(demand, 3, 3 / (3 + mean)), np.maximum(stock - demand, 0)
        cost = cls.HOLDING_COST[drug] * left + cls.LOST_MARGIN[drug] * np.maximum(demand - stock, 0)
        cartons, to_go = np.arange(4), np.zeros(len(stock))
        available = np.minimum(stock + cartons * carton, stock[-1])
        for _ in range(cls.DAYS):
            costs = cls.LINE_FEE * (cartons > 0) + ((cost + to_go[left]) @ chance)[available]
            to_go = costs.min(1)
        return costs.argmin(1)


class Tickets(gymnasium.Env[Any, Any]):
    """Price a flight's remaining seats on each of its last 14 days. Late buyers will pay more."""

    observation_space = spaces.Box(0, np.inf, (2,))  # seats and days left
    action_space = spaces.Discrete(8)
    FARES = np.array([49, 69, 99, 129, 169, 219, 289, 379])  # euros
    DAYS, MOST_SEATS, VISITORS = 14, 120, 24  # VISITORS is the number of potential buyers each day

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
        """Returns the optimal fare, found by dynamic programming."""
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


# Each site's position in kilometres east and north. The last site is the depot.
SITES = np.array(
    [[3, 41], [12, 8], [18, 55], [25, 30], [33, 4], [41, 47], [48, 19], [57, 58], [64, 33], [70, 6], [35, 25]]
)
DEPOT = len(SITES) - 1
KILOMETRES = np.linalg.norm(SITES[:, None] - SITES, axis=-1)


class Courier(gymnasium.Env[Any, Any]):
    """Visit the day's six customers, out of ten, and return to the depot by the shortest route."""

    observation_space = spaces.Dict(at=spaces.Discrete(len(SITES)), waiting=spaces.MultiBinary(DEPOT))
    action_space = spaces.Discrete(DEPOT)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.at, self.waiting = DEPOT, self.np_random.permutation(DEPOT) < 6
        return {"at": self.at, "waiting": self.waiting.astype(np.int8)}, {"action_mask": self.waiting.copy()}

    def step(self, action: int) -> StepResult:
        self.waiting[action] = False
        is_done = not self.waiting.any()
        driven = KILOMETRES[self.at, action] + is_done * KILOMETRES[action, DEPOT]
        self.at = action
        observation = {"at": self.at, "waiting": self.waiting.astype(np.int8)}
        return observation, -float(driven), is_done, False, {"action_mask": self.waiting.copy()}

    def reference_action(self) -> int:
        """Returns the next stop of the shortest tour, by dynamic programming (Held and Karp, 1962)."""
        return _shortest(int(self.at), frozenset(np.flatnonzero(self.waiting).tolist()))[1]


@functools.cache
def _shortest(at: int, waiting: frozenset[int]) -> tuple[float, int]:
    """Returns the length of the shortest remaining tour, and its next stop."""
    if not waiting:
        return KILOMETRES[at, DEPOT], DEPOT
    return min((KILOMETRES[at, site] + _shortest(site, waiting - {site})[0], site) for site in waiting)
