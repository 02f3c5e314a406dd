"""Lillicrap et al. (2016), "Continuous control with deep reinforcement learning".

This is the variant that Fujimoto et al. (2018) compare against. The action enters the critic's first layer,
and there is no batch normalisation. By default there is no weight decay, and the actor and the critic have
the same learning rate.
"""

from typing import ClassVar

import keras
import tensorflow as tf

from coachlite.agents.continuous.family import DeterministicAgent, regression
from coachlite.agents.continuous.specs import DDPGSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.action_values import action_values, before_tanh, critics_and_targets
from coachlite.networks.dense import Dense, hidden_layers, stack
from coachlite.networks.network import Network
from coachlite.objectives.temporal_difference import td_target


class DDPGAgent(DDPGSpec, DeterministicAgent):
    """Deep deterministic policy gradient: an actor that follows its critic's gradient."""

    acts_with = ("policy",)
    critic_count: ClassVar[int] = 1

    def build(self) -> None:
        network, size = self.network_settings, self.spaces.actions.size
        # Small initial weights in the last layer keep tanh from starting saturated.
        head = [Dense(size, gain=0.01, activation="tanh", name="output")]
        if inverse := before_tanh(network, size):
            head = [Dense(size, gain=0.01, name="output"), *inverse, keras.layers.Activation("tanh")]
        self.policy = Network(
            stack("actor", self.observation_shape, [*self.torso_layers(), *hidden_layers(network), *head])
        )
        self.target_policy = self.policy.target()
        self.critics, self.target_critics = critics_and_targets(
            network, inputs=self.observation_shape[0] + size, count=self.critic_count, torso=self.torso_layers
        )
        self.policy_optimizer = self.make_optimizer(self.policy)
        self.critic_optimizer = self.make_optimizer(self.critics)

    def update(self, batch: Batch, now: Now) -> Signals:
        return self.update_critics(batch, now) | self.update_policy_and_targets(batch, now)

    def next_value(self, batch: Batch, now: Now) -> tf.Tensor:
        next_action = self.target_policy(batch.next_observation)
        return action_values(self.target_critics, batch.next_observation, next_action)[:, 0]

    def update_critics(self, batch: Batch, now: Now) -> Signals:
        target = td_target(
            reward=batch.reward, discount=batch.discount, next_value=self.next_value(batch, now)
        )

        def loss() -> tuple[tf.Tensor, Signals]:
            return regression(action_values(self.critics, batch.observation, batch.action), target, batch)

        return self.critic_optimizer.minimize(loss, now.critic_rate(), log_norm=True)

    def policy_loss(self, batch: Batch, action: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_mean(value)

    def update_policy_and_targets(self, batch: Batch, now: Now) -> Signals:
        def loss() -> tuple[tf.Tensor, Signals]:
            action = self.policy(batch.observation, training=True)
            # Only the first critic is needed. Calling the critics directly lets the compiler drop the others,
            # whereas `action_values` would concatenate the outputs of them all.
            first_critic, *_ = self.critics(tf.concat([batch.observation, action], -1), training=True)
            value = self.policy_loss(batch, action, first_critic)
            return value, {"policy_loss": value}

        signals = self.policy_optimizer.minimize(loss, now.rate("learning_rate"))
        self.target_policy.track(self.policy, self.settings.target_update_rate)
        self.target_critics.track(self.critics, self.settings.target_update_rate)
        return signals
