"""Agents whose network gives a value for each discrete action."""

from typing import Any

import keras

from coachlite.agents.agent import Agent
from coachlite.environments.spaces import Situation, Spaces
from coachlite.exploration.outputs import ActionValues, Output
from coachlite.networks.dense import mlp
from coachlite.networks.network import Network


class ValueOptimizationAgent(Agent):
    """Acts on the values of `self.q`."""

    action_kinds = ("discrete",)
    acts_with = ("q",)
    q: Network

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        return {"exploration": {"type": "EGreedy"}}

    @classmethod
    def output_kind(cls, spaces: Spaces) -> type[Output]:
        return ActionValues

    def q_model(self) -> keras.Model:
        return mlp("q", self.network_settings, self.observation_shape, self.spaces.actions.size)

    def predict(self, situation: Situation) -> Output:
        return ActionValues(self.q.predict(situation.observation), self.spaces.actions, situation.action_mask)
