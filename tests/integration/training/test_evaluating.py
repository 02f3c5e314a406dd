"""Episodes side by side, and how much of a run evaluating may take."""

import logging

import numpy as np
import pytest
from running import make_agent, rows, train
from stopping import assert_same_run, brief, resume, train_until
from vectors import Endless

import coachlite
from coachlite.environments.vector.copies import LocalCopies
from coachlite.experiments.run import opened_agent


@pytest.fixture(autouse=True)
def nothing_counted(monkeypatch):
    for name in ("made", "evaluated"):
        monkeypatch.setattr(Endless, name, [])


def long_run(length, **overrides):
    """Ten evaluations of two episodes would be due."""
    preset = brief(
        level="vectors:Endless",
        env__num_envs=50,
        env__kwargs={"length": length},
        env__evaluation_kwargs={"evaluates": True},
        agent__train_every=5000,
        schedule__total_steps=10_000,
        schedule__evaluation_episodes=2,
        schedule__checkpoint_every=0,
        **overrides,
    )
    del preset["schedule"]["evaluate_every"]
    return preset


def run_evaluation(preset, episodes):
    with opened_agent(coachlite.load_preset(preset)) as agent:
        return agent.evaluate(episodes)


def evaluated_at(run_dir="run"):
    return sorted({int(row["step"]) for row in rows(run_dir) if row["phase"] == "test"})


@pytest.mark.parametrize("recurrent", [False, True])
def test_side_by_side_gives_each_episode_as_it_would_be_alone(recurrent):
    def returns(**overrides):
        preset = brief("PPO", "CartPole-v1", network__recurrent=recurrent, **overrides)
        return run_evaluation(preset, 7).returns

    alone = returns(schedule__evaluation_envs=1)
    assert len(set(alone)) > 1 and alone == returns(schedule__evaluation_envs=3) == returns()


@pytest.mark.parametrize(
    ("level", "overrides", "copies"),
    [
        ("CartPole-v1", {}, 4),
        ("coachlite.environments.tasks:Bearing", {}, 4),
        ("CartPole-v1", {"env__wrappers": ["gymnasium:Wrapper"]}, 1),
        ("simulators:Walk", {}, 1),
        ("simulators:Walk", {"schedule__evaluation_envs": 3}, 3),
    ],
)
def test_only_bundled_simulators_are_copied_unasked(level, overrides, copies, monkeypatch):
    step, widths = LocalCopies.step, []
    monkeypatch.setattr(LocalCopies, "step", lambda *given: widths.append(len(given[1])) or step(*given))
    run_evaluation(brief(level=level, **overrides), 4)
    assert max(widths) == copies


def test_an_environment_that_the_caller_holds_plays_every_episode():
    agent = make_agent(brief(level="CartPole-v1"))
    agent.env.env.unwrapped.x_threshold = -1
    assert agent.evaluate(3).returns == [1, 1, 1]


def test_by_default_evaluations_wait_until_training_has_paid_for_them():
    train(long_run(240), "whole")
    assert evaluated_at("whole") == [1000, 3000, 5000, 8000, 10_000]
    train_until(4000, long_run(240))
    resume()
    assert_same_run("whole", "run")


def test_one_that_would_take_more_than_the_runs_share_is_given_up(caplog, monkeypatch):
    monkeypatch.setattr("coachlite.runs.progress.LINE_SECONDS", 0)
    monkeypatch.setattr("coachlite.training.reporter.REFRESH_SECONDS", 0.001)
    with caplog.at_level(logging.INFO, "coachlite"):
        last = train(long_run(1500)).last_evaluation
    assert evaluated_at() == [10_000]
    assert np.isclose(len(Endless.evaluated) - 2 * last.mean_length, 2000, atol=2)
    assert caplog.text.count("is abandoned") == 1 and "step 1,000 of 10,000, evaluating" in caplog.text
    assert "evaluating: 0 steps" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("asked", [{"schedule__evaluate_every": 1000}, {"schedule__stop_at_return": 1e9}])
def test_evaluations_that_were_asked_for_are_all_played(asked):
    train(long_run(240, **asked))
    assert evaluated_at() == list(range(1000, 10_001, 1000))


@pytest.mark.parametrize("by_preset", [False, True])
def test_asking_for_them_on_resuming_lifts_the_default_share(by_preset):
    train_until(6000, long_run(240))
    source = long_run(240) if by_preset else None
    train(source, resume=True, overrides={"schedule.evaluate_every": 1000})
    assert evaluated_at()[-4:] == [7000, 8000, 9000, 10_000]
