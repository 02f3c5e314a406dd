"""Schulman et al. (2017), "Proximal policy optimization algorithms"."""

from typing import Any

import tensorflow as tf

from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.agents.settings import RolloutAgentSettings
from coachlite.config.document import merge
from coachlite.config.schedules import Rate
from coachlite.config.settings import Fraction, NonNegative, Number
from coachlite.environments.spaces import Spaces
from coachlite.networks.batch import Batch, Now
from coachlite.networks.dense import SideBySide
from coachlite.networks.network import Network
from coachlite.networks.optimizer import Adam, Signals
from coachlite.objectives.policy_gradient import clipped_surrogate, standardized
from coachlite.objectives.returns import generalized_advantage


class PPOSettings(RolloutAgentSettings):
    clip_range: Rate = 0.2
    """How far an action's probability ratio may move from 1 and still be rewarded."""
    gae_lambda: Fraction = 0.95
    """From one-step advantages (0) to whole returns (1)."""
    entropy_weight: Rate = 0.0
    """The bonus for a policy that stays undecided."""
    value_weight: NonNegative = 0.5
    """The weight of the critic's loss."""
    normalize_advantage: bool = True
    """Standardise the advantages of each minibatch."""
    initial_log_std: Number = 0.0
    """The log deviation that continuous actions start with, where [-1, 1] spans their bounds."""


class PPOAgent(PolicyOptimizationAgent):
    """Proximal policy optimisation with the clipped objective."""

    Settings = PPOSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = {
            "agent": {"epochs": 10, "batch_size": 64, "max_gradient_norm": 0.5},
            "network": {"hidden": [64, 64], "activation": "tanh"},
        }
        return merge(super().defaults(spaces), own)

    def build(self) -> None:
        actor = self.actor_model(self.settings.initial_log_std)
        self.policy = Network(SideBySide(actor, self.critic_model()), acting=actor)
        self.optimizer = Adam(self.policy, max_gradient_norm=self.settings.max_gradient_norm, epsilon=1e-5)

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        steps = rollout.flattened()
        outputs, value = self.policy(steps.observation)
        _, next_value = self.policy(steps.next_observation)
        value = rollout.unflatten(value[:, 0])
        advantage = generalized_advantage(
            reward=rollout.reward,
            discount=rollout.discount,
            continues=rollout.continues,
            value=value,
            next_value=rollout.unflatten(next_value[:, 0]),
            gae_lambda=self.settings.gae_lambda,
        )
        log_probability = self.distribution(outputs, steps.action_mask).log_probability(steps.action)
        return rollout.decisions(
            advantage=advantage,
            value_target=advantage + value,
            old_log_probability=rollout.unflatten(log_probability),
        )

    def update(self, batch: Batch, now: Now) -> Signals:
        advantage = standardized(batch.advantage) if self.settings.normalize_advantage else batch.advantage

        def loss() -> tuple[tf.Tensor, Signals]:
            outputs, value = self.policy(batch.observation, training=True)
            policy = self.distribution(outputs, batch.action_mask)
            log_ratio = policy.log_probability(batch.action) - batch.old_log_probability
            ratio = tf.exp(log_ratio)
            surrogate = clipped_surrogate(ratio=ratio, advantage=advantage, clip_range=now.rate("clip_range"))
            value_loss = tf.square(batch.value_target - value[:, 0])
            entropy = policy.entropy()
            total = (
                -surrogate + self.settings.value_weight * value_loss - now.rate("entropy_weight") * entropy
            )
            signals = {
                "policy_loss": -surrogate,
                "value_loss": value_loss,
                "entropy": entropy,
                "kl": ratio - 1 - log_ratio,
            }
            return tf.reduce_mean(batch.weight * total), signals

        return self.optimizer.minimize(loss, now.rate("learning_rate"))
