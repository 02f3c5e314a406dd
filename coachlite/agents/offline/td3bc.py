"""Fujimoto and Gu (2021), "A minimalist approach to offline reinforcement learning"."""

import tensorflow as tf

from coachlite.agents.continuous.td3 import TD3Agent
from coachlite.agents.offline.family import OfflineAgent
from coachlite.agents.offline.specs import TD3BCSpec
from coachlite.learning.batch import Batch
from coachlite.networks.action_values import action_values
from coachlite.objectives.offline import cloning_regularized_loss


class TD3BCAgent(TD3BCSpec, OfflineAgent, TD3Agent):
    """TD3 whose actor also stays near the logged actions."""

    def policy_loss(self, batch: Batch, action: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        return cloning_regularized_loss(
            value=value, action=action, logged_action=batch.action, value_weight=self.settings.value_weight
        )

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(action_values(self.critics, observation, action, training=False), -1)
