"""Bellemare, Dabney and Munos (2017), "A distributional perspective on reinforcement learning"."""

import numpy as np
import tensorflow as tf

from coachlite.agents.value.dqn import DQNAgent
from coachlite.agents.value.specs import C51Spec
from coachlite.learning.batch import Batch
from coachlite.learning.optimizer import Signals
from coachlite.networks.dense import FormulaLayer, stack
from coachlite.networks.network import Network
from coachlite.objectives.distributional import distribution_of, kl_divergence, projected, shifted_atoms
from coachlite.objectives.temporal_difference import greedy_action
from coachlite.policy.formulas import mean_of_atoms


class C51Agent(C51Spec, DQNAgent):
    """Categorical DQN: learns the probability of each of a fixed set of returns."""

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
