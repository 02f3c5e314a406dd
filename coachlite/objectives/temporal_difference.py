"""Targets and losses for learning values. `discount` is 0 at a termination, and nowhere else."""

import tensorflow as tf

# Finite, so that a masked entry times zero is zero and not NaN.
_EXCLUDED = -1e30


def masked(scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """The scores, with the actions that are not allowed below every other."""
    return scores if mask is None else tf.where(mask, scores, _EXCLUDED)


def greedy_action(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return tf.argmax(masked(values, mask), axis=-1)


def best_value(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return tf.reduce_max(masked(values, mask), axis=-1)


def value_of(values: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """Each row's entry for its action. A product, since a gather's gradient is a slow scatter."""
    return tf.reduce_sum(values * tf.one_hot(action, values.shape[-1]), axis=-1)


def td_target(*, reward: tf.Tensor, discount: tf.Tensor, next_value: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(reward + discount * next_value)


def huber(error: tf.Tensor) -> tf.Tensor:
    """Quadratic within 1 and linear beyond: the clipped error of Mnih et al. (2015)."""
    size = tf.abs(error)
    return tf.where(size <= 1, 0.5 * tf.square(error), size - 0.5)


def action_gap(*, values: tf.Tensor, action: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """How far the action's value is below the best allowed one. Vast if the action is not allowed."""
    return tf.stop_gradient(best_value(values, mask) - value_of(masked(values, mask), action))
