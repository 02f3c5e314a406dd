"""Acting for a dataset: a trained policy with noise, and how likely each of its actions was."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from coachlite.environments.spaces.actions import UNBOUNDED, DiscreteActions
from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import (
    GaussianAction,
    Output,
    PointAction,
    Scores,
    SquashedGaussianAction,
)
from coachlite.policy.exploration.policies import Exploration


class Behaviour(Exploration):
    """For one environment: with chance `epsilon` a random action, and otherwise the policy's plus `noise`.

    `probability` is that of the latest action. For continuous actions it is a density over the
    environment's own units, or NaN where there is none. Hybrid actions are given none.
    """

    def __init__(
        self, actions: Any, rng: np.random.Generator, *, stochastic: bool, epsilon: float, noise: float
    ) -> None:
        super().__init__(None, actions, rng)
        self.stochastic, self.epsilon, self.noise = stochastic, epsilon, noise
        self.probability = math.nan

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        samples, mask = self.stochastic and not isinstance(output, PointAction), inputs.action_mask
        intended = output.sample(self.rng) if samples else output.greedy()
        if self.rng.random() < self.epsilon:
            action = self.actions.random(self.rng, 1, mask)
        else:
            action = self._with_noise(intended) if self.noise else intended
        if self.actions.kind == "hybrid":
            return action
        if isinstance(self.actions, DiscreteActions):
            own = self._sample_chance(output, action) if samples else np.array_equal(action, intended)
            uniform = np.zeros((1, self.actions.size if mask is None else mask.size))
            random = Scores(uniform, self.actions, mask).likelihood(action)[0]
        else:
            own = self._sample_density(output, action) if samples else self._noise_density(intended, action)
            random = (np.abs(action) <= 1).all() / 2.0**self.actions.size
        mixed = random if self.epsilon == 1 else self.epsilon * random + (1 - self.epsilon) * own
        self.probability = float(mixed / _unit_volume(self.actions))
        return action

    def _sample_chance(self, output: Output, action: np.ndarray) -> float:
        return output.likelihood(action)[0] if isinstance(output, Scores) else math.nan

    def _noise_range(self, intended: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The noise's centre, and the quantiles at which it meets the bounds."""
        bound = 1.0 if self.actions.is_bounded else np.inf
        centre = np.clip(intended.astype(float), -bound, bound)
        return centre, ndtr((-bound - centre) / self.noise), ndtr((bound - centre) / self.noise)

    def _with_noise(self, intended: np.ndarray) -> np.ndarray:
        """Truncated at the bounds. Clipping would pile actions up there, where they have no density."""
        centre, low, high = self._noise_range(intended)
        return (centre + self.noise * ndtri(self.rng.uniform(low, high))).astype(np.float32)

    def _noise_density(self, intended: np.ndarray, action: np.ndarray) -> float:
        if not self.noise:
            return math.nan
        centre, low, high = self._noise_range(intended)
        noisy = GaussianAction(centre, np.log([self.noise]))
        return noisy.likelihood(action)[0] / np.prod(high - low)

    def _sample_density(self, output: Output, action: np.ndarray) -> float:
        if self.noise or not isinstance(output, GaussianAction):
            return math.nan
        is_clipped = self.actions.is_bounded and not isinstance(output, SquashedGaussianAction)
        return math.nan if is_clipped else output.likelihood(action)[0]


def _unit_volume(actions: Any) -> float:
    """What a unit cube of an agent's actions covers in the environment's; NaN if those have no density."""
    if isinstance(actions, DiscreteActions):
        return 1.0
    if actions.is_whole:  # rounded
        return math.nan
    low, high = actions.low.astype(float), actions.high.astype(float)
    if actions.is_bounded:
        return float(np.prod((high - low) / 2)) or math.nan
    return 1.0 if (np.abs([low, high]) >= UNBOUNDED).all() else math.nan  # some are clipped
