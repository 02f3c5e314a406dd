"""From an environment's rewards to those that are learned from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from coachlite.config.filters import FilterSettings


class RewardShaping:
    """Filters, then scales, then adds any intrinsic reward. Replay keeps raw ones, since the scale moves."""

    def __init__(self, filters: FilterSettings, scaler: Callable[[np.ndarray], np.ndarray] | None) -> None:
        self.filtered = filters.learned_rewards
        self.scaler: Any = scaler

    def __call__(self, rewards: np.ndarray, intrinsic: np.ndarray | None = None) -> np.ndarray:
        rewards = self.filtered(rewards)
        if self.scaler:
            rewards = self.scaler(rewards)
        return rewards if intrinsic is None else rewards + intrinsic.astype(np.float32).reshape(rewards.shape)
