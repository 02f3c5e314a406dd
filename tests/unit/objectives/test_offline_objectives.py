"""The offline agents' maths, against numbers worked out by hand."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from coachlite.objectives import offline
from coachlite.policy.formulas import constrained_values

LN2 = math.log(2)


@pytest.mark.parametrize("xp", [np, keras.ops])
@pytest.mark.parametrize(
    ("threshold", "ranking"), [(0, [0, 1, 2]), (0.2, [1, 2, 0]), (0.3, [2, 1, 0]), (1, [2, 1, 0])]
)
def test_actions_below_the_threshold_come_last_and_the_likelier_first(xp, threshold, ranking):
    values, chances = np.float32([[900, 5, -4]]), np.float32([[0.04, 0.2, 0.76]])  # ratios 0.05, 0.26, 1
    scores = constrained_values(xp, np.hstack([values, np.log(chances) + 7]), threshold=threshold)
    assert np.argsort(-np.asarray(scores)[0]).tolist() == ranking
    assert scores[0, 2] == -4


def test_the_discrete_gap_counts_only_allowed_actions():
    values, action = tf.math.log([[1.0, 3.0, 4.0]] * 2), tf.constant([2, 0])
    gap = offline.discrete_conservative_gap(values=values, action=action, mask=None)
    assert gap.numpy() == pytest.approx([LN2, 3 * LN2])
    mask = tf.constant([[False, False, True], [True, True, False]])
    gap = offline.discrete_conservative_gap(values=values, action=action, mask=mask)
    assert gap.numpy() == pytest.approx([0, 2 * LN2])


def test_the_sampled_gap_divides_each_draw_by_its_density():
    # The first critic's integral is (1 / 0.5 + 12 / 2) / 2 = 4, and the second's (4 / 0.5 + 16 / 2) / 2 = 8.
    gap = offline.sampled_conservative_gap(
        sampled=tf.math.log([[[1.0, 4.0]], [[12.0, 16.0]]]),
        log_density=tf.math.log([[0.5], [2.0]]),
        logged=tf.constant([[1.0, -1.0]]),
    )
    assert gap.numpy()[0] == pytest.approx([2 * LN2 - 1, 3 * LN2 + 1])


@pytest.mark.parametrize("unit", [1, 1000])
def test_the_values_scale_cancels_in_the_actors_loss_but_has_no_gradient(unit):
    value = tf.constant([[6.0], [-2.0]]) * unit
    with tf.GradientTape() as tape:
        tape.watch(value)
        loss = offline.cloning_regularized_loss(
            value=value, action=tf.constant([[1.0], [0.5]]), logged_action=tf.zeros((2, 1)), value_weight=2.5
        )
    assert float(loss) == pytest.approx((1 + 0.25) / 2 - 2.5 * 2 / 4)
    assert np.ravel(tape.gradient(loss, value)) == pytest.approx([-2.5 / 2 / 4 / unit] * 2)


def test_an_upper_expectile_minds_too_low_an_estimate_more():
    assert offline.expectile_loss(tf.constant([2.0, -2.0]), 0.7).numpy() == pytest.approx([2.8, 1.2])


def test_advantage_weights_are_limited():
    weights = offline.advantage_weight(tf.constant([0, LN2, -LN2, 1e6]), 3.0)
    assert weights.numpy() == pytest.approx([1, 8, 1 / 8, 100], rel=1e-5)
