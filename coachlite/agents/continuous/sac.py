"""Haarnoja et al. (2018), "Soft actor-critic algorithms and applications".

DroQ (Hiraoka et al., 2022) is a choice of its settings: see the preset `pendulum_droq`.
"""

import math
from typing import Annotated, Any, ClassVar, Literal

import keras
import tensorflow as tf

from coachlite.agents.continuous.family import DelaySettings, TargetSettings, delayed, regression
from coachlite.agents.policy.family import PolicyOptimizationAgent
from coachlite.config.agent import ActorCriticSettings, AgentSettings
from coachlite.config.document import merge
from coachlite.config.settings import AnyCase, Number, Positive
from coachlite.environments.spaces.description import Spaces
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Adam, Signals
from coachlite.networks import dense
from coachlite.networks.critics import (
    SquashingNetworkSettings,
    action_values,
    before_tanh,
    critics_and_targets,
)
from coachlite.networks.distributions import squashed_sample
from coachlite.networks.layers import BoundLogStd
from coachlite.networks.network import Network, Parameters
from coachlite.objectives.temporal_difference import td_target
from coachlite.policy.exploration.outputs import Output, SquashedGaussianAction

SCALED_TEMPERATURE = 0.01  # about one step's reward, where values are near 1
_FEW_INPUTS = 16  # for which narrow critics learn as well, several times sooner


class TemperatureSettings(ActorCriticSettings):
    initial_temperature: Positive = 1.0
    """The weight of entropy at the start."""
    learn_temperature: bool = True
    """Steer the temperature by the entropy. Otherwise it stays at `initial_temperature`."""
    target_entropy_per_dimension: Number = -1.0
    """The entropy that the temperature steers towards, for each dimension of the action."""


class SoftActorSettings(TemperatureSettings, DelaySettings):
    pass


class SACSettings(SoftActorSettings, TargetSettings):
    policy_value: Annotated[Literal["min", "mean"], AnyCase] = "min"
    """What the actor maximises of the two critics' values. DroQ takes the mean."""


class SACAgent(PolicyOptimizationAgent):
    """Soft actor-critic, with twin critics and a learned temperature."""

    Settings: ClassVar[type[AgentSettings]] = SACSettings
    NetworkSettings: ClassVar[type[dense.NetworkSettings]] = SquashingNetworkSettings
    action_kinds: ClassVar[tuple[str, ...]] = ("continuous",)
    needs_bounded_actions = True
    adam_betas: ClassVar[tuple[float, float]] = 0.9, 0.999

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        return merge(super().defaults(spaces), {"schedule": {"total_steps": 30_000, "heatup_steps": 100}})

    @classmethod
    def normalized_defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        if spaces.observations.framed:
            return {"agent": {"initial_temperature": SCALED_TEMPERATURE}}
        inputs = spaces.observations.width(1) + spaces.actions.size
        return {
            "agent": {
                "learning_rate": {"from": 1e-3, "to": 0},
                "batch_size": 128,
                "train_every": 8,  # an update a step, in fewer calls
                "updates_per_train": 8,
                "initial_temperature": SCALED_TEMPERATURE,
            },
            "network": {"hidden": [64, 64]} if inputs <= _FEW_INPUTS else {},
            "schedule": {"total_steps": 50_000, "heatup_steps": 1000},
        }

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return SquashedGaussianAction

    def build(self) -> None:
        size = self.spaces.actions.size
        self.policy = Network(self.soft_actor_model(outputs=2 * size))
        self.build_critics(inputs=self.observation_shape[0] + size)
        self.temperature = Parameters(log=math.log(self.settings.initial_temperature))
        self.policy_optimizer = self.make_optimizer(self.policy, betas=self.adam_betas)
        self.critic_optimizer = self.make_optimizer(self.critics, betas=self.adam_betas)
        self.temperature_optimizer = Adam(self.temperature)

    def soft_actor_model(self, outputs: int) -> keras.Model:
        return dense.mlp(
            "actor",
            self.network_settings,
            self.observation_shape,
            outputs,
            *before_tanh(self.network_settings, self.spaces.actions.size),
            BoundLogStd(),
            torso=self.torso_layers(),
        )

    def build_critics(self, inputs: int) -> None:
        self.critics, self.target_critics = critics_and_targets(
            self.network_settings, inputs=inputs, count=2, torso=self.torso_layers
        )

    def sample(
        self, observation: tf.Tensor, now: Now, *, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        mean, log_std = tf.split(self.policy(observation, training=training), 2, axis=-1)
        return squashed_sample(mean=mean, log_std=log_std, noise=now.normal(tf.shape(mean)))

    def entropy_weight(self) -> tf.Tensor:
        if self.settings.learn_temperature:
            return tf.exp(self.temperature["log"])
        return tf.constant(self.settings.initial_temperature)  # whatever a run behind --init-from learned

    def update(self, batch: Batch, now: Now) -> Signals:
        temperature = self.entropy_weight()
        next_action, next_log_density = self.sample(batch.next_observation, now)
        signals = self.update_critics(batch, now, next_action, next_bonus=-temperature * next_log_density)
        signals |= delayed(
            lambda: self.update_policy(batch, now, temperature),
            now,
            every=self.settings.updates_per_policy_update,
            signals=("policy_loss", "entropy"),
        )
        return signals | {"temperature": temperature}

    def update_critics(
        self, batch: Batch, now: Now, next_action: tf.Tensor, next_bonus: tf.Tensor
    ) -> Signals:
        """`next_bonus` is what the entropy of `next_action` adds to its value."""
        next_q = tf.reduce_min(action_values(self.target_critics, batch.next_observation, next_action), -1)
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_q + next_bonus)

        def loss() -> tuple[tf.Tensor, Signals]:
            return regression(action_values(self.critics, batch.observation, batch.action), target, batch)

        signals = self.critic_optimizer.minimize(loss, now.critic_rate(), log_norm=True)
        self.target_critics.track(self.critics, self.settings.target_update_rate)
        return signals

    def policy_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        combine = tf.reduce_min if self.settings.policy_value == "min" else tf.reduce_mean
        return combine(action_values(self.critics, observation, action), -1)

    def update_policy(self, batch: Batch, now: Now, temperature: tf.Tensor) -> Signals:
        def policy_loss() -> tuple[tf.Tensor, Signals]:
            action, log_density = self.sample(batch.observation, now, training=True)
            loss = tf.reduce_mean(temperature * log_density - self.policy_value(batch.observation, action))
            return loss, {"policy_loss": loss, "entropy": -tf.reduce_mean(log_density)}

        def temperature_loss() -> tuple[tf.Tensor, Signals]:
            target_entropy = self.settings.target_entropy_per_dimension * self.spaces.actions.size
            return self.temperature["log"] * (signals["entropy"] - target_entropy), {}

        signals = self.policy_optimizer.minimize(policy_loss, now.rate("learning_rate"))
        if self.settings.learn_temperature:
            self.temperature_optimizer.minimize(temperature_loss, now.rate("learning_rate"))
        return signals
