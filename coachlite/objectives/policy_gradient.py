"""Losses for policies."""

import tensorflow as tf

from coachlite.objectives.temporal_difference import sum_backwards


def weighted_mean(values: tf.Tensor, weight: tf.Tensor | None) -> tf.Tensor:
    """0 if no row has any weight."""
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
    """1 for a perfect prediction, 0 for a constant one or a constant target, and -1 at the least."""
    of_target, of_error = (
        weighted_mean(tf.square(values - weighted_mean(values, weight)), weight) for values in (target, error)
    )
    return tf.maximum(tf.math.divide_no_nan(of_target - of_error, of_target), -1.0)


def clipped_surrogate(*, ratio: tf.Tensor, advantage: tf.Tensor, clip_range: tf.Tensor) -> tf.Tensor:
    """Equation 7 of Schulman et al. (2017), "Proximal policy optimization algorithms". To be maximised."""
    advantage = tf.stop_gradient(advantage)
    return tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range) * advantage)


def bound_loss(mean: tf.Tensor) -> tf.Tensor:
    """Zero while a Gaussian's mean is within [-1, 1], and quadratic beyond (Peng et al., 2018)."""
    return tf.reduce_sum(tf.square(tf.nn.relu(tf.abs(mean) - 1)), -1)


def likelihood_surrogate(*, log_probability: tf.Tensor, advantage: tf.Tensor) -> tf.Tensor:
    """Its gradient is the policy gradient (Williams, 1992). To be maximised."""
    return log_probability * tf.stop_gradient(advantage)


def penalized_surrogate(
    *, ratio: tf.Tensor, advantage: tf.Tensor, kl: tf.Tensor, penalty: tf.Tensor
) -> tf.Tensor:
    """Equation 8 of Schulman et al. (2017). To be maximised."""
    return ratio * tf.stop_gradient(advantage) - penalty * kl


def adapted_penalty(*, penalty: tf.Tensor, kl: tf.Tensor, target_kl: tf.Tensor) -> tf.Tensor:
    """Section 4 of Schulman et al. (2017), bounded so that a long run of misses is soon undone."""
    factor = tf.where(kl > 1.5 * target_kl, 2.0, tf.where(kl < target_kl / 1.5, 0.5, 1.0))
    return tf.clip_by_value(factor * penalty, 2.0**-10, 2.0**20)


def baselined_returns(
    *, reward: tf.Tensor, discount: tf.Tensor, continues: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each step's discounted return, and their mean. The tensors are a rollout's: [time, environment].

    Where a time limit or the rollout's end cuts an episode, that same mean stands for the unseen rest.
    """
    decay = discount * continues
    seen = sum_backwards(terms=reward, decay=decay)
    # The share of each return's horizon that was seen: 1 if the episode terminated.
    share = sum_backwards(terms=1 - discount, decay=decay)
    # This solves baseline = mean(seen + (1 - share) * baseline).
    baseline = tf.math.divide_no_nan(tf.reduce_sum(seen), tf.reduce_sum(share))
    return seen + (1 - share) * baseline, baseline
