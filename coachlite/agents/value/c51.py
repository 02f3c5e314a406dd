"""Bellemare, Dabney and Munos (2017), "A distributional perspective on reinforcement learning"."""

from typing import Annotated, Any, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator

from coachlite.agents.value.dqn import DQNAgent, DQNSettings
from coachlite.config.document import merge
from coachlite.config.settings import Number, PositiveCount
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch
from coachlite.learning.optimizer import Signals
from coachlite.networks.dense import stack
from coachlite.networks.layers import FormulaLayer
from coachlite.networks.network import Network
from coachlite.objectives.distributional import distribution_of, kl_divergence, projected, shifted_atoms
from coachlite.objectives.temporal_difference import greedy_action
from coachlite.policy.formulas import mean_of_atoms
from coachlite.policy.normalization import LARGEST_RETURN


class C51Settings(DQNSettings):
    atoms: Annotated[PositiveCount, Field(ge=2)] = 51
    """How many evenly spaced returns, from `v_min` to `v_max`, are given a probability."""
    v_min: Number = -100.0
    """The lowest discounted return that can be told apart. Any lower one counts as this."""
    v_max: Number = 100.0
    """The highest, likewise. The signal `edge_probability` nears 1 when returns lie beyond either."""

    @model_validator(mode="after")
    def _support_has_a_width(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min is {self.v_min:g}, which must be below v_max, {self.v_max:g}")
        return self


class C51Agent(DQNAgent):
    """Categorical DQN: learns the probability of each of a fixed set of returns."""

    Settings = C51Settings
    weights_depend_on = ("atoms", "v_min", "v_max")

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        support = {"v_min": -LARGEST_RETURN, "v_max": LARGEST_RETURN}
        return merge(super().normalized_defaults(spaces), {"agent": support})

    def q_network(self) -> Network:
        settings = self.settings
        self.support = np.linspace(settings.v_min, settings.v_max, settings.atoms, dtype=np.float32)
        self.mean = FormulaLayer(mean_of_atoms, support=self.support)
        logits = self.q_model(per_action=settings.atoms)
        return Network(logits, acting=stack("values", self.observation_shape, [logits, self.mean]))

    def next_action(self, batch: Batch, target_logits: tf.Tensor) -> tf.Tensor:
        return greedy_action(self.mean(target_logits), batch.next_action_mask)

    def target(self, batch: Batch) -> tf.Tensor:
        logits, support = self.target_q(batch.next_observation), tf.constant(self.support)
        return projected(
            atoms=shifted_atoms(reward=batch.reward, discount=batch.discount, atoms=support),
            probabilities=tf.nn.softmax(distribution_of(logits, self.next_action(batch, logits))),
            support=support,
        )

    def losses(self, batch: Batch, target: tf.Tensor) -> tuple[tf.Tensor, Signals]:
        logits = distribution_of(self.q(batch.observation, training=True), batch.action)
        divergence = kl_divergence(target=target, logits=logits)
        return divergence, {
            "q": self.mean(logits),
            "td_error": tf.abs(divergence),
            "edge_probability": target[:, 0] + target[:, -1],
        }
