"""Losses for policies."""

import tensorflow as tf

from coachlite.objectives.temporal_difference import sum_backwards


def weighted_mean(values: tf.Tensor, weight: tf.Tensor | None) -> tf.Tensor:
    """Returns the weighted mean of `values`, or 0 if all the weights are 0."""
    if weight is None:
        return tf.reduce_mean(values)
    return tf.math.divide_no_nan(tf.reduce_sum(weight * values), tf.reduce_sum(weight))


def standardized(
    advantage: tf.Tensor, least_deviation: tf.Tensor | float = 0.0, weight: tf.Tensor | None = None
) -> tf.Tensor:
    if weight is None:
        mean, variance = tf.nn.moments(advantage, axes=[0])
    else:
        mean = weighted_mean(advantage, weight)
        variance = weighted_mean(tf.square(advantage - mean), weight)
    return (advantage - mean) / (tf.maximum(tf.sqrt(variance), least_deviation) + 1e-8)


def explained_variance(*, target: tf.Tensor, error: tf.Tensor, weight: tf.Tensor | None = None) -> tf.Tensor:
    """Returns 1 - Var(error) / Var(target), but at least -1. A constant target gives 0."""
    of_target, of_error = (
        weighted_mean(tf.square(values - weighted_mean(values, weight)), weight) for values in (target, error)
    )
    return tf.maximum(tf.math.divide_no_nan(of_target - of_error, of_target), -1.0)


def clipped_surrogate(*, ratio: tf.Tensor, advantage: tf.Tensor, clip_range: tf.Tensor) -> tf.Tensor:
    """Returns PPO's clipped objective, which is to be maximised (Schulman et al., 2017, equation 7)."""
    advantage = tf.stop_gradient(advantage)
    return tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range) * advantage)


def bound_loss(mean: tf.Tensor) -> tf.Tensor:
    """Returns a penalty that is zero for `mean` within [-1, 1], and quadratic beyond (Peng et al., 2018)."""
    return tf.reduce_sum(tf.square(tf.nn.relu(tf.abs(mean) - 1)), -1)


def likelihood_surrogate(*, log_probability: tf.Tensor, advantage: tf.Tensor) -> tf.Tensor:
    """Returns an objective to maximise, whose gradient is the policy gradient (Williams, 1992)."""
    return log_probability * tf.stop_gradient(advantage)


def penalized_surrogate(
    *, ratio: tf.Tensor, advantage: tf.Tensor, kl: tf.Tensor, penalty: tf.Tensor
) -> tf.Tensor:
    """Returns PPO's KL-penalised objective, which is to be maximised (Schulman et al., 2017, equation 8)."""
    return ratio * tf.stop_gradient(advantage) - penalty * kl


def adapted_penalty(*, penalty: tf.Tensor, kl: tf.Tensor, target_kl: tf.Tensor) -> tf.Tensor:
    """Doubles or halves the KL penalty if `kl` is far from `target_kl` (Schulman et al., 2017, section 4).

    The penalty is clipped, so that it can recover quickly after many doublings or halvings in a row.
    """
    factor = tf.where(kl > 1.5 * target_kl, 2.0, tf.where(kl < target_kl / 1.5, 0.5, 1.0))
    return tf.clip_by_value(factor * penalty, 2.0**-10, 2.0**20)


def baselined_returns(
    *, reward: tf.Tensor, discount: tf.Tensor, continues: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each step's discounted return, and their mean as a baseline. Inputs are [time, environment].

    If a time limit or the rollout's end cuts an episode short, the baseline serves as the estimate of the
    return from that point on.
    """
    decay = discount * continues
    seen = sum_backwards(terms=reward, decay=decay)
    # `share` is the fraction of each return's total discount weight that falls on observed steps. It is 1 if
    # the episode terminated.
    share = sum_backwards(terms=1 - discount, decay=decay)
    # This solves baseline = mean(seen + (1 - share) * baseline).
    baseline = tf.math.divide_no_nan(tf.reduce_sum(seen), tf.reduce_sum(share))
    return seen + (1 - share) * baseline, baseline
