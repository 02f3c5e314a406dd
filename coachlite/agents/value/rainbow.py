"""Hessel et al. (2018), "Rainbow: combining improvements in deep reinforcement learning"."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from coachlite.agents.value.c51 import C51Agent
from coachlite.config.document import Problem, merge
from coachlite.config.sections import TuningParameters
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch
from coachlite.objectives.temporal_difference import greedy_action


class RainbowAgent(C51Agent):
    """C51 with double Q-learning, prioritised replay, three-step returns, and a dueling, noisy network."""

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = {
            "agent": {"n_step": 3},
            "network": {"hidden": [128, 128], "dueling": True, "noisy": True},
            "exploration": {"type": "Greedy"},
            "memory": {"type": "Prioritized", "priority_exponent": 0.5},
        }
        return merge(super().defaults(spaces), own)

    @classmethod
    def conflicts(cls, tuning_parameters: TuningParameters) -> Iterator[Problem]:
        yield from super().conflicts(tuning_parameters)
        if not tuning_parameters.network.noisy and tuning_parameters.exploration.type == "Greedy":
            yield Problem.at(
                "network.noisy",
                "Rainbow explores by its noisy layers alone; without them, set exploration.type to EGreedy",
            )

    def next_action(self, batch: Batch, target_logits: tf.Tensor) -> tf.Tensor:
        return greedy_action(self.mean(self.q(batch.next_observation)), batch.next_action_mask)
