"""Losses for policies."""

import tensorflow as tf


def standardized(advantage: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(advantage, axes=[0])
    return (advantage - mean) / (tf.sqrt(variance) + 1e-8)


def clipped_surrogate(*, ratio: tf.Tensor, advantage: tf.Tensor, clip_range: tf.Tensor) -> tf.Tensor:
    """Equation 7 of Schulman et al. (2017), "Proximal policy optimization algorithms". To be maximised."""
    advantage = tf.stop_gradient(advantage)
    return tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range) * advantage)
