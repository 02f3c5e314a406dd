"""Targets and losses for critics of continuous actions."""

import numpy as np
import tensorflow as tf


def squared_error_loss(
    *, target: tf.Tensor, values: tf.Tensor, weight: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Half the squared error of `values` [batch, critic], summed over critics; and each row's error."""
    error = tf.stop_gradient(target)[:, None] - values
    loss = tf.reduce_mean(weight * 0.5 * tf.reduce_sum(tf.square(error), -1))
    return loss, tf.reduce_mean(tf.abs(error), -1)


def smoothed_action(*, action: tf.Tensor, noise: tf.Tensor, noise_limit: float) -> tf.Tensor:
    """Equation 14 of Fujimoto et al. (2018), kept within the action's bounds."""
    return tf.clip_by_value(action + tf.clip_by_value(noise, -noise_limit, noise_limit), -1, 1)


def truncated_mixture(*, atoms: tf.Tensor, dropped: int) -> tf.Tensor:
    """Each row of all the critics' atoms, without its `dropped` highest (Kuznetsov et al., 2020)."""
    return tf.sort(atoms, -1)[:, : atoms.shape[-1] - dropped]


def quadratic_advantage(*, action: tf.Tensor, best_action: tf.Tensor, triangle: tf.Tensor) -> tf.Tensor:
    """-(a - best)' L L' (a - best) / 2, from Gu et al. (2016).

    `triangle` holds the lower triangle of L row by row, with the logarithms of its diagonal.
    """
    size = action.shape[-1]
    rows, columns = np.tril_indices(size)
    on_diagonal = rows == columns
    # The exponential sees zeros off the diagonal, where an overflow would put NaN into the gradient.
    entries = tf.where(on_diagonal, tf.exp(tf.where(on_diagonal, triangle, 0.0)), triangle)
    # Products with 0 and 1 pick rows and sum columns, since a gather's gradient is a slow scatter.
    identity = np.eye(size, dtype=np.float32)
    projected = (entries * ((action - best_action) @ identity[:, rows])) @ identity[columns]
    return -0.5 * tf.reduce_sum(tf.square(projected), -1)


def saturation_penalty(unsquashed: tf.Tensor) -> tf.Tensor:
    """Zero until tanh has passed 0.995, and quadratic from there."""
    return tf.reduce_mean(tf.reduce_sum(tf.square(tf.nn.relu(tf.abs(unsquashed) - 3)), -1))
