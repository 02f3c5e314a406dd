"""Targets and losses for learning the distribution of returns. The last axis holds its atoms or quantiles."""

import tensorflow as tf

from coachlite.objectives.temporal_difference import huber


def distribution_of(distributions: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """From [batch, action, atom] to each row's atoms for its action."""
    return tf.reduce_sum(distributions * tf.one_hot(action, distributions.shape[1])[:, :, None], axis=1)


def shifted_atoms(*, reward: tf.Tensor, discount: tf.Tensor, atoms: tf.Tensor) -> tf.Tensor:
    """The Bellman operator, on each return that the next state may have."""
    return tf.stop_gradient(reward[:, None] + discount[:, None] * atoms)


def projected(*, atoms: tf.Tensor, probabilities: tf.Tensor, support: tf.Tensor) -> tf.Tensor:
    """Equation 7 of Bellemare, Dabney and Munos (2017), onto an evenly spaced `support`.

    Each atom's probability is split between its two neighbours. Beyond either end, it all goes to that end.
    """
    count = support.shape[0]
    position = tf.clip_by_value((atoms - support[0]) / (support[-1] - support[0]), 0, 1) * (count - 1)
    share = tf.nn.relu(1 - tf.abs(position[:, :, None] - tf.range(count, dtype=tf.float32)))
    return tf.stop_gradient(tf.reduce_sum(share * probabilities[:, :, None], axis=1))


def kl_divergence(*, target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The cross-entropy less the target's entropy: the same gradient, but 0 for a perfect match."""
    target = tf.stop_gradient(target)
    return tf.reduce_sum(tf.math.xlogy(target, target) - target * tf.nn.log_softmax(logits), axis=-1)


def quantile_huber(*, target: tf.Tensor, quantiles: tf.Tensor) -> tf.Tensor:
    """The loss of Dabney et al. (2018) with kappa 1: a mean over target atoms, summed over quantiles."""
    count = quantiles.shape[-1]
    midpoints = (tf.range(count, dtype=tf.float32) + 0.5) / count
    error = tf.stop_gradient(target)[:, :, None] - quantiles[:, None, :]
    tilt = tf.where(error < 0, 1 - midpoints, midpoints)
    return tf.reduce_sum(tf.reduce_mean(tilt * huber(error), axis=1), axis=-1)
