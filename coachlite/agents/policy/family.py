"""Agents whose network gives a distribution over actions."""

import math
from typing import Any, ClassVar

import keras
import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.environments.spaces import Situation, Spaces
from coachlite.exploration.outputs import ActionLogits, GaussianAction, Output
from coachlite.networks.dense import Dense, hidden_layers, stack
from coachlite.networks.distributions import Categorical, DiagonalGaussian, Distribution
from coachlite.networks.layers import SharedLogStd
from coachlite.networks.network import Network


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
        # A small last layer starts the policy near uniform (Andrychowicz et al., 2021).
        head: list[keras.Layer] = [Dense(self.spaces.actions.size, gain=0.01, name="output")]
        if self.spaces.actions.kind == "continuous":
            head.append(SharedLogStd(initial_log_std, name="log_std"))
        return self._on_hidden_layers("actor", head)

    def critic_model(self) -> keras.Model:
        return self._on_hidden_layers("critic", [Dense(1, gain=1.0, name="output")])

    def _on_hidden_layers(self, name: str, head: list[keras.Layer]) -> keras.Model:
        return stack(
            name, self.observation_shape, [*hidden_layers(self.network_settings, gain=math.sqrt(2)), *head]
        )

    def distribution(self, outputs: tf.Tensor, mask: tf.Tensor | None) -> Distribution:
        """The actor's outputs, for learning."""
        if self.spaces.actions.kind == "continuous":
            return DiagonalGaussian(*tf.split(outputs, 2, axis=-1))
        return Categorical(outputs, self.spaces.actions.sizes, mask)

    def predict(self, situation: Situation) -> Output:
        outputs, actions = self.policy.predict(situation.observation), self.spaces.actions
        if actions.kind == "continuous":
            gaussian: Any = self.output_kind(self.spaces)
            return gaussian(outputs[:, : actions.size], outputs[:, actions.size :])
        return ActionLogits(outputs, actions, situation.action_mask)
