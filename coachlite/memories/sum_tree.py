"""Sampling in proportion to a weight, and changing weights, both in logarithmic time."""

import numpy as np

# Wide nodes make a shallow tree, and so few NumPy calls.
FANOUT = 16


class SumTree:
    """A node is always summed afresh from its children, so the tree depends on its leaves alone."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # from the leaves up, each [node above, child]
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
        """The leaves at these points of [0, 1) along the cumulated weights."""
        mass, nodes, each = shares * self.total, np.zeros(len(shares), np.int64), np.arange(len(shares))
        for level in reversed(self._levels):
            weights = level[nodes]
            ends = weights.cumsum(1)
            # Rounding must not carry a point past the last child that has any weight.
            mass = np.clip(mass, 0, np.nextafter(ends[:, -1], 0))
            child = (ends > mass[:, None]).argmax(1)
            mass = mass - (ends - weights)[each, child]
            nodes = nodes * FANOUT + child
        return nodes
