"""The distribution of actions with discrete and continuous parts."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from scipy import stats
from structured import box

from coachlite.environments.spaces.actions import Actions
from coachlite.networks.distributions import Hybrid
from coachlite.policy.exploration.outputs import HybridAction

# Two choices with chances 1/4 and 3/4 and means -1 and 2, a third that is masked, and a deviation of 2.
OUTPUTS, MASK = np.float32([[0, -1, np.log(3), 2, 50, 9, np.log(2)]]), np.array([[True, True, False]])


def test_the_mean_is_that_of_the_choice_made():
    policy = Hybrid(tf.constant(np.repeat(OUTPUTS, 2, 0)), [3], 1, MASK)
    expected = np.log([1 / 4, 3 / 4]) + stats.norm.logpdf(0.5, [-1, 2], 2)
    assert policy.log_probability(tf.constant([[0, 0.5], [1, 0.5]])).numpy() == pytest.approx(expected)
    assert policy.entropy().numpy() == pytest.approx(stats.entropy([1, 3]) + stats.norm.entropy(0, 2))
    assert policy.over_means(lambda means: means[..., 0]).numpy() == pytest.approx(-1 / 4 + 6 / 4)


def test_acting_draws_from_the_distribution_that_is_learned():
    actions = Actions.of(spaces.Tuple([spaces.Discrete(3), box(1)]))
    rows = np.repeat(OUTPUTS, 20_000, 0)
    output = HybridAction(rows[:, :-1], rows[:, -1:], actions, MASK)
    choice, value = output.sample(np.random.default_rng(0)).T
    assert np.bincount(choice.astype(int)) / len(rows) == pytest.approx([1 / 4, 3 / 4], abs=0.01)
    assert [value[choice == each].mean() for each in (0, 1)] == pytest.approx([-1, 2], abs=0.1)
    assert value[choice == 1].std() == pytest.approx(2, abs=0.05)
    assert output.greedy()[0].tolist() == [1, 2]


def test_the_divergence_is_the_sum_over_every_combination_of_choices():
    sizes, rng = [2, 3], np.random.default_rng(0)
    actions = Actions.of(spaces.Tuple([spaces.MultiDiscrete(sizes), box(2)]))
    outputs = rng.normal(0, 0.7, (2, 1, 5 * 3 + 2)).astype(np.float32)
    first, second = (Hybrid(tf.constant(each), sizes, 2) for each in outputs)
    expected = 0.0
    for choices in itertools.product(*map(range, sizes)):
        mask = np.isin(np.arange(5), [choices[0], 2 + choices[1]])[None]
        own, other = (
            HybridAction(each[:, :-2], each[:, -2:], actions, mask).greedy()[0, 2:] for each in outputs
        )
        own_std, other_std = np.exp(outputs[:, 0, -2:])
        gaussians = np.log(other_std / own_std) + (own_std**2 + (own - other) ** 2) / (2 * other_std**2) - 0.5
        logs = [float(each.choices.log_probability(tf.constant([choices]))[0]) for each in (first, second)]
        expected += np.exp(logs[0]) * (logs[0] - logs[1] + gaussians.sum())
        at_mean = float(first.log_probability(tf.constant([[*choices, *own]], tf.float32))[0])
        assert at_mean == pytest.approx(logs[0] + stats.norm.logpdf(0, 0, own_std).sum(), abs=1e-5)
    assert first.kl(second).numpy() == pytest.approx(expected, rel=1e-5)
    assert first.kl(first).numpy() == pytest.approx(0)
