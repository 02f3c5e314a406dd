"""Noise around a deterministic continuous action. Its unit is half the width of the action's bounds."""

from typing import Any, ClassVar

import numpy as np

from coachlite.config.schedules import Rate
from coachlite.config.settings import Fraction, TypedSettings
from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import Output, PointAction, SquashedGaussianAction
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.exploration.settings import ExplorationSettings


class AdditiveNoiseSettings(ExplorationSettings):
    std: Rate = 0.1
    """The noise's deviation, where [-1, 1] spans the action's bounds."""


class AdditiveNoise(Exploration):
    """The best continuous action, plus fresh Gaussian noise at every step."""

    Settings: ClassVar[type[TypedSettings]] = AdditiveNoiseSettings
    # Not an unsquashed Gaussian: its agents learn from the probability of the action that was taken.
    accepts = (PointAction, SquashedGaussianAction)

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        action = output.greedy()
        return np.clip(action + self.noise(action.shape, inputs), -1, 1)

    def noise(self, shape: tuple[int, ...], inputs: PolicyInput) -> np.ndarray:
        return self.rates["std"] * self.rng.standard_normal(shape, np.float32)


class OUProcessSettings(ExplorationSettings):
    std: Rate = 0.2
    """The deviation of each step's push (sigma), where [-1, 1] spans the action's bounds."""
    reversion: Fraction = 0.15
    """The share of the noise that fades at each step (theta)."""


class OUProcess(AdditiveNoise):
    """The best continuous action, plus Ornstein-Uhlenbeck noise, which persists from step to step."""

    Settings = OUProcessSettings
    _drift: Any = 0.0

    def noise(self, shape: tuple[int, ...], inputs: PolicyInput) -> np.ndarray:
        carried = self._drift * ~inputs.episode_start[:, None] * (1 - self.settings.reversion)
        self._drift = (carried + super().noise(shape, inputs)).astype(np.float32)
        return self._drift

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"drift": self._drift}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._drift = state["drift"]
