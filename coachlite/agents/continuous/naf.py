"""Gu et al. (2016), "Continuous deep Q-learning with model-based acceleration": its model-free algorithm."""

from functools import cached_property

import tensorflow as tf

from coachlite.agents.continuous.family import DeterministicAgent, regression
from coachlite.agents.continuous.specs import NAFSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.network import Network
from coachlite.objectives.continuous_control import quadratic_advantage, saturation_penalty
from coachlite.objectives.temporal_difference import td_target
from coachlite.policy.predictions import Prediction, QuadraticPeak


class NAFAgent(NAFSpec, DeterministicAgent):
    """Normalised advantage functions: Q-learning with values that are quadratic in the action."""

    acts_with = ("q",)

    def build(self) -> None:
        size = self.spaces.actions.size
        # The network outputs the best action (before tanh), its value, and the curvature's Cholesky factor.
        self.widths = size, 1, size * (size + 1) // 2
        self.q = Network(self.dense_model("q", sum(self.widths)))
        self.target_q = self.q.target()
        self.optimizer = self.make_optimizer(self.q)

    @cached_property
    def prediction(self) -> Prediction:
        return QuadraticPeak(self.spaces.actions.size)

    def action_value(self, outputs: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        unsquashed, value, triangle = tf.split(outputs, self.widths, -1)
        advantage = quadratic_advantage(action=action, best_action=tf.tanh(unsquashed), triangle=triangle)
        return value[:, 0] + advantage

    def update(self, batch: Batch, now: Now) -> Signals:
        _, next_value, _ = tf.split(self.target_q(batch.next_observation), self.widths, -1)
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value[:, 0])

        def loss() -> tuple[tf.Tensor, Signals]:
            outputs = self.q(batch.observation, training=True)
            value, signals = regression(self.action_value(outputs, batch.action)[:, None], target, batch)
            # The paper has no saturation penalty. If values are too high, regression lowers them by moving
            # the predicted best action away from the actions taken. If that saturated the action's tanh, no
            # gradient could move the action back.
            return value + saturation_penalty(outputs[:, : self.spaces.actions.size]), signals

        signals = self.optimizer.minimize(loss, now.rate("learning_rate"), log_norm=True)
        self.target_q.track(self.q, self.settings.target_update_rate)
        return signals
