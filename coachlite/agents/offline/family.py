"""What the agents that learn from a dataset alone have in common."""

from typing import ClassVar

import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.agents.offline.specs import OfflineSpec


class OfflineAgent(OfflineSpec, Agent):
    """Goes first among a class's bases, before the family that says how it acts."""

    imitates: ClassVar[bool] = False  # so that the nearer to held-out actions it comes, the better it is

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor | None:
        """What it takes each row's action to be worth, if it learns values. This must change no state."""
        return None
