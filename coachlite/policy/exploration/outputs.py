"""The kinds of network output that actions are chosen from. Arrays have a row for each environment."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from coachlite.environments.spaces.actions import DiscreteActions, HybridActions

_BELOW_ONE = float(np.nextafter(np.float32(1), np.float32(0)))


class Output(ABC):
    meaning: ClassVar[str]

    @abstractmethod
    def greedy(self) -> np.ndarray:
        """Returns the action with the highest value, or the most likely action."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Returns a random draw from the action distribution, as `evaluate --stochastic` does."""


@dataclass
class Scores(Output):
    """A score for each discrete choice."""

    scores: np.ndarray
    actions: DiscreteActions
    mask: np.ndarray | None

    def greedy(self) -> np.ndarray:
        return self.actions.best(self.scores, self.mask)

    def sample(self, rng: np.random.Generator, temperature: float = 1.0) -> np.ndarray:
        """Samples from the softmax of the scores, using the Gumbel-max trick."""
        return self.actions.best(self.scores + temperature * rng.gumbel(size=self.scores.shape), self.mask)

    def likelihood(self, action: np.ndarray) -> np.ndarray:
        """Returns, for each row, the probability that `sample` returns that row's `action`."""
        scores = np.where(True if self.mask is None else self.mask, self.scores.astype(float), -np.inf)
        parts = np.split(scores, np.cumsum(self.actions.sizes[:-1], dtype=int), 1)
        rows, probability = np.arange(len(action)), np.ones(len(action))
        for part, choice in zip(parts, action.reshape(len(action), -1).T, strict=True):
            weights = np.exp(part - part.max(1, keepdims=True))
            probability *= weights[rows, choice] / weights.sum(1)
        return probability


class ActionValues(Scores):
    meaning = "action values"


class EnsembleValues(ActionValues):
    """The action values of several heads, as [environment, head, action]. `scores` is the mean over heads."""

    meaning = "an ensemble of action values"

    def __init__(self, heads: np.ndarray, actions: DiscreteActions, mask: np.ndarray | None) -> None:
        super().__init__(heads.sum(1) / heads.shape[1], actions, mask)
        self.heads = heads

    def greedy(self) -> np.ndarray:
        """Returns the action that most heads rank first. Ties go to the action with the higher mean value."""
        choices = self.actions.best(self.heads, None if self.mask is None else self.mask[:, None])
        votes = (choices[..., None] == np.arange(self.scores.shape[-1])).sum(1)
        return self.actions.best(self.scores, votes == votes.max(-1, keepdims=True))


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
        return self.with_noise(rng.standard_normal(self.mean.shape, np.float32))

    def with_noise(self, noise: np.ndarray) -> np.ndarray:
        """Returns the action for a given `noise`, which is a draw from the standard normal distribution."""
        return self.mean + np.exp(self.log_std) * noise

    def likelihood(self, action: np.ndarray) -> np.ndarray:
        """Returns the Gaussian's probability density at each row's `action`."""
        deviation = np.exp(self.log_std.astype(float))
        distance = (action.astype(float) - self.mean) / deviation
        return (np.exp(-0.5 * distance**2) / (deviation * np.sqrt(2 * np.pi))).prod(1)


class SquashedGaussianAction(GaussianAction):
    def greedy(self) -> np.ndarray:
        return np.tanh(super().greedy())

    def with_noise(self, noise: np.ndarray) -> np.ndarray:
        return np.tanh(super().with_noise(noise))

    def likelihood(self, action: np.ndarray) -> np.ndarray:
        inside = np.clip(action.astype(float), -_BELOW_ONE, _BELOW_ONE)  # arctanh is infinite at the bounds
        return super().likelihood(np.arctanh(inside)) / (1 - inside**2).prod(1)


@dataclass
class HybridAction(Output):
    """A distribution over actions that have both discrete and continuous parts.

    For each option of each discrete part, `choices` holds a logit followed by a mean for every continuous
    dimension. The discrete parts are drawn first. The continuous parts are then drawn around the average of
    the chosen options' means.
    """

    meaning = "a distribution of actions with discrete and continuous parts"

    choices: np.ndarray
    log_std: np.ndarray
    actions: HybridActions
    mask: np.ndarray | None

    def greedy(self) -> np.ndarray:
        chosen = self._logits().greedy()
        return self.actions.join(chosen, self._given(chosen).greedy())

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        chosen = self._logits().sample(rng)
        return self.actions.join(chosen, self._given(chosen).sample(rng))

    def _logits(self) -> ActionLogits:
        return ActionLogits(
            self.choices[:, :: 1 + self.actions.continuous.size], self.actions.discrete, self.mask
        )

    def _given(self, chosen: np.ndarray) -> GaussianAction:
        count = len(chosen)
        means = self.choices.reshape(count, -1, 1 + self.actions.continuous.size)[..., 1:]
        picked = means[np.arange(count)[:, None], chosen.reshape(count, -1) + self.actions.discrete.offsets]
        return GaussianAction(picked.sum(1) / picked.shape[1], self.log_std)


@dataclass
class PointAction(Output):
    meaning = "one continuous action"

    action: np.ndarray

    def greedy(self) -> np.ndarray:
        return self.action

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.action
