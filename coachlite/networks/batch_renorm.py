"""Ioffe (2017), "Batch renormalization: towards reducing minibatch dependence in batch-normalized models"."""

from typing import Any

import keras
import tensorflow as tf

from coachlite.networks.layers import FormulaLayer
from coachlite.policy.formulas import RENORM_EPSILON, batch_renorm

MOMENTUM = 0.99
MAX_SCALE, MAX_SHIFT = 3.0, 5.0  # the paper's limits on r and d


class BatchRenorm(FormulaLayer):
    """Standardises by running statistics, yet in training its gradient is that of batch normalisation.

    For its first `warmup_batches` it is plain batch normalisation, while the running statistics settle.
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
        scale, shift = (
            tf.stop_gradient(tf.where(warm, scale, 1.0)),
            tf.stop_gradient(tf.where(warm, shift, 0.0)),
        )
        self.mean.assign(MOMENTUM * running_mean + (1 - MOMENTUM) * mean)
        self.variance.assign(MOMENTUM * running_variance + (1 - MOMENTUM) * variance)
        self.batches.assign(batches + 1)
        return (x - mean) * (gamma * scale / std) + (gamma * shift + beta)
