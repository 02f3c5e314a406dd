"""Distributions over actions, inside the training graph."""

import math
from typing import Self

import tensorflow as tf

from coachlite.objectives.temporal_difference import masked, value_of

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """Independent choices among `sizes` options each, whose logits stand side by side."""

    def __init__(self, logits: tf.Tensor, sizes: list[int], mask: tf.Tensor | None = None) -> None:
        self.log_probabilities = [
            tf.nn.log_softmax(part) for part in tf.split(masked(logits, mask), sizes, -1)
        ]

    def log_probability(self, action: tf.Tensor) -> tf.Tensor:
        choices = tf.unstack(tf.reshape(action, [-1, len(self.log_probabilities)]), axis=1)
        return tf.add_n([value_of(*pair) for pair in zip(self.log_probabilities, choices, strict=True)])

    def entropy(self) -> tf.Tensor:
        return -tf.add_n([tf.reduce_sum(tf.exp(part) * part, -1) for part in self.log_probabilities])

    def kl(self, other: Self) -> tf.Tensor:
        """KL(self || other)"""
        pairs = zip(self.log_probabilities, other.log_probabilities, strict=True)
        return tf.add_n([tf.reduce_sum(tf.exp(own) * (own - others), -1) for own, others in pairs])


class DiagonalGaussian:
    def __init__(self, mean: tf.Tensor, log_std: tf.Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def log_probability(self, action: tf.Tensor) -> tf.Tensor:
        deviations = (action - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum(0.5 * tf.square(deviations) + self.log_std + _HALF_LOG_TWO_PI, -1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.log_std + 0.5 + _HALF_LOG_TWO_PI, -1)

    def kl(self, other: Self) -> tf.Tensor:
        """KL(self || other)"""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * tf.exp(-other.log_std)
        return tf.reduce_sum(0.5 * (tf.exp(2 * log_ratio) + tf.square(shift) - 1) - log_ratio, -1)


Distribution = Categorical | DiagonalGaussian


def squashed_sample(*, mean: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A reparameterised draw through tanh, and its log density (Haarnoja et al., 2018, appendix C)."""
    unsquashed = mean + tf.exp(log_std) * noise
    log_slope = 2 * (math.log(2) - unsquashed - tf.nn.softplus(-2 * unsquashed))  # log(1 - tanh²), stably
    log_density = -0.5 * tf.square(noise) - log_std - _HALF_LOG_TWO_PI - log_slope
    return tf.tanh(unsquashed), tf.reduce_sum(log_density, -1)
