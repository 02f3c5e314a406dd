import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plain_spaces import PLAIN
from running import tiny, train, weights

import coachlite
from coachlite.memories.prioritized import PrioritizedReplay, SumTree
from coachlite.memories.replay import UniformReplay
from coachlite.memories.rollout import RecentSteps, rollout_minibatches, shuffled_minibatches
from coachlite.runs.checkpoints import Checkpoints


def unscaled(rewards, intrinsic):
    return rewards


def make(kind=UniformReplay, *, num_envs=1, n_step=1, **settings):
    context = {"spaces": PLAIN, "discount": 0.5, "total_steps": 1000, "rewards": unscaled}
    return kind(kind.Settings(type="any", **settings), num_envs=num_envs, n_step=n_step, **context)


def steps(lengths, count, start=0):
    """Observations are (environment, episode, t), and the reward is t + 1. Even episodes terminate."""
    time, env = np.meshgrid(np.arange(start, start + count), np.arange(len(lengths)), indexing="ij")
    episode, t = np.divmod(time, lengths)
    over = t + 1 == np.array(lengths)
    return {
        "observation": np.stack([env, episode, t], -1),
        "next_observation": np.stack([env, episode, t + 1], -1),
        "action": time,
        "reward": (t + 1).astype(np.float32),
        "terminated": over & (episode % 2 == 0),
        "truncated": over,
        "episode_start": t == 0,
    }


@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    capacity=st.sampled_from([1, 7, 50]),
    n_step=st.integers(1, 4),
    additions=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    kind=st.sampled_from([UniformReplay, PrioritizedReplay]),
)
def test_no_sample_mixes_episodes_or_environments(lengths, capacity, n_step, additions, kind):
    memory, now = make(kind, num_envs=len(lengths), n_step=n_step, capacity=capacity), 0
    for count in additions:
        memory.add(steps(lengths, count, now))
        now += count
    batch = {
        name: column[0] for name, column in memory.sample((1, 40), np.random.default_rng(0)).columns.items()
    }
    for row, (env, episode, t) in enumerate(batch["observation"]):
        time = batch["action"][row]
        assert time * len(lengths) + env >= now * len(lengths) - capacity
        span = min(n_step, lengths[env] - t, now - time)
        terminates = t + span == lengths[env] and episode % 2 == 0
        assert batch["next_observation"][row].tolist() == [env, episode, t + span]
        assert batch["reward"][row] == sum(0.5**k * (t + k + 1) for k in range(span))
        assert batch["discount"][row] == (0 if terminates else 0.5**span)


def test_an_episode_that_was_abandoned_does_not_run_into_the_next():
    memory = make(n_step=3, capacity=10)
    memory.add(steps([9], 2))
    memory.add(steps([9], 2, start=9))
    batch = memory.gather(np.array([0]))
    assert (batch["next_observation"].tolist(), batch["discount"].tolist()) == ([[0, 0, 2]], [0.25])


@pytest.mark.parametrize("kind", [UniformReplay, PrioritizedReplay])
def test_a_saved_memory_samples_the_same_and_writes_only_new_rows(kind, tmp_path):
    memory, checkpoints, rng = (
        make(kind, num_envs=2, capacity=25),
        Checkpoints(tmp_path),
        np.random.default_rng(0),
    )
    for save in range(4):
        memory.add(steps([3, 5], 5, start=5 * save))
        if on_errors := memory.sample((1, 8), rng).on_errors:
            on_errors(3 * rng.random((1, 8)))
        checkpoints.save(save, {}, memory.get_state(), keep=1)
    assert sorted(int(path.name[:12]) for path in (tmp_path / "checkpoints/replay").iterdir()) == [10, 20, 30]
    restored = make(kind, num_envs=2, capacity=25)
    restored.set_state(Checkpoints(tmp_path).load_to_resume()[1])
    for each in (memory, restored):
        each.add(steps([3, 5], 1, start=20))
    np.testing.assert_equal(
        *(each.sample((2, 30), np.random.default_rng(1)).columns for each in (memory, restored))
    )


