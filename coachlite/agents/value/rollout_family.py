"""Value agents without replay. They learn from the returns in their latest rollout."""

from abc import abstractmethod

import tensorflow as tf

from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.agents.value.specs import RolloutValueSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.network import Network
from coachlite.objectives.temporal_difference import best_value, lambda_return, value_of


class RolloutValueAgent(RolloutValueSpec, ValueOptimizationAgent):
    """Minimises the squared error of `self.q` against the `value_target` that `prepare` gives."""

    def build(self) -> None:
        self.q = self.q_network()
        self.optimizer = self.make_optimizer(self.q)

    @abstractmethod
    def prepare(self, rollout: Batch, now: Now) -> Batch: ...

    def with_returns(self, rollout: Batch, now: Now, *, bootstrap_from: Network, q_lambda: float) -> Batch:
        steps = rollout.flattened()
        with self.noise.drawn_by(now.normal):
            next_value = best_value(bootstrap_from(steps.next_observation), steps.next_action_mask)
        returns = lambda_return(
            reward=rollout.reward,
            discount=rollout.discount,
            continues=rollout.continues,
            next_value=rollout.unflatten(next_value),
            q_lambda=q_lambda,
        )
        return rollout.decisions(value_target=returns)

    def update(self, batch: Batch, now: Now) -> Signals:
        def loss() -> tuple[tf.Tensor, Signals]:
            q = value_of(self.q(batch.observation, training=True), batch.action)
            error = batch.value_target - q
            value = tf.reduce_mean(batch.weight * 0.5 * tf.square(error))
            return value, {"loss": value, "q": q, "td_error": tf.abs(error)}

        with self.noise.drawn_by(now.normal):
            return self.optimizer.minimize(loss, now.rate("learning_rate"), log_norm=True)
