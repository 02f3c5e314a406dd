"""Gu et al. (2016), "Continuous deep Q-learning with model-based acceleration": its model-free algorithm."""

from typing import Any

import tensorflow as tf

from coachlite.agents.continuous.family import DeterministicAgent, TargetSettings, regression
from coachlite.config.document import merge
from coachlite.environments.spaces import Situation, Spaces
from coachlite.exploration.outputs import Output, PointAction
from coachlite.networks.batch import Batch, Now
from coachlite.networks.dense import mlp
from coachlite.networks.layers import FormulaLayer
from coachlite.networks.network import Network
from coachlite.networks.optimizer import Adam, Signals
from coachlite.objectives.continuous_control import quadratic_advantage
from coachlite.objectives.temporal_difference import td_target


class BoundAction(FormulaLayer):
    """Squashes the first `size` of its inputs into [-1, 1]."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def formula(self, xp: Any, x: Any, *weights: Any) -> Any:
        return xp.concatenate([xp.tanh(x[:, : self.size]), x[:, self.size :]], axis=-1)


class NAFAgent(DeterministicAgent):
    """Normalised advantage functions: Q-learning with values that are quadratic in the action."""

    Settings = TargetSettings
    acts_with = ("q",)

    @classmethod
    def defaults(cls, spaces: Spaces) -> dict[str, dict[str, Any]]:
        return merge(super().defaults(spaces), {"agent": {"learning_rate": 1e-3}})

    def build(self) -> None:
        size = self.spaces.actions.size
        # The best action, its value, and the lower triangle that shapes the parabola around it.
        self.widths = size, 1, size * (size + 1) // 2
        self.q = Network(
            mlp("q", self.network_settings, self.observation_shape, sum(self.widths), BoundAction(size))
        )
        self.target_q = self.q.target()
        self.optimizer = Adam(self.q, max_gradient_norm=self.settings.max_gradient_norm)

    def predict(self, situation: Situation) -> Output:
        return PointAction(self.q.predict(situation.observation)[:, : self.spaces.actions.size])

    def action_value(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        best_action, value, triangle = tf.split(self.q(observation, training=True), self.widths, -1)
        return value[:, 0] + quadratic_advantage(action=action, best_action=best_action, triangle=triangle)

    def update(self, batch: Batch, now: Now) -> Signals:
        _, next_value, _ = tf.split(self.target_q(batch.next_observation), self.widths, -1)
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value[:, 0])

        def loss() -> tuple[tf.Tensor, Signals]:
            return regression(self.action_value(batch.observation, batch.action)[:, None], target, batch)

        signals = self.optimizer.minimize(loss, now.rate("learning_rate"))
        self.target_q.track(self.q, self.settings.target_update_rate)
        return signals
