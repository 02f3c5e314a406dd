"""Fujimoto et al. (2018), "Addressing function approximation error in actor-critic methods"."""

from typing import Any, ClassVar

import tensorflow as tf

from coachlite.agents.continuous.ddpg import DDPGAgent
from coachlite.agents.continuous.family import DelaySettings, TargetSettings, delayed
from coachlite.config.agent import AgentSettings
from coachlite.config.document import merge
from coachlite.config.schedules import Rate
from coachlite.config.settings import NonNegative
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.critics import action_values
from coachlite.objectives.continuous_control import smoothed_action


class TD3Settings(DelaySettings, TargetSettings):
    target_noise_std: Rate = 0.2
    """The deviation of the noise on the target's action, where [-1, 1] spans the action's bounds."""
    target_noise_limit: NonNegative = 0.5
    """Where that noise is clipped."""


class TD3Agent(DDPGAgent):
    """Twin delayed DDPG: the lower of two critics, a smoothed target and a slower actor."""

    Settings: ClassVar[type[AgentSettings]] = TD3Settings
    critic_count = 2

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        own = {"agent": {"updates_per_policy_update": 2}, "exploration": {"type": "AdditiveNoise"}}
        return merge(super().defaults(spaces), own)

    def next_value(self, batch: Batch, now: Now) -> tf.Tensor:
        action = self.target_policy(batch.next_observation)
        noise = now.rate("target_noise_std") * now.normal(tf.shape(action))
        action = smoothed_action(action=action, noise=noise, noise_limit=self.settings.target_noise_limit)
        return tf.reduce_min(action_values(self.target_critics, batch.next_observation, action), -1)

    def update(self, batch: Batch, now: Now) -> Signals:
        return self.update_critics(batch, now) | delayed(
            lambda: self.update_policy_and_targets(batch, now),
            now,
            every=self.settings.updates_per_policy_update,
            signals=("policy_loss",),
        )
