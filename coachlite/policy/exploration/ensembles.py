"""Exploring by how much an ensemble's heads disagree."""

from typing import Any

import numpy as np

from coachlite.config.schedules import Rate, UnitRate
from coachlite.environments.spaces.description import PolicyInput
from coachlite.policy.exploration.outputs import EnsembleValues
from coachlite.policy.exploration.policies import EGreedy
from coachlite.policy.exploration.settings import EGreedySettings


class BootstrappedSettings(EGreedySettings):
    epsilon: UnitRate = 0.01
    """The chance of a random action."""


class Bootstrapped(EGreedy):
    """Follows one head of an ensemble for a whole episode, and draws another for the next.

    Osband et al. (2016), "Deep exploration via bootstrapped DQN".
    """

    Settings = BootstrappedSettings
    accepts = (EnsembleValues,)
    _heads: Any = None  # of each environment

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
