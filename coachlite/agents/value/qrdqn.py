"""Dabney et al. (2018), "Distributional reinforcement learning with quantile regression"."""

import tensorflow as tf

from coachlite.agents.value.dqn import DQNAgent
from coachlite.agents.value.specs import QRDQNSpec
from coachlite.learning.batch import Batch
from coachlite.learning.optimizer import Signals
from coachlite.networks.dense import FormulaLayer, stack
from coachlite.networks.network import Network
from coachlite.objectives.distributional import distribution_of, quantile_huber, shifted_atoms
from coachlite.objectives.temporal_difference import greedy_action
from coachlite.policy.formulas import mean_of_quantiles


class QRDQNAgent(QRDQNSpec, DQNAgent):
    """Quantile regression DQN: learns the distribution of returns, whatever their range."""

    def q_network(self) -> Network:
        quantiles = self.q_model(per_action=self.settings.quantiles)
        acting = stack("values", self.observation_shape, [quantiles, FormulaLayer(mean_of_quantiles)])
        return Network(quantiles, acting=acting)

    def target(self, batch: Batch) -> tf.Tensor:
        quantiles = self.target_q(batch.next_observation)
        action = greedy_action(tf.reduce_mean(quantiles, axis=-1), batch.next_action_mask)
        atoms = distribution_of(quantiles, action)
        return shifted_atoms(reward=batch.reward, discount=batch.discount, atoms=atoms)

    def losses(self, batch: Batch, target: tf.Tensor) -> tuple[tf.Tensor, Signals]:
        quantiles = distribution_of(self.q(batch.observation, training=True), batch.action)
        q = tf.reduce_mean(quantiles, axis=-1)
        signals = {"q": q, "td_error": tf.abs(tf.reduce_mean(target, axis=-1) - q)}
        return quantile_huber(target=target, quantiles=quantiles), signals
