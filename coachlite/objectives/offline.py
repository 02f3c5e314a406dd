"""Losses and constraints that keep a policy near the data that it learns from."""

import math

import tensorflow as tf

from coachlite.objectives.temporal_difference import masked, value_of

MOST_WEIGHT = 100.0


def discrete_conservative_gap(*, values: tf.Tensor, action: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns the values' log-sum-exp minus the logged action's value (Kumar et al., 2020, equation 4)."""
    return tf.reduce_logsumexp(masked(values, mask), -1) - value_of(values, action)


def sampled_conservative_gap(*, sampled: tf.Tensor, log_density: tf.Tensor, logged: tf.Tensor) -> tf.Tensor:
    """Returns CQL's penalty for continuous actions (Kumar et al., 2020, appendix F).

    This is the log-sum-exp of the action values, estimated by importance sampling, minus the logged action's
    value. `sampled` is [sample, batch, critic], `log_density` is [sample, batch], and `logged` is [batch,
    critic].
    """
    return tf.reduce_logsumexp(sampled - log_density[..., None], 0) - math.log(sampled.shape[0]) - logged


def cloning_regularized_loss(
    *, value: tf.Tensor, action: tf.Tensor, logged_action: tf.Tensor, value_weight: float
) -> tf.Tensor:
    """Returns TD3+BC's actor loss (Fujimoto and Gu, 2021), which does not depend on the scale of `value`."""
    scale = tf.stop_gradient(tf.reduce_mean(tf.abs(value))) + 1e-8
    return tf.reduce_mean(tf.square(action - logged_action)) - value_weight * tf.reduce_mean(value) / scale


def expectile_loss(error: tf.Tensor, expectile: float) -> tf.Tensor:
    """Returns the squared error, weighted by `expectile` if `error` > 0, and by 1 - `expectile` if not."""
    return tf.where(error < 0, 1 - expectile, expectile) * tf.square(error)


def advantage_weight(advantage: tf.Tensor, inverse_temperature: float) -> tf.Tensor:
    """Returns exp(inverse_temperature * advantage), capped at 100 (Kostrikov et al., 2022, equation 7)."""
    return tf.stop_gradient(tf.exp(tf.minimum(inverse_temperature * advantage, math.log(MOST_WEIGHT))))
