"""Mnih et al. (2015), "Human-level control through deep reinforcement learning"."""

import tensorflow as tf

from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.agents.value.specs import DQNSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.objectives.temporal_difference import best_value, huber, td_target, value_of


class DQNAgent(DQNSpec, ValueOptimizationAgent):
    """Deep Q-learning from replay, with a target network."""

    def build(self) -> None:
        self.q = self.q_network()
        self.target_q = self.q.target()
        self.optimizer = self.make_optimizer(self.q)

    def next_value(self, batch: Batch) -> tf.Tensor:
        return best_value(self.target_q(batch.next_observation), batch.next_action_mask)

    def target(self, batch: Batch) -> tf.Tensor:
        return td_target(reward=batch.reward, discount=batch.discount, next_value=self.next_value(batch))

    def losses(self, batch: Batch, target: tf.Tensor) -> tuple[tf.Tensor, Signals]:
        """Returns each transition's loss, and signals to log."""
        q = value_of(self.q(batch.observation, training=True), batch.action)
        return huber(target - q), {"q": q, "td_error": tf.abs(target - q)}

    def update(self, batch: Batch, now: Now) -> Signals:
        with self.noise.drawn_by(now.normal):
            target = self.target(batch)

            def loss() -> tuple[tf.Tensor, Signals]:
                losses, signals = self.losses(batch, target)
                value = tf.reduce_mean(batch.weight * losses)
                return value, {"loss": value, **signals}

            signals = self.optimizer.minimize(loss, now.rate("learning_rate"), log_norm=True)
        self.target_q.copy(self.q, when=now.every(self.settings.updates_per_target_copy))
        return signals
