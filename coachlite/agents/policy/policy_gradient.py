"""Williams (1992), "Simple statistical gradient-following algorithms for connectionist reinforcement
learning".

There is no critic. The baseline is the rollout's mean return. If a time limit or the rollout's end cuts an
episode short, the baseline is also used to estimate the remaining rewards, so that the episode is not treated
as terminated.
"""

import tensorflow as tf

from coachlite.agents.policy.family import OnPolicyAgent
from coachlite.agents.policy.specs import PolicyGradientSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.network import Network
from coachlite.objectives.policy_gradient import baselined_returns, likelihood_surrogate


class PolicyGradientAgent(PolicyGradientSpec, OnPolicyAgent):
    """REINFORCE: the policy gradient from Monte Carlo returns, with no critic."""

    def build(self) -> None:
        self.policy = Network(self.body_model("actor", *self.actor_head(self.settings.initial_log_std)))
        self.optimizer = self.make_optimizer(self.policy)

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        returns, baseline = baselined_returns(
            reward=rollout.reward, discount=rollout.discount, continues=rollout.continues
        )
        return rollout.decisions(advantage=returns - baseline, discounted_return=returns)

    def update(self, batch: Batch, now: Now) -> Signals:
        advantage = self.advantage(batch)

        def loss() -> tuple[tf.Tensor, Signals]:
            policy = self.distribution(self.policy(batch.observation, training=True), batch.action_mask)
            log_probability, entropy = policy.log_probability(batch.action), policy.entropy()
            surrogate = likelihood_surrogate(log_probability=log_probability, advantage=advantage)
            total = -surrogate - now.rate("entropy_weight") * entropy
            signals = {"policy_loss": -surrogate, "entropy": entropy, "baseline": batch.discounted_return}
            return tf.reduce_mean(batch.weight * total), signals | self.deviation(policy)

        return self.optimizer.minimize(loss, now.rate("learning_rate"), log_norm=True)
