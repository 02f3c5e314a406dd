"""Gallici et al. (2025), "Simplifying deep temporal difference learning", with Adam for their RAdam."""

from typing import Any, ClassVar

from coachlite.agents.value.rollout_family import RolloutValueAgent
from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.document import merge
from coachlite.config.settings import Fraction
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now


class PQNSettings(RolloutAgentSettings):
    uses_next_action_mask: ClassVar[bool] = True

    q_lambda: Fraction = 0.65
    """From one-step targets (0) to the longest returns that the rollout holds (1)."""


class PQNAgent(RolloutValueAgent):
    """Parallelised Q-learning: layer normalisation and Q(lambda) in place of replay and a target network."""

    Settings = PQNSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = {
            "agent": {"rollout_steps_per_env": 128, "epochs": 4, "batch_size": 32},
            "network": {"layer_norm": True, "torso_layer_norm": True},
        }
        return merge(super().defaults(spaces), own)

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        return self.with_returns(rollout, now, bootstrap_from=self.q, q_lambda=self.settings.q_lambda)
