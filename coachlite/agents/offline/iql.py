"""Kostrikov, Nair and Levine (2022), "Offline reinforcement learning with implicit Q-learning".

The value network uses the critics' layer sizes and learning rate. The policy's mean is not squashed.
"""

import tensorflow as tf

from coachlite.agents.continuous.family import regression
from coachlite.agents.offline.family import OfflineAgent
from coachlite.agents.offline.specs import IQLSpec
from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.action_values import action_values, critics_and_targets
from coachlite.networks.dense import mlp, of_critic
from coachlite.networks.distributions import BoundLogStd
from coachlite.networks.network import Network
from coachlite.objectives.offline import advantage_weight, expectile_loss
from coachlite.objectives.temporal_difference import td_target


class IQLAgent(IQLSpec, OfflineAgent, PolicyOptimizationAgent):
    """Implicit Q-learning: learns the values of logged actions only, and imitates the better actions."""

    def build(self) -> None:
        network, shape = self.network_settings, self.observation_shape
        self.policy = Network(self.body_model("actor", *self.actor_head(initial_log_std=0.0), BoundLogStd()))
        self.state_value = Network(mlp("value", of_critic(network), shape, 1, torso=self.torso_layers()))
        self.critics, self.target_critics = critics_and_targets(
            network, inputs=shape[0] + self.spaces.actions.size, count=2, torso=self.torso_layers
        )
        self.policy_optimizer = self.make_optimizer(self.policy)
        self.value_optimizer = self.make_optimizer(self.state_value)
        self.critic_optimizer = self.make_optimizer(self.critics)

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(action_values(self.critics, observation, action, training=False), -1)

    def update(self, batch: Batch, now: Now) -> Signals:
        q = tf.reduce_min(action_values(self.target_critics, batch.observation, batch.action), -1)

        def value_loss() -> tuple[tf.Tensor, Signals]:
            error = q - self.state_value(batch.observation, training=True)[:, 0]
            loss = tf.reduce_mean(batch.weight * expectile_loss(error, self.settings.expectile))
            return loss, {"value_loss": loss}

        def policy_loss() -> tuple[tf.Tensor, Signals]:
            advantage = q - self.state_value(batch.observation)[:, 0]
            weight = batch.weight * advantage_weight(advantage, self.settings.inverse_temperature)
            policy = self.distribution(self.policy(batch.observation, training=True), None)
            loss = -tf.reduce_mean(weight * policy.log_probability(batch.action))
            return loss, {"policy_loss": loss, "advantage": advantage}

        def critic_loss() -> tuple[tf.Tensor, Signals]:
            next_value = self.state_value(batch.next_observation)[:, 0]
            target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)
            return regression(action_values(self.critics, batch.observation, batch.action), target, batch)

        signals = self.value_optimizer.minimize(value_loss, now.critic_rate())
        signals |= self.policy_optimizer.minimize(policy_loss, now.rate("learning_rate"))
        signals |= self.critic_optimizer.minimize(critic_loss, now.critic_rate(), log_norm=True)
        self.target_critics.track(self.critics, self.settings.target_update_rate)
        return signals
