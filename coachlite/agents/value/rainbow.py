"""Hessel et al. (2018), "Rainbow: combining improvements in deep reinforcement learning"."""

import tensorflow as tf

from coachlite.agents.value.c51 import C51Agent
from coachlite.agents.value.specs import RainbowSpec
from coachlite.learning.batch import Batch
from coachlite.objectives.temporal_difference import greedy_action


class RainbowAgent(RainbowSpec, C51Agent):
    """C51 with double Q-learning, prioritised replay, three-step returns, and a dueling, noisy network."""

    def next_action(self, batch: Batch, target_logits: tf.Tensor) -> tf.Tensor:
        return greedy_action(self.mean(self.q(batch.next_observation)), batch.next_action_mask)
