"""Kumar et al. (2020), "Conservative Q-learning for offline reinforcement learning".

This is the paper's CQL(H), with a fixed weight on the penalty. For discrete actions it builds on Double DQN,
while the paper uses QR-DQN. For continuous actions it builds on SAC, but the critics' target has no entropy
bonus. By default, the actor and the critics have the same learning rate.
"""

import math

import tensorflow as tf

from coachlite.agents.continuous.family import regression
from coachlite.agents.continuous.sac import SACAgent
from coachlite.agents.offline.family import OfflineAgent
from coachlite.agents.offline.specs import CQLSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.action_values import action_values
from coachlite.networks.distributions import squashed_sample
from coachlite.networks.network import Network
from coachlite.objectives.offline import discrete_conservative_gap, sampled_conservative_gap
from coachlite.objectives.temporal_difference import greedy_action, huber, td_target, value_of


class CQLAgent(CQLSpec, OfflineAgent, SACAgent):
    """Conservative Q-learning: lowers the values of actions that the dataset does not contain."""

    @property
    def is_discrete(self) -> bool:
        return self.spaces.actions.kind == "discrete"

    def build(self) -> None:
        if not self.is_discrete:
            super().build()
            return
        # The Q-network is stored as `policy`, because the agent acts by treating the Q-values as logits.
        self.policy = Network(self.dense_model("q", self.spaces.actions.size))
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
        """Samples actions both uniformly and from the policy, and returns them with their log densities.

        The actions are [sample, batch, action].
        """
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
        # Stack the logged and the sampled actions, so that the critics need only one forward pass.
        actions = tf.concat([batch.action[None], proposed], 0)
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
