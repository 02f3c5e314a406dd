"""Which episodes replay the same recorded data."""

from types import SimpleNamespace

import numpy as np
import pytest

from coachlite.evaluation.repeats import SeriesMatcher

TIME = np.arange(200)
MOVES = np.random.default_rng(0).normal(size=(3, 400))


def series_of(rewards, observations=None):
    """A label for each row of `rewards`, which are played side by side."""
    rewards, matcher = np.array(rewards, float), SeriesMatcher()
    copies = np.arange(len(rewards))
    observations = np.zeros((*rewards.shape, 1)) if observations is None else np.array(observations)
    matcher.begin(len(copies))
    for time in range(rewards.shape[1]):
        matcher.add(copies, SimpleNamespace(reward=rewards[:, time], observation=observations[:, time]))
    return [matcher.series_of(copy, copy + 1) for copy in copies]


@pytest.mark.parametrize(
    ("episode", "count"),
    [
        (lambda rng: MOVES[0, :200] + 0.1 * rng.normal(size=200), 1),  # slippage
        (lambda rng: MOVES[0, :200] * np.where(rng.random(200) < 0.05, -1, 1), 1),  # a noisy observation
        (lambda rng: MOVES[rng.integers(3), :200] + 0.1 * rng.normal(size=200), 3),
        (lambda rng: MOVES[0, rng.integers(150) :][:200], 1),  # stretches that overlap
    ],
)
def test_episodes_of_one_series_share_a_label(episode, count):
    rng = np.random.default_rng(1)
    assert len(set(series_of([episode(rng) for _ in range(30)]))) == count


@pytest.mark.parametrize(
    "episode",
    [
        lambda rng: rng.normal(size=200),
        lambda rng: rng.integers(2, size=200),
        lambda rng: rng.poisson(3, 200),
        lambda rng: np.sin(TIME / 4) + 0.01 * rng.normal(size=200),
        lambda rng: MOVES[0, TIME % 24] + 0.05 * rng.normal(size=200),  # a daily tariff
        lambda rng: np.exp(-TIME / 50) + 0.001 * rng.normal(size=200),
        lambda rng: (-1) ** TIME + 0.1 * rng.normal(size=200),  # a thermostat that chatters
    ],
)
def test_a_simulators_episodes_stay_apart(episode):
    rng = np.random.default_rng(1)
    assert len(set(series_of([episode(rng) for _ in range(100)]))) == 100


def test_a_walk_through_a_maze_is_no_recorded_data_but_an_observed_price_is():
    rewards, path = [[-1] * 11 + [10]], [0, 1, 2, 3, 3, 3, 2, 1, 1, 2, 3, 4]
    assert series_of(rewards, np.reshape(path, (1, 12, 1))) == [None]
    assert series_of(rewards, MOVES[:1, :12, None]) == [1]
