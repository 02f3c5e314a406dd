"""Osband et al. (2016), "Deep exploration via bootstrapped DQN".

The priors are those of Osband, Aslanides and Cassirer (2018), "Randomized prior functions for deep
reinforcement learning".
"""

import math
from functools import cached_property

import keras
import numpy as np
import tensorflow as tf

from coachlite.agents.value.dqn import DQNAgent
from coachlite.agents.value.specs import BootstrappedDQNSpec
from coachlite.learning.batch import Batch
from coachlite.learning.optimizer import Signals
from coachlite.networks.dense import Dense, stack
from coachlite.networks.network import Network
from coachlite.networks.sets import layers_for_actions
from coachlite.networks.torsos import torso_layers
from coachlite.objectives.temporal_difference import greedy_action, huber, td_target, value_of
from coachlite.policy.predictions import Ensemble

_PRIOR_WIDTH = 64


class BootstrappedDQNAgent(BootstrappedDQNSpec, DQNAgent):
    """Bootstrapped DQN: explores with an ensemble of heads, which disagree in unfamiliar states."""

    acts_with = ("q", "prior")

    def build(self) -> None:
        super().build()
        self.prior = Network(self.prior_model()) if self.settings.prior_scale else None

    def q_network(self) -> Network:
        return Network(self.q_model(per_action=self.settings.heads))

    def prior_model(self) -> keras.Model:
        """Builds the prior: a fixed random network whose output has the same shape as the Q-network's.

        The prior ignores `network.torso`, but still has the layers that encode any sets in the observation.
        """

        def output(units: int) -> keras.Layer:
            # With this gain, the orthogonal kernel's entries have a standard deviation of `prior_scale`.
            gain = self.settings.prior_scale * math.sqrt(max(_PRIOR_WIDTH, units))
            return Dense(units, gain=gain, name="output")

        hidden = Dense(_PRIOR_WIDTH, gain=math.sqrt(2), activation="relu", name="hidden_1")
        actions, network = self.spaces.actions, self.network_settings.model_copy(update={"torso": "dense"})
        torso = torso_layers(network, self.spaces.observations, actions=actions, scores_each_choice=True)
        heads = self.settings.heads
        layers = layers_for_actions(torso, [hidden], output, actions=actions.size, per_action=heads)
        return stack("prior", self.observation_shape, layers)

    @cached_property
    def prediction(self) -> Ensemble:
        return Ensemble(self.settings.heads, self.prior is not None, self.settings.mask_probability)

    def drawn_columns(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self.prediction.drawn_columns(count, rng)

    def head_values(self, network: Network, observation: tf.Tensor, *, training: bool = False) -> tf.Tensor:
        """Returns the values as [head, batch, action], so that a batch's columns broadcast over the heads."""
        values = network(observation, training=training)
        return tf.transpose(values + self.prior(observation) if self.prior else values, [2, 0, 1])

    def target(self, batch: Batch) -> tf.Tensor:
        """Returns each head's Double DQN target (equation 2).

        Each head bootstraps from the corresponding head of the target network.
        """
        action = greedy_action(self.head_values(self.q, batch.next_observation), batch.next_action_mask)
        next_value = value_of(self.head_values(self.target_q, batch.next_observation), action)
        return td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)

    def losses(self, batch: Batch, target: tf.Tensor) -> tuple[tf.Tensor, Signals]:
        q = value_of(self.head_values(self.q, batch.observation, training=True), batch.action)
        mask = tf.cast(tf.transpose(batch.bootstrap_mask), tf.float32)
        # Averaging over the K heads scales the shared layers' gradient by 1 / K, as in the paper.
        losses = tf.reduce_mean(mask * huber(target - q), axis=0)
        error = tf.reduce_sum(mask * tf.abs(target - q), axis=0) / tf.maximum(tf.reduce_sum(mask, axis=0), 1)
        return losses, {"q": q, "disagreement": tf.math.reduce_std(q, axis=0), "td_error": error}
