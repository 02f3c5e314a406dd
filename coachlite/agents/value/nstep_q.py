"""Algorithm S2 of Mnih et al. (2016), "Asynchronous methods for deep reinforcement learning".

Copies of the environment replace the paper's threads.
"""

from coachlite.agents.value.family import RolloutValueAgent
from coachlite.agents.value.specs import NStepQSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals


class NStepQAgent(NStepQSpec, RolloutValueAgent):
    """N-step Q-learning from short rollouts, with a target network and no replay."""

    def build(self) -> None:
        super().build()
        self.target_q = self.q.target()

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        return self.with_returns(rollout, now, bootstrap_from=self.target_q, q_lambda=1.0)

    def update(self, batch: Batch, now: Now) -> Signals:
        signals = super().update(batch, now)
        self.target_q.copy(self.q, when=now.every(self.settings.updates_per_target_copy))
        return signals
