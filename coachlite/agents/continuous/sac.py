"""Haarnoja et al. (2018), "Soft actor-critic algorithms and applications".

DroQ (Hiraoka et al., 2022) is SAC with particular settings: see the preset `pendulum_droq`.
"""

import math
from typing import ClassVar

import keras
import tensorflow as tf

from coachlite.agents.continuous.family import delayed, regression
from coachlite.agents.continuous.specs import SACSpec
from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Adam, Signals
from coachlite.networks.action_values import action_values, before_tanh, critics_and_targets
from coachlite.networks.distributions import BoundLogStd, squashed_sample
from coachlite.networks.network import Network, Parameters
from coachlite.objectives.temporal_difference import td_target


class SACAgent(SACSpec, PolicyOptimizationAgent):
    """Soft actor-critic, with twin critics and a learned temperature."""

    adam_betas: ClassVar[tuple[float, float]] = 0.9, 0.999

    def build(self) -> None:
        size = self.spaces.actions.size
        self.policy = Network(self.soft_actor_model(outputs=2 * size))
        self.build_critics(inputs=self.observation_shape[0] + size)
        self.temperature = Parameters(log=math.log(self.settings.initial_temperature))
        self.policy_optimizer = self.make_optimizer(self.policy, betas=self.adam_betas)
        self.critic_optimizer = self.make_optimizer(self.critics, betas=self.adam_betas)
        self.temperature_optimizer = Adam(self.temperature)

    def soft_actor_model(self, outputs: int) -> keras.Model:
        head = before_tanh(self.network_settings, self.spaces.actions.size)
        return self.dense_model("actor", outputs, *head, BoundLogStd())

    def build_critics(self, inputs: int) -> None:
        self.critics, self.target_critics = critics_and_targets(
            self.network_settings, inputs=inputs, count=2, torso=self.torso_layers
        )

    def sample(
        self, observation: tf.Tensor, now: Now, *, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        mean, log_std = tf.split(self.policy(observation, training=training), 2, axis=-1)
        return squashed_sample(mean=mean, log_std=log_std, noise=now.normal(tf.shape(mean)))

    def entropy_weight(self) -> tf.Tensor:
        if self.settings.learn_temperature:
            return tf.exp(self.temperature["log"])
        # The setting is read directly, because --init-from may have loaded another value into `temperature`.
        return tf.constant(self.settings.initial_temperature)

    def update(self, batch: Batch, now: Now) -> Signals:
        temperature = self.entropy_weight()
        next_action, next_log_density = self.sample(batch.next_observation, now)
        signals = self.update_critics(batch, now, next_action, next_bonus=-temperature * next_log_density)
        signals |= delayed(
            lambda: self.update_policy(batch, now, temperature),
            now,
            every=self.settings.updates_per_policy_update,
            signals=("policy_loss", "entropy"),
        )
        return signals | {"temperature": temperature}

    def update_critics(
        self, batch: Batch, now: Now, next_action: tf.Tensor, next_bonus: tf.Tensor
    ) -> Signals:
        """Takes one step on the critics. `next_bonus` is the entropy bonus of `next_action`."""
        next_q = tf.reduce_min(action_values(self.target_critics, batch.next_observation, next_action), -1)
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_q + next_bonus)

        def loss() -> tuple[tf.Tensor, Signals]:
            return regression(action_values(self.critics, batch.observation, batch.action), target, batch)

        signals = self.critic_optimizer.minimize(loss, now.critic_rate(), log_norm=True)
        self.target_critics.track(self.critics, self.settings.target_update_rate)
        return signals

    def policy_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        combine = tf.reduce_min if self.settings.policy_value == "min" else tf.reduce_mean
        return combine(action_values(self.critics, observation, action), -1)

    def update_policy(self, batch: Batch, now: Now, temperature: tf.Tensor) -> Signals:
        def policy_loss() -> tuple[tf.Tensor, Signals]:
            action, log_density = self.sample(batch.observation, now, training=True)
            loss = tf.reduce_mean(temperature * log_density - self.policy_value(batch.observation, action))
            return loss, {"policy_loss": loss, "entropy": -tf.reduce_mean(log_density)}

        def temperature_loss() -> tuple[tf.Tensor, Signals]:
            target_entropy = self.settings.target_entropy_per_dimension * self.spaces.actions.size
            return self.temperature["log"] * (signals["entropy"] - target_entropy), {}

        signals = self.policy_optimizer.minimize(policy_loss, now.rate("learning_rate"))
        if self.settings.learn_temperature:
            self.temperature_optimizer.minimize(temperature_loss, now.rate("learning_rate"))
        return signals
