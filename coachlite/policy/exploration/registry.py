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
    """The size of the bonus for novel observations. Bonuses are scaled so that the standard deviation of
    their discounted return equals `weight`, in the units of the rewards after any reward scaling."""
    learning_rate: Rate = 1e-3
    """Adam's step size for the predictor network. With a higher rate, an observation stops earning a bonus
    after fewer visits."""
    convolutional: bool = True
    """If `network.torso` is a built-in CNN, use that kind of CNN for the two distillation networks (the
    random target and the predictor). If this is false, they use only dense layers."""


class ExplorationSettings(TypedSettings):
    distillation: RNDSettings | None = None
    """Rewards novel observations, by random network distillation. `{weight: 1}` turns it on."""


class GaussianSettings(ExplorationSettings):
    correlation: UnitRate = 0.0
    """The correlation of the noise between consecutive steps. At 0.9, the noise pushes in one direction for
    about ten steps, which helps to explore a system with inertia. On-policy agents learn as if the noise were
    uncorrelated."""


class EGreedySettings(ExplorationSettings):
    epsilon: UnitRate = schedule(1, 0.05, steps=10_000)
    """The chance of a random action."""


class BoltzmannSettings(ExplorationSettings):
    temperature: Rate = schedule(1, 0.05, steps=10_000)
    """The softmax temperature. Each action's probability is proportional to exp(value / temperature). If
    `env.normalize_reward` is on, the default is divided by ten."""

    for_scaled_rewards: ClassVar[dict[str, Any]] = {"temperature": schedule(0.1, 0.005, steps=10_000)}


class Categorical(Sampling, treats_rows_alike=True):
    """Samples a discrete action from the policy's probabilities."""

    accepts = (ActionLogits,)


class Gaussian(Sampling):
    """Samples a continuous action from the policy's Gaussian."""

    Settings = GaussianSettings
    accepts = (GaussianAction,)
    _noise: np.ndarray | None = None  # each environment's latest noise, if the noise is correlated

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        if not (correlation := self.rates.get("correlation")):
            return output.sample(self.rng)
        assert isinstance(output, GaussianAction)
        noise = self.rng.standard_normal(output.mean.shape, np.float32)
        if self._noise is not None:
            # The weighted sum is still standard normal, so each action is still a sample from the policy.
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
    """Samples the discrete parts of an action from the policy, and then the continuous parts."""

    accepts = (HybridAction,)


class Boltzmann(Exploration, treats_rows_alike=True):
    """Samples from the softmax of the action values."""

    Settings = BoltzmannSettings
    accepts = (ActionValues,)

    def choose(self, output: ActionValues, inputs: PolicyInput) -> np.ndarray:
        return output.sample(self.rng, self.rates["temperature"])


class AdditiveNoiseSettings(ExplorationSettings):
    std: Rate = 0.1
    """The noise's standard deviation, in units where the action's bounds are -1 and 1."""


class AdditiveNoise(Exploration):
    """Adds independent Gaussian noise to the best continuous action at every step."""

    Settings: ClassVar[type[TypedSettings]] = AdditiveNoiseSettings
    # `GaussianAction` is left out, because the agents that output it are on-policy, and must learn from
    # actions that were sampled from the policy.
    accepts = (PointAction, SquashedGaussianAction)

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        action = output.greedy()
        return np.clip(action + self.noise(action.shape, inputs), -1, 1)

    def noise(self, shape: tuple[int, ...], inputs: PolicyInput) -> np.ndarray:
        return self.rates["std"] * self.rng.standard_normal(shape, np.float32)


class OUProcessSettings(ExplorationSettings):
    std: Rate = 0.2
    """The standard deviation of the noise that is added at each step (sigma), in units where the action's
    bounds are -1 and 1."""
    reversion: Fraction = 0.15
    """The fraction of the accumulated noise that decays at each step (theta)."""


class OUProcess(AdditiveNoise):
    """Adds Ornstein-Uhlenbeck noise, which is correlated over time, to the best continuous action."""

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
    """Follows one randomly chosen head of an ensemble for each whole episode.

    Osband et al. (2016), "Deep exploration via bootstrapped DQN".
    """

    Settings = BootstrappedSettings
    accepts = (EnsembleValues,)
    _heads: Any = None  # the head that each environment follows

    def preferred(self, output: EnsembleValues, inputs: PolicyInput) -> np.ndarray:
        count, heads, _ = output.heads.shape
        if self._heads is None:  # the first call may come in the middle of an episode, when heat-up ends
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
    """An action's score is the mean of the heads' values, plus this many standard deviations of those values.
    This is lambda in Chen et al. (2017)."""


class UCB(EGreedy):
    """Takes the action with the highest upper confidence bound over an ensemble's heads.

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
