"""Mnih et al. (2016), "Asynchronous methods for deep reinforcement learning", in its synchronous form.

Copies of the environment (`env.num_envs`, `env.num_workers`) replace the paper's actor-learners.
"""

import tensorflow as tf

from coachlite.agents.policy.family import AdvantageAgent
from coachlite.agents.policy.specs import ActorCriticSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.objectives.policy_gradient import likelihood_surrogate
from coachlite.objectives.temporal_difference import generalized_advantage


class ActorCriticAgent(ActorCriticSpec, AdvantageAgent):
    """Advantage actor-critic (A2C): one update from each short rollout."""

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        _, value, next_value = self.actor_critic.over_rollout(rollout)
        advantage = generalized_advantage(
            reward=rollout.reward,
            discount=rollout.discount,
            continues=rollout.continues,
            value=value,
            next_value=next_value,
            gae_lambda=self.settings.gae_lambda,
        )
        return rollout.decisions(advantage=advantage, value_target=advantage + value)

    def update(self, batch: Batch, now: Now) -> Signals:
        advantage = self.advantage(batch)

        def loss() -> tuple[tf.Tensor, Signals]:
            outputs, value = self.actor_critic(batch, training=True)
            policy = self.distribution(outputs, batch.action_mask)
            log_probability = policy.log_probability(batch.action)
            surrogate = likelihood_surrogate(log_probability=log_probability, advantage=advantage)
            value_loss = tf.square(batch.value_target - value[:, 0])
            entropy = policy.entropy()
            total = (
                -surrogate
                + self.settings.value_weight * value_loss
                - now.rate("entropy_weight") * entropy
                + self.bound_penalty(policy)
            )
            signals = {"policy_loss": -surrogate, "value_loss": value_loss, "entropy": entropy}
            return tf.reduce_mean(batch.weight * total), signals | self.deviation(policy)

        return self.optimizer.minimize(loss, self.learning_rates(now), log_norm=True)
