"""Kumar et al. (2020), "Conservative Q-learning for offline reinforcement learning".

This is CQL(H) with a fixed weight. For discrete actions it builds on Double DQN, where the paper has QR-DQN.
For continuous ones it builds on SAC, with no entropy in the critics' target and by default one learning rate.
"""

import math
from collections.abc import Iterator

import tensorflow as tf

from coachlite.agents.continuous.family import regression
from coachlite.agents.continuous.sac import SACAgent, TemperatureSettings
from coachlite.agents.offline.family import OfflineAgent
from coachlite.config.agent import OfflineValueSettings
from coachlite.config.document import Problem
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import NonNegative, PositiveCount
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.critics import action_values
from coachlite.networks.dense import mlp
from coachlite.networks.distributions import squashed_sample
from coachlite.networks.network import Network
from coachlite.objectives.offline import discrete_conservative_gap, sampled_conservative_gap
from coachlite.objectives.temporal_difference import greedy_action, huber, td_target, value_of
from coachlite.policy.exploration.outputs import ActionLogits, Output, SquashedGaussianAction


class CQLSettings(TemperatureSettings, OfflineValueSettings):
    conservative_weight: NonNegative = 1.0
    """How hard the values of actions that the log did not take are pushed down. It is the paper's alpha, but
    against scaled rewards, and half the `min_q_weight` of its code, whose squared error is not halved."""
    action_samples: PositiveCount = 10
    """For continuous actions: how many of those are drawn uniformly, and as many again from the policy."""


class CQLAgent(OfflineAgent, SACAgent):
    """Conservative Q-learning: lowers the values of actions that the log does not vouch for."""

    Settings = CQLSettings
    action_kinds = ("discrete", "continuous")

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return SquashedGaussianAction if spaces.actions.kind == "continuous" else ActionLogits

    @classmethod
    def conflicts(cls, tuning_parameters: TuningParameters) -> Iterator[Problem]:
        if tuning_parameters.spaces.actions.kind != "discrete":
            return
        agent, network = tuning_parameters.agent, tuning_parameters.network
        is_given = {
            "network.critic_layer_norm": network.critic_layer_norm,
            "network.critic_dropout": network.critic_dropout > 0,
            "network.critic_hidden": network.critic_hidden is not None,
            "agent.critic_learning_rate": agent.critic_learning_rate is not None,
        }
        for key in filter(is_given.get, is_given):
            yield Problem.at(key, "for discrete actions, CQL has no separate critics")
        if not agent.learn_temperature:
            yield Problem.at("agent.learn_temperature", "for discrete actions, CQL has no temperature")
        if not network.squash_mean:
            yield Problem.at("network.squash_mean", "for discrete actions, CQL has no mean")

    @property
    def is_discrete(self) -> bool:
        return self.spaces.actions.kind == "discrete"

    def build(self) -> None:
        if not self.is_discrete:
            super().build()
            return
        # The values are the policy's logits too.
        shape, size = self.observation_shape, self.spaces.actions.size
        self.policy = Network(mlp("q", self.network_settings, shape, size, torso=self.torso_layers()))
        self.target_policy = self.policy.target()
        self.policy_optimizer = self.make_optimizer(self.policy)

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        if self.is_discrete:
            return value_of(self.policy(observation), action)
        return tf.reduce_min(action_values(self.critics, observation, action, training=False), -1)

    def update(self, batch: Batch, now: Now) -> Signals:
        if self.is_discrete:
            return self.update_values(batch, now)
        temperature = self.entropy_weight()
        signals = self.update_conservative_critics(batch, now) | self.update_policy(batch, now, temperature)
        return signals | {"temperature": temperature}

    # Discrete actions.

    def update_values(self, batch: Batch, now: Now) -> Signals:
        next_action = greedy_action(self.policy(batch.next_observation), batch.next_action_mask)
        next_value = value_of(self.target_policy(batch.next_observation), next_action)
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)

        def loss() -> tuple[tf.Tensor, Signals]:
            values = self.policy(batch.observation, training=True)
            q = value_of(values, batch.action)
            gap = discrete_conservative_gap(values=values, action=batch.action, mask=batch.action_mask)
            losses = huber(target - q) + self.settings.conservative_weight * gap
            value = tf.reduce_mean(batch.weight * losses)
            return value, {"loss": value, "conservative_gap": gap, "q": q, "td_error": tf.abs(target - q)}

        signals = self.policy_optimizer.minimize(loss, now.rate("learning_rate"))
        self.target_policy.track(self.policy, self.settings.target_update_rate)
        return signals

    # Continuous actions.

    def proposals(self, observation: tf.Tensor, now: Now) -> tuple[tf.Tensor, tf.Tensor]:
        """Uniform actions and the policy's, as [sample, batch, action], and their log densities."""
        mean, log_std = tf.split(self.policy(observation), 2, axis=-1)
        shape = self.settings.action_samples, *mean.shape
        own, own_density = squashed_sample(mean=mean, log_std=log_std, noise=now.normal(shape))
        uniform = tf.random.stateless_uniform(shape, now.seed(), -1.0, 1.0, alg="philox")
        uniform_density = tf.fill(shape[:2], -shape[2] * math.log(2))
        return tf.concat([uniform, own], 0), tf.concat([uniform_density, own_density], 0)

    def update_conservative_critics(self, batch: Batch, now: Now) -> Signals:
        next_action, _ = self.sample(batch.next_observation, now)
        next_q = tf.reduce_min(action_values(self.target_critics, batch.next_observation, next_action), -1)
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_q)
        proposed, log_density = self.proposals(batch.observation, now)
        actions = tf.concat([batch.action[None], proposed], 0)  # so that one pass values them all
        count, rows, size = actions.shape

        def loss() -> tuple[tf.Tensor, Signals]:
            observations = tf.tile(batch.observation, [count, 1])
            q = action_values(self.critics, observations, tf.reshape(actions, [-1, size]))
            q = tf.reshape(q, [count, rows, -1])
            error, signals = regression(q[0], target, batch)
            gap = sampled_conservative_gap(sampled=q[1:], log_density=log_density, logged=q[0])
            penalty = tf.reduce_mean(batch.weight * tf.reduce_sum(gap, -1))
            return error + self.settings.conservative_weight * penalty, signals | {"conservative_gap": gap}

        signals = self.critic_optimizer.minimize(loss, now.critic_rate(), log_norm=True)
        self.target_critics.track(self.critics, self.settings.target_update_rate)
        return signals

    def policy_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(action_values(self.critics, observation, action), -1)
