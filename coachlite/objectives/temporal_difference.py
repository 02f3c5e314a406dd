"""Targets and losses for learning values, over one step or a whole rollout.

`discount` is 0 at a termination, and nowhere else. A rollout's tensors are [time, environment]. `continues`
is 0 if the next row is not from the same episode: at a termination, a time limit or the rollout's end.
"""

import tensorflow as tf

# The score of a forbidden action. It is finite, so that multiplying it by zero gives zero and not NaN.
_EXCLUDED = -1e30


def masked(scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns `scores`, with the actions that `mask` forbids set to a huge negative number."""
    return scores if mask is None else tf.where(mask, scores, _EXCLUDED)


def greedy_action(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return tf.argmax(masked(values, mask), axis=-1)


def best_value(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return tf.reduce_max(masked(values, mask), axis=-1)


def value_of(values: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """Returns `values[i, action[i]]` for each row i."""
    # A one-hot product is used because the gradient of `tf.gather` is slow.
    return tf.reduce_sum(values * tf.one_hot(action, values.shape[-1]), axis=-1)


def td_target(*, reward: tf.Tensor, discount: tf.Tensor, next_value: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(reward + discount * next_value)


def huber(error: tf.Tensor) -> tf.Tensor:
    """Returns the Huber loss with threshold 1, which is the error clipping of Mnih et al. (2015)."""
    size = tf.abs(error)
    return tf.where(size <= 1, 0.5 * tf.square(error), size - 0.5)


def action_gap(*, values: tf.Tensor, action: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns the best allowed value minus the value of `action`. The gap is huge for a forbidden action."""
    return tf.stop_gradient(best_value(values, mask) - value_of(masked(values, mask), action))


def sum_backwards(*, terms: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
    """Returns x, where x[t] = terms[t] + decay[t] * x[t + 1]."""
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
    """Returns the generalised advantage estimate (GAE) of Schulman et al. (2016).

    With `gae_lambda` = 0 this is the one-step TD error. With 1 it is the return minus the value.
    """
    td_error = reward + discount * next_value - value
    return tf.stop_gradient(sum_backwards(terms=td_error, decay=gae_lambda * discount * continues))


def lambda_return(
    *, reward: tf.Tensor, discount: tf.Tensor, continues: tf.Tensor, next_value: tf.Tensor, q_lambda: float
) -> tf.Tensor:
    """Returns the Q(lambda) target of Peng and Williams (1996), "Incremental multi-step Q-learning".

    With `q_lambda` = 0 this is the one-step target. With 1, it sums the rewards up to the end of the episode
    or the rollout, and bootstraps only there.
    """
    carried = q_lambda * continues
    terms = reward + discount * (1 - carried) * next_value
    return tf.stop_gradient(sum_backwards(terms=terms, decay=discount * carried))
