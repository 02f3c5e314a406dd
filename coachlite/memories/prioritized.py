"""Schaul et al. (2016), "Prioritized experience replay", in its proportional form."""

import functools
from typing import Any

import numpy as np

from coachlite.config.settings import Fraction, UnitRate, rate_at, schedule
from coachlite.memories.minibatches import Columns, Minibatches
from coachlite.memories.replay import ReplaySettings, UniformReplay

_LEAST_PRIORITY = 1e-6


class PrioritizedSettings(ReplaySettings):
    priority_exponent: Fraction = 0.6
    """How strongly sampling favours large TD errors (alpha in Schaul et al., 2016). 0 samples uniformly, and
    1 samples in proportion to the error."""
    importance_exponent: UnitRate = schedule(0.4, 1)
    """How much of the sampling bias is corrected by importance weights, from 0 (none) to 1 (all). This is
    beta in Schaul et al. (2016)."""


class PrioritizedReplay(UniformReplay):
    """Samples transitions with large temporal-difference errors more often, going by their latest error."""

    Settings = PrioritizedSettings

    def __init__(self, settings: PrioritizedSettings, **context: Any) -> None:
        super().__init__(settings, **context)
        self.tree = SumTree(settings.capacity)
        self.highest = 1.0

    def add(self, steps: Columns) -> None:
        start = self.table.stop
        super().add(steps)
        rows = np.arange(max(start, self.table.first), self.table.stop)
        self.tree.set(rows % self.table.capacity, self.highest * self.is_transition(rows))

    def sample(self, shape: tuple[int, int], rng: np.random.Generator) -> Minibatches:
        table = self.table
        one_from_each_stratum = (np.arange(shape[1]) + rng.random(shape)) / shape[1]
        slots = self.tree.find(one_from_each_stratum.ravel()).reshape(shape)
        rows = table.first + (slots - table.first) % table.capacity
        columns = self.gather(rows)
        beta = rate_at(self.settings.importance_exponent, table.stop - self.recorded_rows, self.total_steps)
        weight = self.tree.leaves[slots] ** -beta
        columns["weight"] = (weight / weight.max(1, keepdims=True)).astype(np.float32)
        return Minibatches(columns, rows=rows, on_errors=functools.partial(self._reprioritize, slots))

    def _reprioritize(self, slots: np.ndarray, errors: np.ndarray) -> None:
        magnitudes = np.abs(errors.ravel(), dtype=np.float64) + _LEAST_PRIORITY
        priorities = magnitudes**self.settings.priority_exponent
        self.highest = max(self.highest, float(priorities.max()))
        self.tree.set(slots.ravel(), priorities)

    def _slots(self) -> np.ndarray:
        return np.arange(self.table.first, self.table.stop) % self.table.capacity

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"priorities": self.tree.leaves[self._slots()], "highest": self.highest}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.tree.set(self._slots(), state["priorities"])
        self.highest = state["highest"]


# The number of children of each node. It is large to keep the tree shallow, since each level costs a few
# NumPy calls.
FANOUT = 16


class SumTree:
    """Samples leaves in proportion to their weights, and changes weights, both in logarithmic time.

    A node is always recomputed from its children, so rounding errors do not accumulate.
    """

    def __init__(self, size: int) -> None:
        # The tree's levels, from the leaves up. Each is an array of weights with the axes [parent, child].
        self._levels: list[np.ndarray] = []
        while not self._levels or size > 1:
            size = -(-size // FANOUT)
            self._levels.append(np.zeros((size, FANOUT)))
        self.leaves = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, leaves: np.ndarray, weights: np.ndarray | float) -> None:
        self.leaves[leaves] = weights
        nodes = leaves
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            nodes = np.unique(nodes // FANOUT)
            parents.reshape(-1)[nodes] = children[nodes].sum(1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """Returns the leaves at which the cumulative weight passes the given fractions of the total."""
        mass, nodes, each = shares * self.total, np.zeros(len(shares), np.int64), np.arange(len(shares))
        for level in reversed(self._levels):
            weights = level[nodes]
            ends = weights.cumsum(1)
            # Keep `mass` below the sum of the children's weights, or a rounding error could select a child
            # whose weight is 0.
            mass = np.clip(mass, 0, np.nextafter(ends[:, -1], 0))
            child = (ends > mass[:, None]).argmax(1)
            mass = mass - (ends - weights)[each, child]
            nodes = nodes * FANOUT + child
        return nodes
