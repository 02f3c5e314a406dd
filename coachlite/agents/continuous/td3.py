"""Fujimoto et al. (2018), "Addressing function approximation error in actor-critic methods"."""

import tensorflow as tf

from coachlite.agents.continuous.ddpg import DDPGAgent
from coachlite.agents.continuous.family import delayed
from coachlite.agents.continuous.specs import TD3Spec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.action_values import action_values
from coachlite.objectives.continuous_control import smoothed_action


class TD3Agent(TD3Spec, DDPGAgent):
    """Twin delayed DDPG: DDPG with two critics, noise on the target action, and fewer actor updates."""

    critic_count = 2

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
