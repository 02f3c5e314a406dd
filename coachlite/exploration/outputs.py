"""What an agent's network says about the actions, with a row for each environment."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from coachlite.environments.actions import DiscreteActions


class Output(ABC):
    meaning: ClassVar[str]

    @abstractmethod
    def greedy(self) -> np.ndarray:
        """The best, likeliest or mean action."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """An action as `evaluate --stochastic` takes it."""


@dataclass
class Scores(Output):
    """A score for each discrete choice."""

    scores: np.ndarray
    actions: DiscreteActions
    mask: np.ndarray | None

    def greedy(self) -> np.ndarray:
        return self.actions.best(self.scores, self.mask)

    def sample(self, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        """A draw from the softmax, by the Gumbel-max trick."""
        return self.actions.best(self.scores + temperature * rng.gumbel(size=self.scores.shape), self.mask)


class ActionValues(Scores):
    meaning = "action values"


class ActionLogits(Scores):
    meaning = "probabilities of discrete actions"


@dataclass
class GaussianAction(Output):
    meaning = "a distribution of continuous actions"

    mean: np.ndarray
    log_std: np.ndarray

    def greedy(self) -> np.ndarray:
        return self.mean

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.mean + np.exp(self.log_std) * rng.standard_normal(self.mean.shape, np.float32)


class SquashedGaussianAction(GaussianAction):
    def greedy(self) -> np.ndarray:
        return np.tanh(super().greedy())

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return np.tanh(super().sample(rng))


@dataclass
class PointAction(Output):
    meaning = "one continuous action"

    action: np.ndarray

    def greedy(self) -> np.ndarray:
        return self.action

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.action
