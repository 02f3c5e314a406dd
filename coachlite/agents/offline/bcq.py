"""Fujimoto et al. (2019), "Benchmarking batch deep reinforcement learning algorithms".

The Q-network and the imitation network share all layers except the last. In the paper they share only the
convolutions.
"""

import keras
import tensorflow as tf

from coachlite.agents.offline.family import OfflineAgent
from coachlite.agents.offline.specs import BCQSpec
from coachlite.agents.value.family import ValueOptimizationAgent
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.dense import FormulaLayer, stack
from coachlite.networks.network import Network
from coachlite.objectives.temporal_difference import greedy_action, huber, td_target, value_of
from coachlite.policy.formulas import constrained_values

_LOGIT_PENALTY = 0.01


class BCQAgent(BCQSpec, OfflineAgent, ValueOptimizationAgent):
    """Batch-constrained Q-learning: Double DQN among the actions that are likely in the dataset."""

    def build(self) -> None:
        model = self.dense_model("q", 2 * self.spaces.actions.size)  # for each action, a value and a logit
        self.constraint = FormulaLayer(constrained_values, threshold=self.settings.threshold)
        self.q = Network(model, acting=stack("acting", self.observation_shape, [model, self.constraint]))
        self.target_q = self.q.target()
        self.optimizer = self.make_optimizer(self.q)

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return value_of(tf.split(self.q(observation), 2, -1)[0], action)

    def update(self, batch: Batch, now: Now) -> Signals:
        scores = self.constraint.formula(keras.ops, self.q(batch.next_observation))
        next_values, _ = tf.split(self.target_q(batch.next_observation), 2, -1)
        next_value = value_of(next_values, greedy_action(scores, batch.next_action_mask))
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)

        def loss() -> tuple[tf.Tensor, Signals]:
            values, logits = tf.split(self.q(batch.observation, training=True), 2, -1)
            q = value_of(values, batch.action)
            # The imitation loss ignores the action mask. The network therefore learns a low probability for
            # an action that is never allowed.
            imitation = -value_of(tf.nn.log_softmax(logits), batch.action)
            penalty = _LOGIT_PENALTY * tf.reduce_mean(tf.square(logits), -1)
            value = tf.reduce_mean(batch.weight * (huber(target - q) + imitation + penalty))
            return value, {"loss": value, "imitation_loss": imitation, "q": q, "td_error": tf.abs(target - q)}

        signals = self.optimizer.minimize(loss, now.rate("learning_rate"), log_norm=True)
        self.target_q.track(self.q, self.settings.target_update_rate)
        return signals
