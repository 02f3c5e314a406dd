"""The values that `exploration.type` may have, with their settings."""

import math
from typing import Any, ClassVar

import numpy as np

from coachlite.config.registry import Registry
from coachlite.config.settings import Fraction, Rate, Settings, TypedSettings, UnitRate, schedule
from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import (
    ActionLogits,
    ActionValues,
    EnsembleValues,
    GaussianAction,
    HybridAction,
    Output,
    PointAction,
    SquashedGaussianAction,
)
from coachlite.policy.exploration.policies import EGreedy, Exploration, Greedy, Sampling


class RNDSettings(Settings):
    """Random network distillation: an intrinsic reward for reaching unfamiliar observations."""

    weight: Rate = 1.0
    """In units of the reward that is learned from: the deviation that the bonuses' return is scaled to."""
    learning_rate: Rate = 1e-3
    """Adam's step size for the predictor. The higher it is, the sooner an observation is familiar."""
    convolutional: bool = True
    """Where `network.torso` is a bundled CNN, the target and the predictor each begin with one too."""


class ExplorationSettings(TypedSettings):
    distillation: RNDSettings | None = None
    """Rewards novel observations, by random network distillation. `{weight: 1}` turns it on."""


class GaussianSettings(ExplorationSettings):
    correlation: UnitRate = 0.0
    """Of the noise from one step to the next. At 0.9 it lasts about ten steps, which moves a system with
    inertia further than fresh noise does. Rollout agents learn as if it were fresh."""


class EGreedySettings(ExplorationSettings):
    epsilon: UnitRate = schedule(1, 0.05, steps=10_000)
    """The chance of a random action."""


class BoltzmannSettings(ExplorationSettings):
    temperature: Rate = schedule(1, 0.05, steps=10_000)
    """In the units of the values: actions this far apart are chosen e times more and less often.
    Where rewards are scaled, the default is a tenth of this."""

    for_scaled_rewards: ClassVar[dict[str, Any]] = {"temperature": schedule(0.1, 0.005, steps=10_000)}


class Categorical(Sampling, treats_rows_alike=True):
    """A draw from the policy's own probabilities of discrete actions."""

    accepts = (ActionLogits,)


class Gaussian(Sampling):
    """A draw from the policy's own distribution of continuous actions."""

    Settings = GaussianSettings
    accepts = (GaussianAction,)
    _noise: np.ndarray | None = None  # each environment's latest noise, if the noise is correlated

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        if not (correlation := self.rates.get("correlation")):
            return output.sample(self.rng)
        assert isinstance(output, GaussianAction)
        noise = self.rng.standard_normal(output.mean.shape, np.float32)
        if self._noise is not None:
            # Still standard normal, so that each action alone is a draw from the policy.
            carried = correlation * self._noise + math.sqrt(1 - correlation**2) * noise
            noise = np.where(inputs.episode_start[:, None], noise, carried)
        self._noise = noise
        return output.with_noise(noise)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | ({} if self._noise is None else {"noise": self._noise})

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._noise = state.get("noise")


class Hybrid(Sampling, treats_rows_alike=True):
    """A draw of the discrete parts of an action from the policy, and then of the continuous ones."""

    accepts = (HybridAction,)


class Boltzmann(Exploration, treats_rows_alike=True):
    """A draw from the softmax of the action values."""

    Settings = BoltzmannSettings
    accepts = (ActionValues,)

    def choose(self, output: ActionValues, inputs: PolicyInput) -> np.ndarray:
        return output.sample(self.rng, self.rates["temperature"])


class AdditiveNoiseSettings(ExplorationSettings):
    std: Rate = 0.1
    """The noise's deviation, where [-1, 1] spans the action's bounds."""


class AdditiveNoise(Exploration):
    """The best continuous action, plus fresh Gaussian noise at every step."""

    Settings: ClassVar[type[TypedSettings]] = AdditiveNoiseSettings
    # An unsquashed Gaussian is not accepted, since its agents learn from the probability of each action.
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


class BootstrappedSettings(EGreedySettings):
    epsilon: UnitRate = 0.01
    """The chance of a random action."""


class Bootstrapped(EGreedy):
    """Follows one head of an ensemble for a whole episode, and draws another for the next.

    Osband et al. (2016), "Deep exploration via bootstrapped DQN".
    """

    Settings = BootstrappedSettings
    accepts = (EnsembleValues,)
    _heads: Any = None  # the head that each environment follows

    def preferred(self, output: EnsembleValues, inputs: PolicyInput) -> np.ndarray:
        count, heads, _ = output.heads.shape
        if self._heads is None:  # heat-up may end inside an episode
            self._heads = self.rng.integers(heads, size=count)
        elif inputs.episode_start.any():
            self._heads = np.where(inputs.episode_start, self.rng.integers(heads, size=count), self._heads)
        return self.actions.best(output.heads[np.arange(count), self._heads], output.mask)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"heads": self._heads}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._heads = state["heads"]


class UCBSettings(EGreedySettings):
    epsilon: UnitRate = 0.01
    """The chance of a random action."""
    deviations: Rate = 0.1
    """The paper's lambda: how many of the heads' standard deviations are added to their mean."""


class UCB(EGreedy):
    """The action with the highest upper confidence bound over an ensemble's heads.

    Chen et al. (2017), "UCB exploration via Q-ensembles".
    """

    Settings = UCBSettings
    accepts = (EnsembleValues,)

    def preferred(self, output: EnsembleValues, inputs: PolicyInput) -> np.ndarray:
        return self.actions.best(output.scores + self.rates["deviations"] * output.heads.std(1), output.mask)


_TYPES = (
    Greedy,
    EGreedy,
    Boltzmann,
    Categorical,
    Gaussian,
    Hybrid,
    AdditiveNoise,
    OUProcess,
    Bootstrapped,
    UCB,
)
EXPLORATIONS = Registry(
    "exploration policy", {each.__name__: f"{each.__module__}:{each.__name__}" for each in _TYPES}
)
