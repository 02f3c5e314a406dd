"""`env.max_restarts` and `env.step_timeout`."""

import contextlib
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
from collecting import through_a_file
from crashing import is_step
from marks import slow
from processes import is_alive, wait_until
from running import rows, train, weights
from stopping import brief, environment_only, stored_summary

import coachlite
from coachlite.environments.factory import EnvFactory
from coachlite.environments.vector.collector import Collector
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.restarts import RestartingCopies, Restarts
from coachlite.environments.vector.workers import WorkerCopies
from coachlite.memories.rollout import RecentSteps


@contextlib.contextmanager
def collecting(kwargs, **env):
    env = {"index_kwarg": "index", "max_restarts": 9, "kwargs": {"lengths": [5]} | kwargs} | env
    parameters = environment_only("crashing:Crashing", **env)
    count, workers = parameters.env.num_envs, parameters.env.num_workers
    copies = (
        WorkerCopies(EnvFactory.of(parameters), range(count), workers)
        if workers
        else LocalCopies(EnvFactory.of(parameters), range(count))
    )
    with contextlib.closing(copies):
        collector = Collector(
            RestartingCopies(copies, parameters.env, 0, Restarts(parameters.env.max_restarts))
        )
        collector.set_attribute("phase", "train")
        yield collector


def play(collector, calls):
    """The columns, and each episode's copy, length and return."""
    recent, episodes = RecentSteps(), []
    for _ in range(calls):
        transitions, ended = collector.step(lambda seen: (np.zeros(len(seen.observation), int), {}))
        if transitions:
            recent.add(transitions)
        episodes += [(each.env_index, each.episode_length, each.episode_return) for each in ended or ()]
    return recent.take(), episodes


def assert_no_transition_crosses_episodes(columns):
    real, time = is_step(columns), columns["observation"][..., 2]
    assert np.all((columns["next_observation"] - columns["observation"])[real] == [0, 0, 1])
    assert np.array_equal(columns["episode_start"], (time == 0) | ~real)
    assert np.array_equal(columns["terminated"], real & (time == 4))
    assert not columns["reward"][~real].any()


def test_a_lone_copys_episode_is_truncated_at_its_last_good_step(caplog):
    with collecting({"life": 8}) as collector:
        collector.set_attribute("bonus", 1.0)
        columns, episodes = play(collector, 16)
    assert episodes == [(0, 5, 10), (0, 2, 4)] * 2 and collector.steps == 14
    assert_no_transition_crosses_episodes(columns)
    assert "Restart 2 of at most 9" in caplog.text and "the simulator crashed" in caplog.text


@pytest.mark.parametrize(
    ("how", "env", "lost"),
    [
        ("raises", {}, [1]),
        slow("raises", {"num_workers": 2}, [1]),
        slow("dies", {"num_workers": 2}, [0, 1]),
        slow("hangs in C", {"num_workers": 2, "step_timeout": 2}, [0, 1]),
    ],
)
def test_the_other_copies_go_on_and_no_process_is_left(how, env, lost):
    with collecting({"how": how, "culprit": 1, "engine": True}, num_envs=3, **env) as collector:
        columns, episodes = play(collector, 13)
    assert_no_transition_crosses_episodes(columns)
    assert np.argwhere(~is_step(columns)).tolist() == [[7, copy] for copy in lost]
    for copy in range(3):
        assert [each[1] for each in episodes if each[0] == copy] == ([5, 2, 5] if copy in lost else [5, 5])
    engines = Path("made.log").read_text().split()[1::2]
    wait_until(lambda: not any(map(is_alive, engines)))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("how", "workers"), [("raises", 0), slow("dies", 1)])
def test_a_reset_that_fails_cuts_only_the_episodes_that_it_takes_with_it(how, workers):
    kwargs = {"how": how, "place": "reset", "life": 2, "culprit": 0, "lengths": [5, 9]}
    with collecting(kwargs, num_envs=2, num_workers=workers) as collector:
        columns, episodes = play(collector, 10)
    assert is_step(columns).all() and collector.steps == 18
    assert episodes == [(0, 5, 5), (1, 5, 5) if workers else (1, 9, 9)]


