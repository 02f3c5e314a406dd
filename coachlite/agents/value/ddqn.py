"""Van Hasselt, Guez and Silver (2016), "Deep reinforcement learning with double Q-learning"."""

import tensorflow as tf

from coachlite.agents.value.dqn import DQNAgent
from coachlite.agents.value.specs import DDQNSpec
from coachlite.learning.batch import Batch
from coachlite.objectives.temporal_difference import greedy_action, value_of


class DDQNAgent(DDQNSpec, DQNAgent):
    """Double DQN: the online network picks the next action, and the target network values it."""

    def next_value(self, batch: Batch) -> tf.Tensor:
        action = greedy_action(self.q(batch.next_observation), batch.next_action_mask)
        return value_of(self.target_q(batch.next_observation), action)