@given(st.lists(st.sampled_from([0, 0, 1, 2, 5]), min_size=1, max_size=300).filter(any))
def test_the_tree_finds_what_a_linear_search_does(leaves):
    tree = SumTree(len(leaves))
    tree.set(np.arange(len(leaves)), 9.0)
    tree.set(np.arange(len(leaves)), np.array(leaves))
    shares = np.append(np.random.default_rng(0).random(50), [0, np.nextafter(1, 0)])
    assert (
        tree.find(shares).tolist()
        == np.searchsorted(np.cumsum(leaves), shares * sum(leaves), "right").tolist()
    )


@pytest.mark.parametrize(("exponent", "chances"), [(0.5, [1, 2, 3, 3]), (0, [1, 1, 1, 1])])
def test_priorities_decide_chances_and_weights(exponent, chances):
    memory = make(PrioritizedReplay, capacity=8, priority_exponent=exponent, importance_exponent=0.5)
    rng = np.random.default_rng(0)
    memory.add(steps([9], 3))
    sample = memory.sample((1, 3), rng)
    sample.on_errors(np.float32([1, 4, 9])[sample.rows])
    memory.add(steps([9], 1, start=3))  # it enters with the highest priority so far
    sample = memory.sample((1, 900), rng)
    assert np.bincount(sample.rows[0]) / 900 == pytest.approx(np.array(chances) / sum(chances), abs=0.003)
    assert sample.columns["weight"] == pytest.approx(np.array(chances)[sample.rows] ** -0.5, rel=1e-5)


def test_training_feeds_errors_back_as_priorities(tmp_path):
    train(tiny(memory__type="Prioritized", agent__n_step=3))
    priorities = Checkpoints(tmp_path / "run").load_weights()[1]["memory"]["priorities"]
    assert len(priorities) == 256
    assert len(set(priorities)) > 100


def test_a_rollout_marks_where_sums_stop():
    columns = rollout_minibatches(
        steps([2], 5), discount=0.5, rewards=unscaled, epochs=1, batch_size=None, rng=np.random.default_rng(0)
    ).columns
    assert columns["discount"].ravel().tolist() == [0.5, 0, 0.5, 0.5, 0.5]
    assert columns["continues"].ravel().tolist() == [1, 0, 1, 0, 0]


@given(st.integers(1, 200), st.integers(1, 70))
def test_minibatches_cover_each_epoch(rows, batch_size):
    minibatches = shuffled_minibatches(rows, batch_size, 2, np.random.default_rng(0))
    assert len(minibatches) == 2 * -(-rows // batch_size)
    assert min(rows, batch_size) / 2 <= minibatches.shape[1] <= batch_size
    for epoch in np.split(minibatches, 2):
        assert set(epoch.ravel()) == set(range(rows))


@pytest.mark.slow
@pytest.mark.parametrize(("rollout", "batch_size", "updates"), [(65, 64, 4), (3, 2, 4)])
def test_an_awkward_rollout_leaves_finite_weights(rollout, batch_size, updates):
    sizes = {"agent__rollout_steps_per_env": rollout, "agent__batch_size": batch_size}
    assert train(tiny("PPO", schedule__total_steps=rollout, **sizes)).updates == updates
    assert all(np.isfinite(value).all() for value in weights("run").values() if value is not None)


def test_a_key_of_action_info_may_come_and_go():
    recent, memory = RecentSteps(), make(capacity=3)
    recent.add({"reward": [1.0]})
    recent.add({"reward": [2.0], "note": np.array([7])})
    memory.add(recent.take())
    for _ in range(2):
        memory.add({"reward": np.ones((1, 1), np.float32)})
    assert memory.table.read("note", np.arange(1, 4)).tolist() == [7, 0, 0]


def test_a_capacity_that_cannot_fit_is_refused():
    with pytest.raises(coachlite.PresetError, match=r"memory.capacity: .* GB"):
        coachlite.load_preset(tiny(memory__capacity=10**13))
