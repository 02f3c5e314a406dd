"""Haarnoja et al. (2018), "Soft actor-critic algorithms and applications"."""

import math
from typing import Any

import tensorflow as tf

from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.agents.settings import ReplayAgentSettings
from coachlite.config.document import merge
from coachlite.config.settings import Fraction, Number, Positive
from coachlite.environments.spaces import Spaces
from coachlite.exploration.outputs import Output, SquashedGaussianAction
from coachlite.networks.batch import Batch, Now
from coachlite.networks.dense import SideBySide, mlp
from coachlite.networks.distributions import squashed_sample
from coachlite.networks.layers import BoundLogStd
from coachlite.networks.network import Network, Parameters
from coachlite.networks.optimizer import Adam, Signals
from coachlite.objectives.temporal_difference import td_target


class SACSettings(ReplayAgentSettings):
    target_update_rate: Fraction = 0.005
    """How far the target critics move towards the critics after each update."""
    initial_temperature: Positive = 1.0
    """The weight of entropy at the start. It is learned from there."""
    target_entropy_per_dimension: Number = -1.0
    """The entropy that the temperature steers towards, for each dimension of the action."""


class SACAgent(PolicyOptimizationAgent):
    """Soft actor-critic, with twin critics and a learned temperature."""

    Settings = SACSettings
    action_kinds = ("continuous",)
    needs_bounded_actions = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        return merge(super().defaults(spaces), {"schedule": {"total_steps": 30_000, "heatup_steps": 100}})

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return SquashedGaussianAction

    def build(self) -> None:
        network, size = self.network_settings, self.spaces.actions.size
        critic_input = (self.observation_shape[0] + size,)
        self.policy = Network(mlp("actor", network, self.observation_shape, 2 * size, BoundLogStd()))
        self.critics = Network(SideBySide(*(mlp(f"critic_{n}", network, critic_input, 1) for n in (1, 2))))
        self.target_critics = self.critics.target()
        self.temperature = Parameters(log=math.log(self.settings.initial_temperature))
        self.policy_optimizer = Adam(self.policy, max_gradient_norm=self.settings.max_gradient_norm)
        self.critic_optimizer = Adam(self.critics, max_gradient_norm=self.settings.max_gradient_norm)
        self.temperature_optimizer = Adam(self.temperature)

    def sample(self, observation: tf.Tensor, now: Now) -> tuple[tf.Tensor, tf.Tensor]:
        mean, log_std = tf.split(self.policy(observation), 2, axis=-1)
        return squashed_sample(mean=mean, log_std=log_std, noise=now.normal(tf.shape(mean)))

    @staticmethod
    def values(critics: Network, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """[batch, critic]"""
        return tf.concat(critics(tf.concat([observation, action], -1)), -1)

    def update(self, batch: Batch, now: Now) -> Signals:
        learning_rate, temperature = now.rate("learning_rate"), tf.exp(self.temperature["log"])
        next_action, next_log_density = self.sample(batch.next_observation, now)
        next_q = tf.reduce_min(self.values(self.target_critics, batch.next_observation, next_action), -1)
        soft_value = next_q - temperature * next_log_density
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=soft_value)

        def critic_loss() -> tuple[tf.Tensor, Signals]:
            q = self.values(self.critics, batch.observation, batch.action)
            error = target[:, None] - q
            value = tf.reduce_mean(batch.weight * 0.5 * tf.reduce_sum(tf.square(error), -1))
            return value, {"critic_loss": value, "q": q, "td_error": tf.reduce_mean(tf.abs(error), -1)}

        def policy_loss() -> tuple[tf.Tensor, Signals]:
            action, log_density = self.sample(batch.observation, now)
            q = tf.reduce_min(self.values(self.critics, batch.observation, action), -1)
            value = tf.reduce_mean(temperature * log_density - q)
            return value, {"policy_loss": value, "entropy": -tf.reduce_mean(log_density)}

        def temperature_loss() -> tuple[tf.Tensor, Signals]:
            target_entropy = self.settings.target_entropy_per_dimension * self.spaces.actions.size
            return self.temperature["log"] * (signals["entropy"] - target_entropy), {
                "temperature": temperature
            }

        signals = self.critic_optimizer.minimize(critic_loss, learning_rate)
        signals |= self.policy_optimizer.minimize(policy_loss, learning_rate)
        signals |= self.temperature_optimizer.minimize(temperature_loss, learning_rate)
        self.target_critics.track(self.critics, self.settings.target_update_rate)
        return signals
