"""Base classes of the agents that learn a value for each discrete action, from replay or from rollouts."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import keras
import tensorflow as tf

from coachlite.agents.agent import Agent
from coachlite.agents.value.specs import RolloutValueSpec, ValueSpec
from coachlite.config.sections import TuningParameters
from coachlite.environments.wrapper import EnvironmentWrapper, RunPhase
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Signals
from coachlite.networks.action_values import Noise, WithNoise, action_value_model
from coachlite.networks.network import Network
from coachlite.objectives.temporal_difference import best_value, lambda_return, value_of
from coachlite.policy.network import NetworkPolicy
from coachlite.policy.predictions import Prediction, Values


class ValueOptimizationAgent(ValueSpec, Agent):
    """An agent that chooses actions by their values, which the network `self.q` estimates.

    To support `network.noisy`, an update must run its networks inside `self.noise.drawn_by(now.normal)`.
    """

    acts_with: ClassVar[tuple[str, ...]] = ("q",)
    q: Network

    def __init__(self, env: EnvironmentWrapper | None, tuning_parameters: TuningParameters) -> None:
        self.noise = Noise()
        super().__init__(env, tuning_parameters)

    def q_model(self, per_action: int | None = None) -> keras.Model:
        """Builds the preset's Q-network, with output [batch, actions] or [batch, actions, per_action]."""
        return action_value_model(
            self.network_settings,
            self.observation_shape,
            actions=self.spaces.actions.size,
            per_action=per_action,
            noise=self.noise,
            torso=self.torso_layers(for_actions=True),
        )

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


class RolloutValueAgent(RolloutValueSpec, ValueOptimizationAgent):
    """Fits `self.q` by least squares to the column `value_target`, which `prepare` must add."""

    def build(self) -> None:
        self.q = self.q_network()
        self.optimizer = self.make_optimizer(self.q)

    @abstractmethod
    def prepare(self, rollout: Batch, now: Now) -> Batch: ...

    def with_returns(self, rollout: Batch, now: Now, *, bootstrap_from: Network, q_lambda: float) -> Batch:
        steps = rollout.flattened()
        with self.noise.drawn_by(now.normal):
            next_value = best_value(bootstrap_from(steps.next_observation), steps.next_action_mask)
        returns = lambda_return(
            reward=rollout.reward,
            discount=rollout.discount,
            continues=rollout.continues,
            next_value=rollout.unflatten(next_value),
            q_lambda=q_lambda,
        )
        return rollout.decisions(value_target=returns)

    def update(self, batch: Batch, now: Now) -> Signals:
        def loss() -> tuple[tf.Tensor, Signals]:
            q = value_of(self.q(batch.observation, training=True), batch.action)
            error = batch.value_target - q
            value = tf.reduce_mean(batch.weight * 0.5 * tf.square(error))
            return value, {"loss": value, "q": q, "td_error": tf.abs(error)}

        with self.noise.drawn_by(now.normal):
            return self.optimizer.minimize(loss, now.rate("learning_rate"), log_norm=True)
