"""Targets and losses for learning the distribution of returns. Atoms or quantiles are on the last axis."""

import tensorflow as tf

from coachlite.objectives.temporal_difference import huber


def distribution_of(distributions: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """Returns the distribution of each row's `action`, reducing [batch, action, atom] to [batch, atom]."""
    return tf.reduce_sum(distributions * tf.one_hot(action, distributions.shape[1])[:, :, None], axis=1)


def shifted_atoms(*, reward: tf.Tensor, discount: tf.Tensor, atoms: tf.Tensor) -> tf.Tensor:
    """Returns reward + discount * atom, for each atom of the next state's return distribution."""
    return tf.stop_gradient(reward[:, None] + discount[:, None] * atoms)


def projected(*, atoms: tf.Tensor, probabilities: tf.Tensor, support: tf.Tensor) -> tf.Tensor:
    """Projects a distribution onto an evenly spaced `support` (Bellemare et al., 2017, equation 7).

    Each atom's probability is split between the two nearest support points. Outlying atoms are clipped.
    """
    count = support.shape[0]
    position = tf.clip_by_value((atoms - support[0]) / (support[-1] - support[0]), 0, 1) * (count - 1)
    share = tf.nn.relu(1 - tf.abs(position[:, :, None] - tf.range(count, dtype=tf.float32)))
    return tf.stop_gradient(tf.reduce_sum(share * probabilities[:, :, None], axis=1))


def kl_divergence(*, target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns KL(target || softmax(logits)).

    This has the same gradient as the cross-entropy, but is 0 when the two distributions match.
    """
    target = tf.stop_gradient(target)
    return tf.reduce_sum(tf.math.xlogy(target, target) - target * tf.nn.log_softmax(logits), axis=-1)


def quantile_huber(*, target: tf.Tensor, quantiles: tf.Tensor) -> tf.Tensor:
    """Returns the quantile Huber loss of Dabney et al. (2018), with kappa = 1.

    The loss is averaged over the target's atoms, and summed over the quantiles.
    """
    count = quantiles.shape[-1]
    midpoints = (tf.range(count, dtype=tf.float32) + 0.5) / count
    error = tf.stop_gradient(target)[:, :, None] - quantiles[:, None, :]
    tilt = tf.where(error < 0, 1 - midpoints, midpoints)
    return tf.reduce_sum(tf.reduce_mean(tilt * huber(error), axis=1), axis=-1)
