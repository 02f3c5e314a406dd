"""Algorithm S2 of Mnih et al. (2016), "Asynchronous methods for deep reinforcement learning".

Environments that step side by side stand in for the paper's threads.
"""

from typing import Any, ClassVar

from coachlite.agents.value.rollout_family import RolloutValueAgent
from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.document import merge
from coachlite.config.settings import PositiveCount
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals


class NStepQSettings(RolloutAgentSettings):
    uses_next_action_mask: ClassVar[bool] = True

    updates_per_target_copy: PositiveCount = 50
    """Updates between copies of the online network into the target network."""


class NStepQAgent(RolloutValueAgent):
    """N-step Q-learning from short rollouts, with a target network and no replay."""

    Settings = NStepQSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = {"agent": {"learning_rate": 1e-3, "rollout_steps_per_env": 5}}
        return merge(super().defaults(spaces), own)

    def build(self) -> None:
        super().build()
        self.target_q = self.q.target()

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        return self.with_returns(rollout, now, bootstrap_from=self.target_q, q_lambda=1.0)

    def update(self, batch: Batch, now: Now) -> Signals:
        signals = super().update(batch, now)
        self.target_q.copy(self.q, when=now.every(self.settings.updates_per_target_copy))
        return signals
