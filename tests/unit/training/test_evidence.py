"""What training records for `diagnose`."""

from types import SimpleNamespace

import numpy as np
import pytest

from coachlite.config.env import FilterSettings
from coachlite.evaluation.repeats import SeedCheck
from coachlite.runs.archive import read_archive, write_archive
from coachlite.training.evidence import EXCERPT_STEPS, Evidence


def evidence(copies=1, discount=0.5, **filters):
    return Evidence(copies, discount, FilterSettings(**filters), SimpleNamespace(is_bounded=True))


def steps_of(reward, entries=2, **columns):
    reward = np.array(reward, np.float32).reshape(len(reward), -1)
    flags = {name: np.reshape(column, reward.shape).astype(bool) for name, column in columns.items()}
    return {
        "observation": np.zeros((*reward.shape, entries), np.float32),
        "action": np.zeros((*reward.shape, 1), np.float32),
        "reward": reward,
        "terminated": np.zeros(reward.shape, bool),
        "truncated": np.zeros(reward.shape, bool),
    } | flags


def part(steps, when):
    return {name: column[when] for name, column in steps.items()}


@pytest.mark.parametrize("discount", [0.0, 0.9, 1.0])
@pytest.mark.parametrize("period", [1, 7, 60])
@pytest.mark.parametrize("copies", [3, 200])
def test_the_discounted_return_is_the_mean_over_the_steps_of_finished_episodes(discount, period, copies):
    rng = np.random.default_rng(0)
    steps = steps_of(rng.normal(size=(60, copies)), terminated=rng.random((60, copies)) < 0.2)
    returns = []
    for rewards, ends in zip(steps["reward"].T, steps["terminated"].T, strict=True):
        for episode in np.split(rewards, np.flatnonzero(ends) + 1)[:-1]:
            returns += [np.polyval(episode[start:][::-1], discount) for start in range(len(episode))]
    recorded = evidence(copies, discount)
    for start in range(0, 60, period):
        recorded.add(part(steps, slice(start, start + period)))
        recorded._take_in()
    assert recorded.signals()["discounted_return"] == pytest.approx(np.mean(returns), rel=1e-4)
    assert "discounted_return" not in recorded.signals()


def test_a_time_limit_does_not_lower_the_discounted_return_and_filters_count():
    recorded = evidence(discount=0.9, reward_scale=2)
    recorded.add(steps_of([1] * 5, truncated=[0, 0, 0, 0, 1]))
    assert recorded.signals()["discounted_return"] == pytest.approx(20)


def test_a_step_that_only_resets_counts_for_nothing():
    steps = steps_of([3, 3, 0, 3], terminated=[0, 1, 0, 1], autoreset=[0, 0, 1, 0])
    steps["observation"][2], steps["action"][1:3] = 7, -1.5
    recorded = evidence()
    recorded.add(steps)
    assert recorded.signals() == pytest.approx({"discounted_return": 3.5, "actions_at_bounds": 1 / 3})
    counts = recorded.counts
    assert (counts.steps, counts.usual_reward, counts.other_rewards, counts.episodes) == (3, 3, 0, 2)
    assert counts.only_observation.tolist() == [0, 0]


def test_one_other_reward_or_observation_in_any_copy_is_noticed():
    steps, recorded = steps_of(np.ones((40, 64))), evidence(64)
    steps["reward"][39, 63], steps["observation"][39, 63, 1] = -5, 1e-9
    recorded.add(part(steps, slice(20)))
    recorded.add(part(steps, slice(20, 40)))
    counts = recorded.counts
    assert (counts.other_rewards, counts.largest_reward, counts.only_observation) == (1, 5, None)


@pytest.mark.parametrize(("copies", "entries"), [(1, 64), (16, 8), (2, 65)])
def test_excerpts_are_few_spread_over_the_run_and_end_with_it(copies, entries):
    recorded, period, time = evidence(copies), 700, 70_000
    for start in range(0, time, period):
        recorded.add(steps_of(np.tile(np.arange(start, start + period)[:, None], copies), entries))
    recorded.signals()
    earlier, latest = recorded.excerpts.earlier, recorded.excerpts.latest
    starts = [each["reward"][0, 0] for each in earlier]
    assert (starts[0], len(set(np.diff(starts)))) == (0, 1)
    assert starts[-1] > time / 3
    assert latest["reward"][-1, 0] == time - 1
    assert all((np.diff(each["reward"], axis=0) == 1).all() for each in (*earlier, latest))
    assert sum(each["reward"].size for each in (*earlier, latest)) <= 20 * EXCERPT_STEPS
    assert ("observation" in latest) == (entries <= 64)


def test_evidence_that_was_saved_goes_on_as_if_it_had_not_been(tmp_path):
    rng = np.random.default_rng(0)
    steps = steps_of(rng.normal(size=(5000, 1)), terminated=rng.random(5000) < 0.1)
    steps["action"][:] = rng.normal(size=(5000, 1, 1))
    files, signals = [], []
    for saves_at in (None, 3300):
        recorded = evidence()
        for start in range(0, 5000, 100):
            if start == saves_at:
                write_archive(tmp_path / "saved", recorded.get_state())
                recorded = evidence()
                recorded.set_state(read_archive(tmp_path / "saved"))
            recorded.add(part(steps, slice(start, start + 100)))
        signals.append(recorded.signals())
        files.append(recorded.get_state())
    assert signals[0] == signals[1]
    np.testing.assert_equal(*files)


def repeats(*resets):
    check = SeedCheck()
    for seed, kwargs, observation in resets:
        check.note(np.array([seed]), kwargs, np.array([observation]))
    return list(check.get_state()["repeated"].values())


def test_resets_with_the_same_seed_and_arguments_are_compared():
    assert repeats((1, "", 0.5), (2, "", 0.7), (1, "harder", 0.9)) == []
    assert repeats((1, "", 0.5), (2, "", 0.7), (1, "", 0.5), (2, "", 0.8)) == [True, False]
    assert repeats((1, "", 0.5), (1, "", 0.6), (1, "", 0.6)) == [True]
    assert len(repeats(*[(seed % 50, "", 0.5) for seed in range(100)])) == 16
