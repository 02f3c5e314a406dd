"""What the agents that learn from a dataset alone have in common."""

from typing import Any, ClassVar

import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.environments.spaces.description import Spaces


class OfflineAgent(Agent):
    """Goes first among a class's bases, before the family that says how it acts."""

    learns_offline = True
    imitates: ClassVar[bool] = False  # so that the nearer to held-out actions it comes, the better it is

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        return {
            "agent": {"normalize_observation": not spaces.observations.framed},
            "schedule": {"total_steps": 30_000},
        }

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor | None:
        """What it takes each row's action to be worth, if it learns values. This must change no state."""
        return None
