"""Fujimoto and Gu (2021), "A minimalist approach to offline reinforcement learning"."""

import tensorflow as tf

from coachlite.agents.continuous.td3 import TD3Agent
from coachlite.agents.offline.family import OfflineAgent
from coachlite.config.agent import ActorCriticSettings, OfflineValueSettings
from coachlite.config.schedules import Rate
from coachlite.config.settings import NonNegative, PositiveCount
from coachlite.learning.batch import Batch
from coachlite.networks.critics import action_values
from coachlite.objectives.offline import cloning_regularized_loss


class TD3BCSettings(ActorCriticSettings, OfflineValueSettings):
    value_weight: NonNegative = 2.5
    """The paper's alpha: how much the actor follows its critic, beside the log. 0 is cloning."""
    updates_per_policy_update: PositiveCount = 2
    """Updates of the critics for each one of the actor."""
    target_noise_std: Rate = 0.2
    """The deviation of the noise on the target's action, where [-1, 1] spans the action's bounds."""
    target_noise_limit: NonNegative = 0.5
    """Where that noise is clipped."""


class TD3BCAgent(OfflineAgent, TD3Agent):
    """TD3 whose actor also stays near the logged actions."""

    Settings = TD3BCSettings

    def policy_loss(self, batch: Batch, action: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        return cloning_regularized_loss(
            value=value, action=action, logged_action=batch.action, value_weight=self.settings.value_weight
        )

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(action_values(self.critics, observation, action, training=False), -1)
