"""Looking up the dictionaries of Pritzel et al. (2017), "Neural episodic control", in NumPy."""

from collections.abc import Callable

import numpy as np

DELTA = 1e-3  # of the kernel, equation 5
FAR = np.float32(1e30)


class Dictionaries:
    """For each action, keys and values, of which the first `counts` are filled."""

    def __init__(
        self,
        *,
        keys: np.ndarray,
        values: np.ndarray,
        counts: np.ndarray,
        neighbors: int,
        on_use: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        """`on_use` is told which slots a lookup in training has used."""
        width, self._on_use = max(counts.max(), neighbors), on_use
        self._keys, self._values, self._counts, self._neighbors = keys[:, :width], values, counts, neighbors
        free = np.arange(width) >= counts[:, None]
        self._squares = np.where(free, FAR, np.einsum("ack,ack->ac", self._keys, self._keys))
        self._each_action = np.arange(len(counts))[:, None]

    def nearest(self, key: np.ndarray) -> np.ndarray:
        """The slots of the nearest keys, as [batch, action, neighbor]."""
        farness = self._squares - 2 * (self._keys @ key.T).transpose(2, 0, 1)
        return farness.argpartition(self._neighbors - 1)[..., : self._neighbors]

    def mean_value(self, key: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Equations 1 and 2, as [batch, action]. An empty dictionary gives 0."""
        entries, filled = (self._each_action, slots), slots < self._counts[:, None]
        offsets = key[:, None, None] - self._keys[entries]
        kernel = filled / (np.einsum("bank,bank->ban", offsets, offsets) + np.float32(DELTA))
        return (kernel * self._values[entries]).sum(-1) / np.maximum(kernel.sum(-1), 1 / FAR)

    def lookup(self, key: np.ndarray, *, counts_as_use: bool = False) -> np.ndarray:
        slots = self.nearest(key)
        if counts_as_use and self._on_use:
            self._on_use(slots)
        return self.mean_value(key, slots)
