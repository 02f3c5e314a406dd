"""Agents whose network gives a value for each discrete action."""

from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import keras

from coachlite.agents.agent import Agent
from coachlite.agents.value.specs import ValueSpec
from coachlite.config.sections import TuningParameters
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.networks import dense
from coachlite.networks.action_values import Noise, WithNoise, action_value_model
from coachlite.networks.network import Network
from coachlite.networks.sets import layers_for_actions
from coachlite.networks.torsos import torso_layers
from coachlite.policy.network import NetworkPolicy
from coachlite.policy.predictions import Prediction, Values


class ValueOptimizationAgent(ValueSpec, Agent):
    """Acts on the values of `self.q`.

    For `network.noisy` to be learned, an update runs its networks inside `self.noise.drawn_by(now.normal)`.
    """

    acts_with: ClassVar[tuple[str, ...]] = ("q",)
    q: Network

    def __init__(self, env: EnvironmentWrapper | None, tuning_parameters: TuningParameters) -> None:
        self.noise = Noise()
        super().__init__(env, tuning_parameters)

    def q_model(self, per_action: int | None = None) -> keras.Model:
        """Gives [batch, actions] or, with `per_action`, [batch, actions, per_action]."""
        return action_value_model(
            self.network_settings,
            self.observation_shape,
            actions=self.spaces.actions.size,
            per_action=per_action,
            noise=self.noise,
            torso=self.torso_layers(for_actions=True),
        )

    def plain_model(
        self, name: str, hidden: list[keras.Layer], output: Callable[[int], keras.Layer], per_action: int
    ) -> keras.Model:
        """A model with `q_model`'s outputs, and a torso only for sets. `output(width)` is its last layer."""
        actions, network = self.spaces.actions, self.network_settings.model_copy(update={"torso": "dense"})
        torso = torso_layers(network, self.spaces.observations, actions=actions, scores_each_choice=True)
        layers = layers_for_actions(torso, hidden, output, actions=actions.size, per_action=per_action)
        return dense.stack(name, self.observation_shape, layers)

    def q_network(self) -> Network:
        return Network(self.q_model())

    @cached_property
    def prediction(self) -> Prediction:
        return Values()

    def current_policy(self, phase: RunPhase = RunPhase.TEST) -> NetworkPolicy:
        policy = super().current_policy(phase)
        if self.noise.size and phase is RunPhase.TRAIN:
            policy.prediction = WithNoise(policy.prediction, self.noise)
        return policy
