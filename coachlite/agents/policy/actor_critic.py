"""Mnih et al. (2016), "Asynchronous methods for deep reinforcement learning", in its synchronous form.

Copies of the environment (`env.num_envs`, `env.num_workers`) stand in for the paper's actor-learners.
"""

from typing import Any

import tensorflow as tf

from coachlite.agents.policy.advantage import AdvantageAgent, AdvantageSettings
from coachlite.config.document import merge
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.distributions import Distribution
from coachlite.objectives.policy_gradient import likelihood_surrogate


class ActorCriticAgent(AdvantageAgent):
    """Advantage actor-critic (A2C): one update from each short rollout."""

    Settings = AdvantageSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = {
            "learning_rate": 1e-3,
            "rollout_steps_per_env": 16,
            "gae_lambda": 1.0,  # the paper's n-step returns
            "normalize_advantage": False,
            # A Gaussian's entropy has no ceiling, so a bonus can widen it without end.
            "entropy_weight": 0.0 if spaces.actions.kind == "continuous" else 0.01,
        }
        return merge(super().defaults(spaces), {"agent": own})

    def surrogate(
        self, policy: Distribution, advantage: tf.Tensor, batch: Batch, now: Now
    ) -> tuple[tf.Tensor, Signals]:
        log_probability = policy.log_probability(batch.action)
        return likelihood_surrogate(log_probability=log_probability, advantage=advantage), {}
