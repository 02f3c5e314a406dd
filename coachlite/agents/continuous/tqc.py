"""Kuznetsov et al. (2020), "Controlling overestimation bias with truncated mixture of continuous
distributional quantile critics"."""

import tensorflow as tf

from coachlite.agents.continuous.sac import SACAgent
from coachlite.agents.continuous.specs import TQCSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.action_values import action_values, critics_and_targets
from coachlite.objectives.continuous_control import truncated_mixture
from coachlite.objectives.distributional import quantile_huber
from coachlite.objectives.temporal_difference import td_target


class TQCAgent(TQCSpec, SACAgent):
    """Truncated quantile critics: SAC whose target drops the top of the return's distribution."""

    def build_critics(self, inputs: int) -> None:
        self.critics, self.target_critics = critics_and_targets(
            self.network_settings,
            inputs=inputs,
            count=self.settings.critics,
            outputs=self.settings.quantiles,
            torso=self.torso_layers,
        )

    def update_critics(
        self, batch: Batch, now: Now, next_action: tf.Tensor, next_bonus: tf.Tensor
    ) -> Signals:
        count = self.settings.critics
        next_atoms = truncated_mixture(
            atoms=action_values(self.target_critics, batch.next_observation, next_action),
            dropped=count * self.settings.dropped_quantiles_per_critic,
        )
        target = td_target(
            reward=batch.reward[:, None],
            discount=batch.discount[:, None],
            next_value=next_atoms + next_bonus[:, None],
        )

        def loss() -> tuple[tf.Tensor, Signals]:
            atoms = action_values(self.critics, batch.observation, batch.action)
            losses = [quantile_huber(target=target, quantiles=own) for own in tf.split(atoms, count, -1)]
            value = tf.reduce_mean(batch.weight * tf.add_n(losses)) / atoms.shape[-1]
            q = tf.reduce_mean(atoms, -1)
            return value, {"critic_loss": value, "q": q, "td_error": tf.abs(tf.reduce_mean(target, -1) - q)}

        signals = self.critic_optimizer.minimize(loss, now.critic_rate(), log_norm=True)
        self.target_critics.track(self.critics, self.settings.target_update_rate)
        return signals

    def policy_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns the mean of all the critics' quantiles. The highest are dropped only in the target."""
        return tf.reduce_mean(action_values(self.critics, observation, action), -1)