def test_a_run_saved_just_after_a_restart_resumes():
    with collecting({"life": 4, "culprit": 1}, num_envs=2) as first:
        play(first, 4)
        state = through_a_file(first.get_state())
        expected = play(first, 3)
    with collecting({"life": 4, "culprit": 1}, num_envs=2) as second:
        assert second.set_state(state) is None
        np.testing.assert_equal(play(second, 3), expected)


def crashing(agent="DQN", level="crashing:Crashing", **overrides):
    return brief(agent, level, **{"imports": ["crashing"], "env__max_restarts": 99} | overrides)


TWO = {"env__num_envs": 2, "env__index_kwarg": "index", "env__kwargs": {"culprit": 1}}


@pytest.mark.parametrize(
    ("agent", "overrides"),
    [
        ("PPO", TWO),
        slow("DQN", TWO | {"agent__n_step": 3, "memory__type": "Prioritized"}),
        slow("DQN", {"level": "crashing:CrashingVector", "env__num_envs": 2}),
    ],
)
def test_training_goes_on_and_counts_its_restarts(agent, overrides, caplog):
    summary = train(crashing(agent, **overrides))
    assert summary.status == "finished" and not summary.exact_resume
    assert stored_summary()["restarts"] == caplog.text.count("Restart ") >= 5
    assert all(np.isfinite(array).all() for array in weights("run").values() if array is not None)


@pytest.mark.parametrize(("how", "workers"), [("raises", 0), slow("dies", 1)])
def test_an_evaluation_episode_that_fails_is_played_again(how, workers):
    env = {"env__kwargs": {"how": how, "life": 999}, "env__evaluation_kwargs": {"life": 8}}
    summary = train(crashing(env__num_workers=workers, schedule__evaluation_episodes=4, **env))
    assert summary.last_evaluation.returns == [3, 3, 3, 3] and summary.restarts == 1


def test_an_evaluation_episode_that_always_fails_counts_as_far_as_it_came(caplog):
    summary = train(crashing(env__kwargs={"life": 999}, env__evaluation_kwargs={"life": 3}))
    assert summary.last_evaluation.returns == [2] and summary.restarts == 3
    assert "failed 3 times" in caplog.text


def test_an_evaluation_whose_reset_fails_takes_another_seed():
    summary = train(crashing(level="crashing:bad_seed_if", env__evaluation_kwargs={"evaluates": True}))
    assert summary.last_evaluation.returns == [3] and summary.restarts == 1


@pytest.mark.slow
def test_hindsight_learns_on_while_its_copy_is_made_anew():
    overrides = TWO | {"env__kwargs": {}, "env__index_kwarg": None, "memory__type": "Hindsight"}
    summary = train(crashing(level="crashing:CrashingGoals", agent__train_every=22, **overrides))
    assert summary.status == "finished" and summary.restarts >= 6


def test_one_failure_too_many_fails_the_run_and_saves_it():
    with pytest.raises(
        coachlite.RunError, match=r"(?s)crashed.*All 2 of env\.max_restarts.*saved at step 21"
    ):
        train(crashing(env__max_restarts=2))
    assert stored_summary()["restarts"] == 2 and len(rows("run")) == 8


@pytest.mark.slow
def test_a_timeout_without_restarts_fails_the_run_and_says_where():
    env = {"env__max_restarts": 0, "env__num_workers": 1, "env__step_timeout": 2}
    told = r"(?s)Environment 0 passed env\.step_timeout.*crashing\.py.*in reach.*saved at step 7"
    with pytest.raises(coachlite.RunError, match=told):
        train(crashing(env__kwargs={"how": "hangs"}, **env))
    assert not multiprocessing.active_children()


def test_a_timeout_needs_workers():
    with pytest.raises(coachlite.PresetError, match="step_timeout needs workers"):
        coachlite.load_preset(crashing(env__step_timeout=5))
