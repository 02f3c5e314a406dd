"""Agents whose network gives a distribution over actions."""

import math
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.environments.spaces.description import Situation, Spaces
from coachlite.networks.dense import Dense, hidden_layers, stack
from coachlite.networks.distributions import Categorical, DiagonalGaussian, Distribution
from coachlite.networks.layers import SharedLogStd
from coachlite.networks.network import Network
from coachlite.policy.exploration.outputs import ActionLogits, GaussianAction, Output


class PolicyOptimizationAgent(Agent):
    """Acts on `self.policy`, which gives logits, or means beside log deviations."""

    action_kinds: ClassVar[tuple[str, ...]] = ("discrete", "multi-discrete", "continuous")
    acts_with = ("policy",)
    policy: Network

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        return {"exploration": {"type": "Gaussian" if spaces.actions.kind == "continuous" else "Categorical"}}

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return GaussianAction if spaces.actions.kind == "continuous" else ActionLogits

    def actor_model(self, initial_log_std: float = 0.0) -> keras.Model:
        return self.body_model("actor", *self.actor_head(initial_log_std))

    def actor_head(self, initial_log_std: float) -> list[keras.Layer]:
        # A small last layer starts the policy near uniform (Andrychowicz et al., 2021).
        head: list[keras.Layer] = [Dense(self.spaces.actions.size, gain=0.01, name="output")]
        if self.spaces.actions.kind == "continuous":
            head.append(SharedLogStd(initial_log_std, name="log_std"))
        return head

    def critic_model(self) -> keras.Model:
        return self.body_model("critic", *self.critic_head())

    def critic_head(self) -> list[keras.Layer]:
        return [Dense(1, gain=1.0, name="output")]

    def body_model(self, name: str, *head: keras.Layer) -> keras.Model:
        """The torso and the hidden layers, and then any `head`."""
        layers = [*self.torso_layers(), *hidden_layers(self.network_settings, gain=math.sqrt(2)), *head]
        return stack(name, self.observation_shape, layers or [keras.layers.Activation("linear")])

    def distribution(self, outputs: tf.Tensor, mask: tf.Tensor | None) -> Distribution:
        """The actor's outputs, for learning."""
        if self.spaces.actions.kind == "continuous":
            return DiagonalGaussian(*tf.split(outputs, 2, axis=-1))
        return Categorical(outputs, self.spaces.actions.sizes, mask)

    def predict(self, situation: Situation) -> Output:
        return self.output_of(self.policy.predict(situation.observation), situation)

    def output_of(self, outputs: np.ndarray, situation: Situation) -> Output:
        """The actor's outputs, for acting."""
        actions = self.spaces.actions
        if actions.kind == "continuous":
            gaussian: Any = self.output_kind(self.spaces)
            return gaussian(outputs[:, : actions.size], outputs[:, actions.size :])
        return ActionLogits(outputs, actions, situation.action_mask)
