"""Gallici et al. (2025), "Simplifying deep temporal difference learning", with Adam instead of RAdam."""

from coachlite.agents.value.family import RolloutValueAgent
from coachlite.agents.value.specs import PQNSpec
from coachlite.learning.batch import Batch, Now


class PQNAgent(PQNSpec, RolloutValueAgent):
    """Parallelised Q-learning: layer normalisation and Q(lambda) in place of replay and a target network."""

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        return self.with_returns(rollout, now, bootstrap_from=self.q, q_lambda=self.settings.q_lambda)
