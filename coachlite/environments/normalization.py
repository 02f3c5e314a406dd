"""Running statistics that standardise observations and scale rewards."""

from typing import Any

import numpy as np

CLIP = 10.0
_EPSILON = 1e-8


class RunningMoments:
    """Mean and variance, merged a batch at a time (Chan, Golub and LeVeque, 1979)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.set_state({"count": 0, "mean": np.zeros(shape), "variance": np.ones(shape)})

    def update(self, rows: np.ndarray) -> None:
        rows = rows.astype(np.float64)
        count = self.count + len(rows)
        share, shift = len(rows) / count, rows.mean(0) - self.mean
        variance = (1 - share) * self.variance + share * rows.var(0) + share * (1 - share) * shift**2
        self.set_state({"count": count, "mean": self.mean + share * shift, "variance": variance})

    def standardize(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum((values - self.centre) * self.scale, -CLIP), CLIP)

    def get_state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]
        self.centre = self.mean.astype(np.float32)
        self.scale = (1 / np.sqrt(self.variance + _EPSILON)).astype(np.float32)


class RewardScaler:
    """Divides rewards by the deviation of the discounted return (Engstrom et al., 2020)."""

    def __init__(self, num_envs: int, discount: float) -> None:
        self.discount = discount
        self.moments = RunningMoments(())
        self._returns = np.zeros(num_envs)

    def update(self, rewards: np.ndarray, episode_starts: np.ndarray) -> None:
        """Both are [time, environment]."""
        returns = np.empty(rewards.shape)
        carried = self.discount * ~episode_starts
        for t in range(len(rewards)):
            returns[t] = self._returns = carried[t] * self._returns + rewards[t]
        self.moments.update(returns.ravel())

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        return np.clip(rewards * self.moments.scale, -CLIP, CLIP)

    def get_state(self) -> dict[str, Any]:
        return {"moments": self.moments.get_state(), "returns": self._returns}

    def set_state(self, state: dict[str, Any]) -> None:
        self.moments.set_state(state["moments"])
        self._returns = state["returns"]
