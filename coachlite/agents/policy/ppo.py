"""Schulman et al. (2017), "Proximal policy optimization algorithms"."""

import numpy as np
import tensorflow as tf

from coachlite.agents.policy.family import AdvantageAgent
from coachlite.agents.policy.specs import PPOSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import STOP, Signals
from coachlite.networks.actor_critic import preserve_outputs
from coachlite.networks.distributions import Distribution
from coachlite.objectives.policy_gradient import clipped_surrogate, weighted_mean
from coachlite.objectives.temporal_difference import generalized_advantage

_KL_TOLERANCE = 1.5  # Stable-Baselines3's factor, so that `target_kl` means the same in both libraries


class PPOAgent(PPOSpec, AdvantageAgent):
    """Proximal policy optimisation with the clipped objective."""

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        """Computes the advantages (equation 11) and the old policy's outputs, once for each rollout."""
        steps = rollout.flattened()
        outputs, value, next_value = self.actor_critic.over_rollout(rollout)
        advantage = generalized_advantage(
            reward=rollout.reward,
            discount=rollout.discount,
            continues=rollout.continues,
            value=value,
            next_value=next_value,
            gae_lambda=self.settings.gae_lambda,
        )
        old = {name: rollout.unflatten(column) for name, column in self.old_policy(outputs, steps).items()}
        return rollout.decisions(advantage=advantage, value_target=advantage + value, **old)

    def old_policy(self, outputs: tf.Tensor, steps: Batch) -> dict[str, tf.Tensor]:
        policy = self.distribution(outputs, steps.action_mask)
        return {"old_log_probability": policy.log_probability(steps.action)}

    def surrogate(
        self, policy: Distribution, advantage: tf.Tensor, batch: Batch, now: Now
    ) -> tuple[tf.Tensor, Signals]:
        """Returns each transition's clipped objective (equation 7), and signals to log."""
        log_ratio = policy.log_probability(batch.action) - batch.old_log_probability
        ratio = tf.exp(log_ratio)
        clip_range = now.rate("clip_range")
        surrogate = clipped_surrogate(ratio=ratio, advantage=advantage, clip_range=clip_range)
        signals = {"kl": ratio - 1 - log_ratio, "clip_fraction": tf.abs(ratio - 1) > clip_range}
        if self.settings.target_kl is not None:
            moved = weighted_mean(signals["kl"], self.row_weights(batch))
            signals[STOP] = moved > _KL_TOLERANCE * now.rate("target_kl")
        return surrogate, signals

    def update(self, batch: Batch, now: Now) -> Signals:
        """Takes one gradient step on the combined loss (equation 9)."""
        advantage = self.advantage(batch)

        def loss() -> tuple[tf.Tensor, Signals]:
            outputs, value = self.actor_critic(batch, training=True)
            policy = self.distribution(outputs, batch.action_mask)
            surrogate, own_signals = self.surrogate(policy, advantage, batch, now)
            value_loss = tf.square(batch.value_target - value[:, 0])
            entropy = policy.entropy()
            total = (
                -surrogate
                + self.settings.value_weight * value_loss
                - now.rate("entropy_weight") * entropy
                + self.bound_penalty(policy)
            )
            signals = {"policy_loss": -surrogate, "value_loss": value_loss, "entropy": entropy}
            return tf.reduce_mean(batch.weight * total), signals | own_signals | self.deviation(policy)

        return self.optimizer.minimize(loss, self.learning_rates(now), log_norm=True)

    def update_normalizer(self, observations: np.ndarray) -> None:
        """Updates the observation statistics, and adjusts the weights so that the outputs stay the same.

        This is not in the paper. Without it, new statistics would change the policy more than PPO's steps do.
        """
        assert self.normalizer
        centre, scale = self.normalizer.centre, self.normalizer.scale
        super().update_normalizer(observations)
        if self.tuning_parameters.normalization == "relative" and self.network_settings.torso == "dense":
            shift = self.normalizer.centre - centre
            preserve_outputs(self.policy, old_scale=scale, scale=self.normalizer.scale, centre_shift=shift)
