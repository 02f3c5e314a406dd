"""Targets and losses for critics of continuous actions."""

import numpy as np
import tensorflow as tf


def squared_error_loss(
    *, target: tf.Tensor, values: tf.Tensor, weight: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the loss, and each transition's absolute error averaged over the critics.

    The loss is half the squared error, summed over the critics. `values` is [batch, critic].
    """
    error = tf.stop_gradient(target)[:, None] - values
    loss = tf.reduce_mean(weight * 0.5 * tf.reduce_sum(tf.square(error), -1))
    return loss, tf.reduce_mean(tf.abs(error), -1)


def smoothed_action(*, action: tf.Tensor, noise: tf.Tensor, noise_limit: float) -> tf.Tensor:
    """Adds clipped noise to `action`, and clips the sum to [-1, 1] (Fujimoto et al., 2018, equation 14)."""
    return tf.clip_by_value(action + tf.clip_by_value(noise, -noise_limit, noise_limit), -1, 1)


def truncated_mixture(*, atoms: tf.Tensor, dropped: int) -> tf.Tensor:
    """Sorts the critics' pooled quantiles, and removes the `dropped` highest (Kuznetsov et al., 2020)."""
    return tf.sort(atoms, -1)[:, : atoms.shape[-1] - dropped]


def quadratic_advantage(*, action: tf.Tensor, best_action: tf.Tensor, triangle: tf.Tensor) -> tf.Tensor:
    """Returns NAF's advantage, -(a - best)' L L' (a - best) / 2, from Gu et al. (2016).

    `triangle` holds the lower triangle of L, row by row. Its diagonal entries are given as logarithms.
    """
    size = action.shape[-1]
    rows, columns = np.tril_indices(size)
    on_diagonal = rows == columns
    # Off-diagonal entries are zeroed before `exp`, because an overflow there would make the gradient NaN.
    entries = tf.where(on_diagonal, tf.exp(tf.where(on_diagonal, triangle, 0.0)), triangle)
    # This computes (action - best_action) @ L. It indexes by multiplying with matrices of 0s and 1s, because
    # the gradient of `tf.gather` is slow.
    identity = np.eye(size, dtype=np.float32)
    projected = (entries * ((action - best_action) @ identity[:, rows])) @ identity[columns]
    return -0.5 * tf.reduce_sum(tf.square(projected), -1)


def saturation_penalty(unsquashed: tf.Tensor) -> tf.Tensor:
    """Returns a penalty that is zero while |tanh(unsquashed)| < 0.995, and grows quadratically beyond."""
    return tf.reduce_mean(tf.reduce_sum(tf.square(tf.nn.relu(tf.abs(unsquashed) - 3)), -1))
