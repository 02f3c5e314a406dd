"""The basic ways to turn a network's output into an action. `registry.py` has the others."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any, ClassVar

import numpy as np

from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import ActionValues, Output

_TRAINED_EPSILON = 0.05  # the default final epsilon of Stable-Baselines3's DQN


class _SettingsModel:
    """Imports a settings class on first use, so that `load_policy` avoids the slow import of Pydantic."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return getattr(import_module("coachlite.policy.exploration.registry"), self.name)


class Exploration(ABC):
    """Chooses actions from a network's output.

    Each instance has a separate random stream, so evaluating does not change the random numbers of training.
    """

    Settings: ClassVar[Any] = _SettingsModel("ExplorationSettings")
    accepts: ClassVar[tuple[type[Output], ...]] = (Output,)
    # True if the class keeps no state for each environment. In a multi-agent game, `choose` may then be given
    # only the rows of the players whose turn it is.
    treats_rows_alike: ClassVar[bool] = False
    # A recurrent policy's hidden state in the current episodes, with a row for each environment.
    recurrent_state: np.ndarray | None = None

    def __init__(self, settings: Any, actions: Any, rng: np.random.Generator) -> None:
        self.settings = settings
        self.actions = actions
        self.rng = rng
        # The current value of each setting. In training, those that follow a schedule are updated here.
        self.rates: dict[str, Any] = dict(settings or {})

    def __init_subclass__(cls, treats_rows_alike: bool = False) -> None:
        # A subclass may add state, so it must set this flag itself and does not inherit it.
        cls.treats_rows_alike = treats_rows_alike

    @abstractmethod
    def choose(self, output: Any, inputs: PolicyInput) -> np.ndarray: ...

    def get_state(self) -> dict[str, Any]:
        return {"random": self.rng.bit_generator.state}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["random"]


class Greedy(Exploration, treats_rows_alike=True):
    """Always takes the best action."""

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        return output.greedy()


class Sampling(Exploration, treats_rows_alike=True):
    """Samples from the distribution that the network's output defines."""

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        return output.sample(self.rng)


class UniformlyRandom(Exploration, treats_rows_alike=True):
    """Takes a random allowed action, and ignores the network's output. Heat-up uses this."""

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        return self.actions.random(self.rng, len(inputs.observation), inputs.action_mask)


class Evaluating(Exploration, treats_rows_alike=True):
    """Takes the best action, or samples if `stochastic`. With probability `epsilon`, it acts at random."""

    def __init__(self, actions: Any, rng: np.random.Generator, *, stochastic: bool, epsilon: float) -> None:
        super().__init__(None, actions, rng)
        self.stochastic, self.epsilon = stochastic, epsilon

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        action = output.sample(self.rng) if self.stochastic else output.greedy()
        return self.with_random_actions(action, inputs)

    def with_random_actions(self, action: np.ndarray, inputs: PolicyInput) -> np.ndarray:
        """Replaces each row of `action` by a random action with probability `epsilon`."""
        if not self.epsilon:
            return action
        explores = self.rng.random(len(action)) < self.epsilon
        random = self.actions.random(self.rng, len(action), inputs.action_mask)
        if isinstance(action, Decoded):
            action[explores] = self.actions.decode_batch(random)[explores]
            return action
        return np.where(explores, random.T, action.T).T


class EGreedy(Exploration, treats_rows_alike=True):
    """Takes a random action with probability epsilon, and the best action otherwise."""

    Settings: ClassVar[Any] = _SettingsModel("EGreedySettings")
    accepts: ClassVar[tuple[type[Output], ...]] = (ActionValues,)

    def preferred(self, output: Any, inputs: PolicyInput) -> np.ndarray:
        """Returns the action to take when not acting at random."""
        return output.greedy()

    def choose(self, output: ActionValues, inputs: PolicyInput) -> np.ndarray:
        action = self.preferred(output, inputs)
        explores = self.rng.random(len(action)) < self.rates["epsilon"]
        if np.count_nonzero(explores):  # faster than `explores.any()`
            action = np.where(
                explores, self.actions.random(self.rng, len(action), inputs.action_mask), action
            )
        return action


def drawing(has_values: bool, actions: Any, rng: np.random.Generator) -> Exploration:
    """Returns the exploration that makes a trained policy stochastic.

    Value agents use epsilon-greedy, because a softmax over similar action values would be almost uniform.
    """
    return (
        EGreedy({"epsilon": _TRAINED_EPSILON}, actions, rng) if has_values else Sampling(None, actions, rng)
    )
