"""The maths of the policy agents and of continuous control, against numbers worked out by hand."""

from math import atanh, e, log, pi

import numpy as np
import pytest
import tensorflow as tf
from linear_agents import both_ways, close

from coachlite.networks.distributions import Categorical, DiagonalGaussian, squashed_sample
from coachlite.objectives.continuous_control import (
    quadratic_advantage,
    smoothed_action,
    squared_error_loss,
    truncated_mixture,
)
from coachlite.objectives.policy_gradient import (
    adapted_penalty,
    baselined_returns,
    clipped_surrogate,
    explained_variance,
    likelihood_surrogate,
    penalized_surrogate,
    standardized,
)
from coachlite.objectives.temporal_difference import generalized_advantage

LOG_ROOT_TWO_PI = 0.5 * log(2 * pi)


def floats(values):
    return tf.constant(values, tf.float32)


def column(*values):
    """[time, one environment]"""
    return floats(values)[:, None]


def with_gradients(function, **arguments):
    """The function's value, and by each argument the gradient of its (first) result's sum."""
    tensors = {name: floats(value) for name, value in arguments.items()}
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        value = function(**tensors)
    first = tf.nest.flatten(value)[0]
    return value, tape.gradient(first, tensors, unconnected_gradients=tf.UnconnectedGradients.ZERO)


@both_ways
@pytest.mark.parametrize(
    ("gae_lambda", "expected"),
    [
        (0.0, [1, 0, 3, 6, 4]),  # the TD errors
        (0.5, [1, 0, 4.5, 6, 4]),
        (1.0, [1 + 0.5 * 2 - 1, 2 - 2, 4 + 0.5 * 5 + 0.25 * 10 - 3, 5 + 0.5 * 10 - 4, 6 + 0.5 * 6 - 5]),
    ],
)
def test_gae_stops_at_a_termination_a_time_limit_and_the_rollouts_end(run, gae_lambda, expected):
    def advantage(**values):
        return generalized_advantage(
            reward=column(1, 2, 4, 5, 6),
            discount=column(0.5, 0, 0.5, 0.5, 0.5),
            continues=column(1, 0, 1, 0, 0),
            gae_lambda=gae_lambda,
            **values,
        )

    value, next_value = [[1], [2], [3], [4], [5]], [[2], [99], [4], [10], [6]]
    result, gradients = run(with_gradients, advantage, value=value, next_value=next_value)
    close(result[:, 0], expected)
    close(list(gradients.values()), 0)


@both_ways
def test_returns_of_finished_episodes_are_monte_carlo_and_cut_ones_end_on_the_mean(run):
    returns, baseline = run(
        baselined_returns,
        reward=column(1, 2, 4, 6),
        discount=column(0.5, 0, 0.5, 0.5),
        continues=column(1, 0, 1, 0),
    )
    # b = (2 + 2 + (7 + b / 4) + (6 + b / 2)) / 4
    b = 17 / 3.25
    close(baseline, b)
    close(returns[:, 0], [2, 2, 7 + b / 4, 6 + b / 2])


def test_a_time_limit_is_not_a_termination_in_the_returns():
    ones = tf.ones((6, 2))
    continues = ones * column(1, 1, 0, 1, 1, 0)
    close(baselined_returns(reward=ones, discount=0.9 * ones, continues=continues)[0], 10)
    close(baselined_returns(reward=ones, discount=0 * ones, continues=0 * ones)[0], 1)


def test_undiscounted_returns_stay_finite_when_no_episode_ends():
    ones = column(1, 1, 1)
    returns, baseline = baselined_returns(reward=ones, discount=ones, continues=column(1, 1, 0))
    close(returns[:, 0] - baseline, [3, 2, 1])


@both_ways
def test_standardizing(run):
    close(run(standardized, floats([1, 1, 5, 5])), [-1, -1, 1, 1])
    close(run(standardized, floats([3, 3])), [0, 0])
    close(run(standardized, floats([1, 1, 5, 5]), floats(8)), [-0.25, -0.25, 0.25, 0.25])
    close(run(standardized, floats([1, 5, 99]), floats(0), floats([1, 1, 0])), [-1, 1, 48])
    close(run(standardized, floats([0, 0]), floats(0), floats([0, 0])), [0, 0])


@both_ways
def test_clipping_removes_the_gain_but_never_the_loss(run):
    value, gradients = run(
        with_gradients,
        clipped_surrogate,
        ratio=[1.5, 0.5, 1.5, 0.5, 1.1],
        advantage=[2, 2, -2, -2, 3],
        clip_range=0.2,
    )
    close(value, [2.4, 1, -3, -1.6, 3.3])
    close(gradients["ratio"], [0, 2, -2, 0, 3])
    close(gradients["advantage"], 0)


@both_ways
def test_likelihood_surrogate(run):
    value, gradients = run(with_gradients, likelihood_surrogate, log_probability=[-1, -2], advantage=[3, -4])
    close(value, [-3, 8])
    close(gradients["log_probability"], [3, -4])
    close(gradients["advantage"], 0)


@both_ways
def test_penalized_surrogate_does_not_clip(run):
    value, gradients = run(
        with_gradients, penalized_surrogate, ratio=[3, 0.1], advantage=[2, -1], kl=[0.5, 0.25], penalty=4
    )
    close(value, [4, -1.1])
    close([gradients["ratio"], gradients["kl"], gradients["advantage"]], [[2, -1], [-4, -4], [0, 0]])


