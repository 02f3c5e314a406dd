"""Section 4 of Schulman et al. (2017), "Proximal policy optimization algorithms"."""

from typing import Any

import tensorflow as tf

from coachlite.agents.policy.ppo import PPOAgent
from coachlite.agents.policy.specs import KLPenaltyPPOSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.objectives.policy_gradient import adapted_penalty, penalized_surrogate, weighted_mean


class KLPenaltyPPOAgent(KLPenaltyPPOSpec, PPOAgent):
    """Proximal policy optimisation with an adaptive penalty on the KL divergence."""

    def build(self) -> None:
        super().build()
        self.kl_penalty = tf.Variable(self.settings.initial_kl_penalty, dtype=tf.float32, trainable=False)

    def old_policy(self, outputs: tf.Tensor, steps: Batch) -> dict[str, tf.Tensor]:
        return {"old_outputs": outputs}

    def surrogate(
        self, policy: Any, advantage: tf.Tensor, batch: Batch, now: Now
    ) -> tuple[tf.Tensor, Signals]:
        old = self.distribution(batch.old_outputs, batch.action_mask)
        ratio = tf.exp(policy.log_probability(batch.action) - old.log_probability(batch.action))
        kl = old.kl(policy)
        return penalized_surrogate(ratio=ratio, advantage=advantage, kl=kl, penalty=self.kl_penalty), {}

    def conclude(self, rollout: Batch, now: Now) -> Signals:
        outputs, _ = self.actor_critic(rollout, steps=self.settings.rollout_steps_per_env)
        policy: Any = self.distribution(outputs, rollout.action_mask)
        old = self.distribution(rollout.old_outputs, rollout.action_mask)
        kl = weighted_mean(old.kl(policy), self.row_weights(rollout))
        penalty = adapted_penalty(penalty=self.kl_penalty, kl=kl, target_kl=now.rate("target_kl"))
        self.kl_penalty.assign(penalty)
        return super().conclude(rollout, now) | {"kl": kl, "kl_penalty": penalty}
