"""Sums over the future of a rollout. Tensors are [time, environment].

`discount` is 0 at a termination. `continues` is 0 wherever the next row is not the same episode's:
at a termination, a time limit, and the rollout's end.
"""

import tensorflow as tf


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
