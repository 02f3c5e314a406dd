"""Schulman et al. (2017), "Proximal policy optimization algorithms"."""

from typing import Any

import tensorflow as tf

from coachlite.agents.policy.advantage import AdvantageAgent, AdvantageSettings
from coachlite.config.document import merge
from coachlite.config.schedules import Rate
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.distributions import Distribution
from coachlite.objectives.policy_gradient import clipped_surrogate


class PPOSettings(AdvantageSettings):
    clip_range: Rate = 0.2
    """How far an action's probability ratio may move from 1 and still be rewarded."""


class PPOAgent(AdvantageAgent):
    """Proximal policy optimisation with the clipped objective."""

    Settings = PPOSettings
    reuses_rollouts = True

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = (
            {"epochs": 4, "batch_size": 256}
            if spaces.observations.framed
            else {"epochs": 10, "batch_size": 64}
        )
        return merge(super().defaults(spaces), {"agent": own})

    def old_policy(self, outputs: tf.Tensor, steps: Batch) -> dict[str, tf.Tensor]:
        policy = self.distribution(outputs, steps.action_mask)
        return {"old_log_probability": policy.log_probability(steps.action)}

    def surrogate(
        self, policy: Distribution, advantage: tf.Tensor, batch: Batch, now: Now
    ) -> tuple[tf.Tensor, Signals]:
        log_ratio = policy.log_probability(batch.action) - batch.old_log_probability
        ratio = tf.exp(log_ratio)
        surrogate = clipped_surrogate(ratio=ratio, advantage=advantage, clip_range=now.rate("clip_range"))
        return surrogate, {"kl": ratio - 1 - log_ratio}
