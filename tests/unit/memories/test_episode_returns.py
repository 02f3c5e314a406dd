"""The remainder of an episode, read from replay."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain_spaces import PLAIN

from coachlite.memories.replay import MAX_STEPS, ReplaySettings, UniformReplay, rest_of_episode


def filled(*, reward, terminated, truncated, discount, capacity=10_000):
    """Columns are [time, environment]. Each next observation is its row's number."""
    memory = UniformReplay(
        ReplaySettings(type="Uniform", capacity=capacity),
        spaces=PLAIN,
        num_envs=reward.shape[1],
        discount=discount,
        n_step=1,
        total_steps=reward.size,
        rewards=lambda rewards, intrinsic: rewards,
    )
    memory.add(
        {
            "reward": reward.astype(np.float32),
            "terminated": terminated,
            "episode_start": np.roll(terminated | truncated, 1, axis=0),
            "next_observation": np.arange(reward.size).reshape(reward.shape),
        }
    )
    return memory


def test_only_a_termination_ends_the_return():
    # An episode that terminates, one that is cut, and one that is unfinished.
    time = np.arange(6)[:, None]
    memory = filled(reward=4 * (time + 1), terminated=time == 1, truncated=time == 3, discount=0.5)
    rest = rest_of_episode(memory, np.arange(6)[None])
    assert rest["reward"].tolist() == [[8, 8, 20, 16, 32, 24]]
    assert rest["discount"].tolist() == [[0, 0, 0.25, 0.5, 0.25, 0.5]]
    assert rest["next_observation"].tolist() == [[1, 1, 3, 3, 5, 5]]


def test_a_very_long_episode_bootstraps_at_the_limit():
    time = np.arange(2000)[:, None]
    memory = filled(reward=np.ones(time.shape), terminated=time == 1999, truncated=time < 0, discount=1.0)
    rest = rest_of_episode(memory, np.array([0, 2000 - MAX_STEPS]))
    assert rest["reward"].tolist() == [MAX_STEPS, MAX_STEPS]
    assert rest["discount"].tolist() == [1, 0]
    assert rest["next_observation"].tolist() == [MAX_STEPS - 1, 1999]


@given(st.integers(0, 99), st.integers(1, 3), st.sampled_from([7, 150, 1000]), st.sampled_from([0.005, 0.2]))
def test_agrees_with_walking_step_by_step(seed, num_envs, capacity, chance_of_end):
    rng = np.random.default_rng(seed)
    reward = rng.standard_normal((200, num_envs))
    terminated, truncated = rng.random((2, 200, num_envs)) < chance_of_end
    memory = filled(
        reward=reward, terminated=terminated, truncated=truncated, discount=0.99, capacity=capacity
    )
    rows = rng.integers(memory.table.first, memory.table.stop, 8)
    rest = rest_of_episode(memory, rows)
    for position, row in enumerate(rows):
        total, discount = 0.0, 1.0
        for last in range(row, reward.size, num_envs):
            total += discount * reward.flat[last]
            discount *= 0.99 * (not terminated.flat[last])
            if terminated.flat[last] or truncated.flat[last]:
                break
        found = [rest[name][position] for name in ("reward", "discount", "next_observation")]
        assert found == pytest.approx([total, discount, last], abs=1e-4)
