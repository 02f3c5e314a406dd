"""Pomerleau (1991), "Efficient training of artificial neural networks for autonomous navigation".

For continuous actions, the policy is a Gaussian whose standard deviations do not depend on the state. Its
mean is therefore fitted by least squares.
"""

import tensorflow as tf

from coachlite.agents.offline.family import OfflineAgent
from coachlite.agents.offline.specs import BCSpec
from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.network import Network


class BCAgent(BCSpec, OfflineAgent, PolicyOptimizationAgent):
    """Behavioural cloning: maximises the likelihood of the dataset's actions, and ignores the rewards."""

    imitates = True

    def build(self) -> None:
        # The standard deviation is bounded, since an action that never varies would drive it to zero.
        head = self.actor_head(initial_log_std=0.0, bounds_log_std=True)
        self.policy = Network(self.body_model("actor", *head))
        self.optimizer = self.make_optimizer(self.policy)

    def update(self, batch: Batch, now: Now) -> Signals:
        def loss() -> tuple[tf.Tensor, Signals]:
            policy = self.distribution(self.policy(batch.observation, training=True), batch.action_mask)
            value = -tf.reduce_mean(batch.weight * policy.log_probability(batch.action))
            return value, {"loss": value, "entropy": policy.entropy()}

        return self.optimizer.minimize(loss, now.rate("learning_rate"), log_norm=True)
