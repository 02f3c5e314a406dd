"""Ways to turn an agent's output into an action."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import (
    ActionLogits,
    ActionValues,
    GaussianAction,
    HybridAction,
    Output,
)

if TYPE_CHECKING:
    from coachlite.config.document import Problem
    from coachlite.config.sections import TuningParameters


class _SettingsModel:
    """Imported on first use. A stored policy needs none, and pydantic is slow to import."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return getattr(import_module("coachlite.policy.exploration.settings"), self.name)


class Exploration(ABC):
    """Owns its random stream, so that evaluating never disturbs training."""

    Settings: ClassVar[Any] = _SettingsModel("ExplorationSettings")
    accepts: ClassVar[tuple[type[Output], ...]] = (Output,)
    # Whether it keeps nothing for each environment, so that a game may ask it for only some of its seats.
    treats_rows_alike: ClassVar[bool] = False
    # What a recurrent policy remembers of the episodes that this explores, a row for each environment.
    recurrent_state: np.ndarray | None = None

    def __init__(self, settings: Any, actions: Any, rng: np.random.Generator) -> None:
        self.settings = settings
        self.actions = actions
        self.rng = rng
        # The settings at the current step: whoever steps the environments keeps the schedules up to date.
        self.rates: dict[str, Any] = dict(settings or {})

    def __init_subclass__(cls, treats_rows_alike: bool = False) -> None:
        cls.treats_rows_alike = treats_rows_alike  # a subclass may add what its base lacks

    @classmethod
    def conflicts(cls, tuning_parameters: "TuningParameters") -> Iterator["Problem"]:
        """Why this makes no sense with the rest of the preset, if it does not."""
        return iter(())

    @abstractmethod
    def choose(self, output: Any, inputs: PolicyInput) -> np.ndarray: ...

    def get_state(self) -> dict[str, Any]:
        return {"random": self.rng.bit_generator.state}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["random"]


class Greedy(Exploration, treats_rows_alike=True):
    """Always the best action."""

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        return output.greedy()


class Sampling(Exploration, treats_rows_alike=True):
    """A draw from whatever the agent gives."""

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        return output.sample(self.rng)


class Categorical(Sampling, treats_rows_alike=True):
    """A draw from the policy's own probabilities of discrete actions."""

    accepts = (ActionLogits,)


class Gaussian(Sampling):
    """A draw from the policy's own distribution of continuous actions."""

    Settings: ClassVar[Any] = _SettingsModel("GaussianSettings")
    accepts = (GaussianAction,)
    _noise: np.ndarray | None = None  # the latest of each environment, if it is correlated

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


class UniformlyRandom(Exploration, treats_rows_alike=True):
    """Heat-up: any allowed action, whatever the agent says."""

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        return self.actions.random(self.rng, len(inputs.observation), inputs.action_mask)


class Evaluating(Exploration, treats_rows_alike=True):
    """The best action or a draw, and with chance `epsilon` a random one, of any kind."""

    def __init__(self, actions: Any, rng: np.random.Generator, *, stochastic: bool, epsilon: float) -> None:
        super().__init__(None, actions, rng)
        self.stochastic, self.epsilon = stochastic, epsilon

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        action = output.sample(self.rng) if self.stochastic else output.greedy()
        return self.with_random_actions(action, inputs)

    def with_random_actions(self, action: np.ndarray, inputs: PolicyInput) -> np.ndarray:
        """Replaces each row with chance `epsilon`. Baselines use it too, so that all play on equal terms."""
        if not self.epsilon:
            return action
        explores = self.rng.random(len(action)) < self.epsilon
        random = self.actions.random(self.rng, len(action), inputs.action_mask)
        if isinstance(action, Decoded):
            action[explores] = self.actions.decode_batch(random)[explores]
            return action
        return np.where(explores, random.T, action.T).T


class EGreedy(Exploration, treats_rows_alike=True):
    """The best action or, with chance epsilon, a random one."""

    Settings: ClassVar[Any] = _SettingsModel("EGreedySettings")
    accepts: ClassVar[tuple[type[Output], ...]] = (ActionValues,)

    def preferred(self, output: Any, inputs: PolicyInput) -> np.ndarray:
        """What is done when no random action is due."""
        return output.greedy()

    def choose(self, output: ActionValues, inputs: PolicyInput) -> np.ndarray:
        action = self.preferred(output, inputs)
        explores = self.rng.random(len(action)) < self.rates["epsilon"]
        if np.count_nonzero(explores):  # quicker than `any`
            action = np.where(
                explores, self.actions.random(self.rng, len(action), inputs.action_mask), action
            )
        return action


class Boltzmann(Exploration, treats_rows_alike=True):
    """A draw from the softmax of the action values."""

    Settings: ClassVar[Any] = _SettingsModel("BoltzmannSettings")
    accepts = (ActionValues,)

    def choose(self, output: ActionValues, inputs: PolicyInput) -> np.ndarray:
        return output.sample(self.rng, self.rates["temperature"])
