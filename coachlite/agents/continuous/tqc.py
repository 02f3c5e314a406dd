"""Kuznetsov et al. (2020), "Controlling overestimation bias with truncated mixture of continuous
distributional quantile critics"."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from coachlite.agents.continuous.family import TargetSettings
from coachlite.agents.continuous.sac import SACAgent, SoftActorSettings
from coachlite.config.document import Problem, merge
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import Count, PositiveCount
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.critics import action_values, critics_and_targets
from coachlite.objectives.continuous_control import truncated_mixture
from coachlite.objectives.distributional import quantile_huber
from coachlite.objectives.temporal_difference import td_target


class TQCSettings(SoftActorSettings, TargetSettings):
    critics: PositiveCount = 2
    """How many critics pool their quantiles. The paper has 5."""
    quantiles: PositiveCount = 25
    """How many quantiles of the return each critic learns."""
    dropped_quantiles_per_critic: Count = 2
    """The target drops the pool's highest quantiles, this many for each critic. More is more cautious."""


class TQCAgent(SACAgent):
    """Truncated quantile critics: SAC whose target drops the top of the return's distribution."""

    Settings = TQCSettings

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        return merge(super().defaults(spaces), {"agent": {"batch_size": 128}})

    @classmethod
    def conflicts(cls, tuning_parameters: TuningParameters) -> Iterator[Problem]:
        yield from super().conflicts(tuning_parameters)
        agent = tuning_parameters.agent
        if agent.dropped_quantiles_per_critic >= agent.quantiles:
            yield Problem.at(
                "agent.dropped_quantiles_per_critic",
                f"dropping {agent.dropped_quantiles_per_critic} of {agent.quantiles} quantiles leaves "
                "no target; drop fewer, or raise agent.quantiles",
            )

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
        """Of all the atoms, since the critics have learned from truncated targets already."""
        return tf.reduce_mean(action_values(self.critics, observation, action), -1)
