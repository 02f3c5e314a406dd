"""Targets and losses for learning values, over one step or a whole rollout.

`discount` is 0 at a termination, and nowhere else. A rollout's tensors are [time, environment]. Its
`continues` is 0 wherever the next row is not the same episode's: at a termination, a time limit, and the end.
"""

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


def sum_backwards(*, terms: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
    """x[t] = terms[t] + decay[t] * x[t + 1]"""
    return tf.scan(
        lambda later, row: row[0] + row[1] * later, (terms, decay), tf.zeros_like(terms[0]), reverse=True
    )


def generalized_advantage(
    *,
    reward: tf.Tensor,
    discount: tf.Tensor,
    continues: tf.Tensor,
    value: tf.Tensor,
    next_value: tf.Tensor,
    gae_lambda: float,
) -> tf.Tensor:
    """Schulman et al. (2016), "High-dimensional continuous control using generalized advantage estimation".

    With `gae_lambda` 0 it is the one-step error, and with 1 the return less the value.
    """
    td_error = reward + discount * next_value - value
    return tf.stop_gradient(sum_backwards(terms=td_error, decay=gae_lambda * discount * continues))


def lambda_return(
    *, reward: tf.Tensor, discount: tf.Tensor, continues: tf.Tensor, next_value: tf.Tensor, q_lambda: float
) -> tf.Tensor:
    """Peng and Williams (1996), "Incremental multi-step Q-learning".

    With `q_lambda` 0 it is the one-step target, and with 1 the longest return in the rollout.
    """
    carried = q_lambda * continues
    terms = reward + discount * (1 - carried) * next_value
    return tf.stop_gradient(sum_backwards(terms=terms, decay=discount * carried))
