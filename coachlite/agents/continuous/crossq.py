"""Bhatt et al. (2024), "CrossQ: batch normalization in deep reinforcement learning for greater sample
efficiency and simplicity".

To match the paper, set `network.critic_hidden` to [2048, 2048].
"""

from typing import Any

import keras
import tensorflow as tf

from coachlite.agents.continuous.family import regression
from coachlite.agents.continuous.sac import SACAgent
from coachlite.agents.continuous.specs import CrossQSpec
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.action_values import action_values
from coachlite.networks.dense import Dense, FormulaLayer, SideBySide, of_critic, stack
from coachlite.networks.distributions import BoundLogStd
from coachlite.networks.network import Network
from coachlite.objectives.temporal_difference import td_target
from coachlite.policy.formulas import RENORM_EPSILON, batch_renorm

MOMENTUM = 0.99
MAX_SCALE, MAX_SHIFT = 3.0, 5.0  # the limits on r and d in Ioffe (2017)


class BatchRenorm(FormulaLayer):
    """Batch renormalisation, from Ioffe (2017).

    The layer standardises its input with running statistics. In training, gradients still flow through the
    batch's statistics, as in batch normalisation. For the first `warmup_batches`, while the running
    statistics settle, the layer does plain batch normalisation.
    """

    def __init__(self, warmup_batches: int, *, name: str) -> None:
        super().__init__(batch_renorm, name=name)
        self.warmup_batches = warmup_batches

    def build(self, input_shape: tuple[int, ...]) -> None:
        shape = input_shape[-1:]
        self.gamma = self.add_weight(name="gamma", shape=shape, initializer="ones")
        self.beta = self.add_weight(name="beta", shape=shape, initializer="zeros")
        self.mean = self.add_weight(name="mean", shape=shape, initializer="zeros", trainable=False)
        self.variance = self.add_weight(name="variance", shape=shape, initializer="ones", trainable=False)
        self.batches = self.add_weight(
            name="batches", shape=(), dtype="int64", initializer="zeros", trainable=False
        )

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape

    def call(self, x: Any, training: bool = False) -> Any:
        if not training:
            return super().call(x)
        gamma, beta, running_mean, running_variance, batches = map(keras.ops.convert_to_tensor, self.weights)
        mean, variance = tf.nn.moments(x, axes=[0])
        std, running_std = tf.sqrt(variance + RENORM_EPSILON), tf.sqrt(running_variance + RENORM_EPSILON)
        scale = tf.clip_by_value(std / running_std, 1 / MAX_SCALE, MAX_SCALE)
        shift = tf.clip_by_value((mean - running_mean) / running_std, -MAX_SHIFT, MAX_SHIFT)
        warm = batches >= self.warmup_batches
        scale = tf.stop_gradient(tf.where(warm, scale, 1.0))
        shift = tf.stop_gradient(tf.where(warm, shift, 0.0))
        self.mean.assign(MOMENTUM * running_mean + (1 - MOMENTUM) * mean)
        self.variance.assign(MOMENTUM * running_variance + (1 - MOMENTUM) * variance)
        self.batches.assign(batches + 1)
        return (x - mean) * (gamma * scale / std) + (gamma * shift + beta)


class CrossQAgent(CrossQSpec, SACAgent):
    """SAC with batch renormalisation in place of target networks."""

    adam_betas = 0.5, 0.999

    def renormalized_layers(self, hidden: tuple[int, ...], outputs: int) -> list[keras.Layer]:
        warmup, activation = self.settings.renorm_warmup_updates, self.network_settings.activation
        layers: list[keras.Layer] = [*self.torso_layers(), BatchRenorm(warmup, name="input_norm")]
        for depth, width in enumerate(hidden, 1):
            layers.append(Dense(width, activation=activation, name=f"hidden_{depth}"))
            layers.append(BatchRenorm(warmup, name=f"norm_{depth}"))
        return [*layers, Dense(outputs, name="output")]

    def soft_actor_model(self, outputs: int) -> keras.Model:
        layers = self.renormalized_layers(self.network_settings.hidden, outputs)
        return stack("actor", self.observation_shape, [*layers, BoundLogStd()])

    def build_critics(self, inputs: int) -> None:
        hidden = of_critic(self.network_settings).hidden
        members = (stack(f"critic_{n}", (inputs,), self.renormalized_layers(hidden, 1)) for n in (1, 2))
        self.critics = Network(SideBySide(*members))

    def update_critics(
        self, batch: Batch, now: Now, next_action: tf.Tensor, next_bonus: tf.Tensor
    ) -> Signals:
        # Current and next states go through the critics in one pass, so the batch statistics cover both.
        observations = tf.concat([batch.observation, batch.next_observation], 0)
        actions = tf.concat([batch.action, next_action], 0)

        def loss() -> tuple[tf.Tensor, Signals]:
            q, next_q = tf.split(action_values(self.critics, observations, actions), 2)
            next_value = tf.reduce_min(next_q, -1) + next_bonus
            target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)
            return regression(q, target, batch)

        return self.critic_optimizer.minimize(loss, now.critic_rate(), log_norm=True)

    def policy_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        return tf.reduce_min(action_values(self.critics, observation, action, training=False), -1)
