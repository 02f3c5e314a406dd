"""An actor that learns from a critic's advantages. Subclasses give the actor's objective."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.agents.policy.on_policy import OnPolicyAgent, OnPolicySettings
from coachlite.agents.policy.wiring import (
    FeedForward,
    Recurrent,
    actor_and_critic,
    recurrence_objections,
    wiring_of,
)
from coachlite.config.document import Problem
from coachlite.config.sections import TuningParameters
from coachlite.config.settings import Fraction, NonNegative
from coachlite.environments.spaces.description import Situation, Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Adam, Signals
from coachlite.networks.distributions import DiagonalGaussian, Distribution
from coachlite.networks.shared_body import RecurrentNetworkSettings
from coachlite.objectives.policy_gradient import bound_loss
from coachlite.objectives.returns import generalized_advantage
from coachlite.policy.exploration.policies import Exploration

_CRITIC_RESOLUTION = 0.01


class AdvantageSettings(OnPolicySettings):
    gae_lambda: Fraction = 0.95
    """From one-step advantages (0) to whole returns (1)."""
    value_weight: NonNegative = 0.5
    """The weight of the critic's loss."""
    bound_weight: NonNegative = 0.0
    """The weight of a penalty on mean actions beyond their bounds, where all draws are clipped alike and
    no gradient would bring them back. Only for continuous actions that are all bounded."""


class AdvantageAgent(OnPolicyAgent):
    NetworkSettings = RecurrentNetworkSettings

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        """For PPO in both its forms."""
        if spaces.observations.framed or not cls.reuses_rollouts:
            return {}
        own: dict[str, Any] = {
            "learning_rate": {"from": 1e-3, "to": 0},
            "rollout_steps_per_env": 1024,
            "batch_size": 128,
        }
        if spaces.actions.kind != "continuous":
            own["entropy_weight"] = 0.01
        elif getattr(spaces.actions, "is_bounded", False):
            own |= {"initial_log_std": -0.7, "bound_weight": 0.1}
        return {"agent": own, "network": {"activation": "relu"}, "schedule": {"total_steps": 200_000}}

    @classmethod
    def objections(cls, tuning_parameters: TuningParameters) -> Iterator[Problem]:
        yield from super().objections(tuning_parameters)
        yield from recurrence_objections(tuning_parameters)

    def build(self) -> None:
        self.policy = actor_and_critic(self)
        self.optimizer = Adam(self.policy, max_gradient_norm=self.settings.max_gradient_norm, epsilon=1e-5)

    @cached_property
    def wiring(self) -> FeedForward:
        return wiring_of(self.policy, self.tuning_parameters)

    @property
    def sequence_steps(self) -> int:
        return self.wiring.sequence_steps

    def choose_action(
        self, situation: Situation, exploration: Exploration
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if not isinstance(self.wiring, Recurrent):
            return super().choose_action(situation, exploration)
        outputs, action_info = self.wiring.act(situation, exploration)
        return exploration.choose(self.output_of(outputs, situation), situation), action_info

    def old_policy(self, outputs: tf.Tensor, steps: Batch) -> dict[str, tf.Tensor]:
        """Columns for `surrogate`, from the actor's outputs before it learns from these steps."""
        return {}

    @abstractmethod
    def surrogate(
        self, policy: Distribution, advantage: tf.Tensor, batch: Batch, now: Now
    ) -> tuple[tf.Tensor, Signals]:
        """What the actor maximises, for each transition, and any signals."""

    def prepare(self, rollout: Batch, now: Now) -> Batch:
        steps = rollout.flattened()
        outputs, value, next_value = self.wiring.over_rollout(rollout)
        advantage = generalized_advantage(
            reward=rollout.reward,
            discount=rollout.discount,
            continues=rollout.continues,
            value=value,
            next_value=next_value,
            gae_lambda=self.settings.gae_lambda,
        )
        old = {name: rollout.unflatten(column) for name, column in self.old_policy(outputs, steps).items()}
        return rollout.decisions(advantage=advantage, value_target=advantage + value, **old)

    def least_deviation(self, batch: Batch) -> tf.Tensor:
        # Once every action does equally well, advantages are only the critic's error. Scaled up to
        # unit size, that noise can walk a solved policy off its solution.
        return _CRITIC_RESOLUTION * tf.reduce_mean(tf.abs(batch.value_target))

    def update(self, batch: Batch, now: Now) -> Signals:
        advantage = self.advantage(batch)

        def loss() -> tuple[tf.Tensor, Signals]:
            outputs, value = self.wiring(batch, training=True)
            policy = self.distribution(outputs, batch.action_mask)
            surrogate, own_signals = self.surrogate(policy, advantage, batch, now)
            value_loss = tf.square(batch.value_target - value[:, 0])
            entropy = policy.entropy()
            total = (
                -surrogate + self.settings.value_weight * value_loss - now.rate("entropy_weight") * entropy
            )
            if (
                isinstance(policy, DiagonalGaussian)
                and self.settings.bound_weight
                and self.spaces.actions.is_bounded
            ):
                total += self.settings.bound_weight * bound_loss(policy.mean)
            signals = {"policy_loss": -surrogate, "value_loss": value_loss, "entropy": entropy}
            return tf.reduce_mean(batch.weight * total), signals | own_signals

        return self.optimizer.minimize(loss, now.rate("learning_rate"))
