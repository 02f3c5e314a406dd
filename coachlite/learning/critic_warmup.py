"""Training the critic first, so that a good policy does not follow an untrained critic's advice.

No algorithm knows of this. Its update runs as ever, and what that did to the policy is then taken back.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.errors import PresetError
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.network import Parameters


class CriticWarmup:
    """Stands for the agent before the learner."""

    def __init__(self, agent: Any, steps: int) -> None:
        self.agent, self.steps = agent, steps
        self.settings, self.prepare = agent.settings, agent.prepare
        self._kept_share = tf.Variable(0.0)
        # A temperature or a KL penalty is held too: it would run away while the policy does not answer.
        parts = vars(agent)
        self._held: list[tuple[tf.Variable, Any]] = [
            (part, False)
            for part in parts.values()
            if isinstance(part, tf.Variable) and part.dtype.is_floating
        ]
        networks = [
            (part.flat, _of_critic(name, part))
            for name, part in parts.items()
            if isinstance(part, Parameters)
        ]
        if not any(of_critic.any() for _, of_critic in networks):
            raise PresetError(
                f"schedule.critic_warmup_steps: {self.settings.type} has no critic, so this must be 0."
            )
        self._held += [(flat, of_critic) for flat, of_critic in networks if not of_critic.all()]

    def move_to(self, step: int) -> None:
        self._kept_share.assign(min(max(step / self.steps - 1, 0.0), 1.0))

    def update(self, batch: Batch, now: Now) -> Signals:
        return self._holding(lambda: self.agent.update(batch, now))

    def conclude(self, rollout: Batch, now: Now) -> Signals:
        return self._holding(lambda: self.agent.conclude(rollout, now))

    def _holding(self, learn: Callable[[], Signals]) -> Signals:
        earlier = [variable.read_value() for variable, _ in self._held]
        signals = learn()
        for (variable, of_critic), before in zip(self._held, earlier, strict=True):
            variable.assign(tf.where(of_critic, variable, before + self._kept_share * (variable - before)))
        return signals


def _of_critic(name: str, part: Parameters) -> np.ndarray:
    """A flag for each number in `part`. A body that the actor shares is the actor's."""
    return part.mask(lambda path, shape: "critic" in name or path.startswith("critic")).astype(bool)