@both_ways
def test_the_penalty_halves_stays_or_doubles_within_bounds(run):
    penalty, kl = floats([3, 3, 3, 3, 2**-10, 2**20]), floats([0.0066, 0.0067, 0.0149, 0.0151, 0, 1])
    close(run(adapted_penalty, penalty=penalty, kl=kl, target_kl=0.01), [1.5, 3, 3, 6, 2**-10, 2**20])


@both_ways
def test_categorical_sums_over_dimensions_and_ignores_masked_choices(run):
    def measures():
        mask = tf.constant([[True, True, True, False, True]])
        own = Categorical(floats([[0, log(3), 7, 99, 7]]), [2, 3], mask)  # (1/4, 3/4) and (1/2, 0, 1/2)
        other = Categorical(floats([[0, 0, 0, -5, log(4)]]), [2, 3], mask)  # (1/2, 1/2) and (1/5, 0, 4/5)
        return own.log_probability(tf.constant([[1, 2]])), own.entropy(), own.kl(other), own.kl(own)

    log_probability, entropy, kl, kl_to_itself = run(measures)
    close(log_probability, [log(3 / 8)])
    close(entropy, [0.25 * log(4) + 0.75 * log(4 / 3) + log(2)])
    close(kl, [0.25 * log(0.5) + 0.75 * log(1.5) + 0.5 * log(2.5) + 0.5 * log(0.625)])
    close(kl_to_itself, [0])


@both_ways
def test_diagonal_gaussian(run):
    def measures():
        own = DiagonalGaussian(floats([[1, 0]]), floats([[log(2), 0]]))
        other = DiagonalGaussian(floats([[0, 3]]), floats([[0, log(3)]]))
        return own.log_probability(floats([[5, 1]])), own.entropy(), own.kl(other)

    log_probability, entropy, kl = run(measures)
    close(log_probability, [-2 - log(2) - 0.5 - 2 * LOG_ROOT_TWO_PI])
    close(entropy, [log(2 * pi * e) + log(2)])
    close(kl, [(log(1 / 2) + (4 + 1) / 2 - 0.5) + (log(3) + (1 + 9) / 18 - 0.5)])


@both_ways
def test_a_squashed_sample_allows_for_tanh_even_where_it_saturates(run):
    action, log_density = run(
        squashed_sample,
        mean=floats([[atanh(0.6) - 2, 0], [50, 0]]),
        log_std=floats([[log(2), 0], [0, 0]]),
        noise=floats([[1, 0], [0, 0]]),
    )
    close(action, [[0.6, 0], [1, 0]])
    close(log_density + 2 * LOG_ROOT_TWO_PI, [-0.5 - log(2) - log(0.64), 100 - log(4)])


@both_ways
def test_squared_error_weights_the_loss_but_not_the_errors(run):
    (loss, errors), gradients = run(
        with_gradients, squared_error_loss, target=[3, 0], values=[[1, 4], [2, -4]], weight=[1, 0.5]
    )
    close(loss, (2.5 + 0.5 * 10) / 2)
    close(errors, [1.5, 3])
    close(gradients["values"], [[-1, 0.5], [0.5, -1]])
    close(gradients["target"], 0)


@both_ways
def test_smoothing_clips_the_noise_and_then_the_action(run):
    action, noise = floats([0, 0, 0.9, -0.8]), floats([0.3, -2, 0.3, 2])
    close(run(smoothed_action, action=action, noise=noise, noise_limit=0.5), [0.3, -0.5, 1, -0.3])


@both_ways
def test_truncation_drops_each_rows_highest_atoms(run):
    atoms = floats([[9, 1, 8, 2], [3, 3, -1, 3]])
    close(run(truncated_mixture, atoms=atoms, dropped=2), [[1, 2], [-1, 3]])
    close(run(truncated_mixture, atoms=atoms, dropped=0), [[1, 2, 8, 9], [-1, 3, 3, 3]])


@both_ways
def test_quadratic_advantage(run):
    # L = [[2, 0], [3, 1]], so L L' = [[4, 6], [6, 10]]. The last row's 200 would overflow as a logarithm.
    value, gradients = run(
        with_gradients,
        quadratic_advantage,
        action=[[1, 1], [1, -1.5], [0, -1]],
        best_action=[[0, -1]] * 3,
        triangle=[[log(2), 3, 0], [log(2), 3, 0], [0, 200, 0]],
    )
    close(value, [-(4 + 24 + 40) / 2, -(4 - 6 + 2.5) / 2, 0])
    close(gradients["best_action"], [[16, 26], [1, 1], [0, 0]])
    assert np.isfinite(gradients["triangle"]).all()


def test_explained_variance_is_the_share_of_the_targets_variance_that_the_error_lacks():
    target, error = tf.constant([0.0, 4.0, 99.0]), tf.constant([6.0, 8.0, -99.0])
    weight = tf.constant([1.0, 1.0, 0.0])
    close(explained_variance(target=target, error=error, weight=weight), 1 - 1 / 4)
    close(explained_variance(target=target, error=1e3 * error), -1)
    close(explained_variance(target=0 * target, error=error), 0)
