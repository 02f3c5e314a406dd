"""The base class of the agents that learn only from a dataset."""

from typing import ClassVar

import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.agents.offline.specs import OfflineSpec


class OfflineAgent(OfflineSpec, Agent):
    """A mixin for offline agents. In a class's bases, list it before the class that defines acting."""

    # True if the agent only imitates the dataset. Its `best` checkpoint is then the one whose actions are
    # closest to the actions in the held-out data.
    imitates: ClassVar[bool] = False

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor | None:
        """Returns each row's estimated action value, or None if the agent learns no values.

        An override must not change any state.
        """
        return None
