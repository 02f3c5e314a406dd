"""Bellemare et al. (2016), "Increasing the action gap: new operators for reinforcement learning"."""

import tensorflow as tf

from coachlite.agents.value.dqn import DQNAgent
from coachlite.agents.value.specs import PALSpec
from coachlite.learning.batch import Batch
from coachlite.objectives.temporal_difference import action_gap, best_value, td_target


class PALAgent(PALSpec, DQNAgent):
    """Persistent advantage learning: DQN that widens the gap between the best action and the others."""

    def target(self, batch: Batch) -> tf.Tensor:
        values, next_values = self.target_q(batch.observation), self.target_q(batch.next_observation)
        next_value = best_value(next_values, batch.next_action_mask)
        bellman = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)
        gap = action_gap(values=values, action=batch.action, mask=batch.action_mask)
        next_gap = action_gap(values=next_values, action=batch.action, mask=batch.next_action_mask)
        # After a termination every action is worth 0, whatever the network says.
        next_gap = tf.where(batch.discount > 0, next_gap, 0.0)
        return bellman - self.settings.gap_weight * tf.minimum(gap, next_gap)
