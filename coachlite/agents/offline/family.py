"""What the agents that learn from a dataset alone have in common."""

from typing import ClassVar

import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.agents.offline.specs import OfflineSpec


class OfflineAgent(OfflineSpec, Agent):
    """A mixin. List it first among a class's bases, before the base class that defines acting."""

    imitates: ClassVar[bool] = False  # if true, the `best` checkpoint is the one nearest to held-out actions

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor | None:
        """The estimated value of each row's action, if the agent learns values. It must change no state."""
        return None
