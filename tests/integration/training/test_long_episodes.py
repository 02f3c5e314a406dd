"""Training meets every part of a long episode, or says that it has not."""

import contextlib
import re
import signal
from unittest import mock

import numpy as np
import pytest
from marks import slow
from running import same_weights, train
from seasons import COOL, HEAT, Year, Years
from stopping import assert_same_run, brief, environment_only, resume, train_until, training_rows

import coachlite
from coachlite.config.sections import ScheduleSettings
from coachlite.environments.factory import EnvFactory
from coachlite.loading import environment_limits
from coachlite.training import long_episodes
from coachlite.training.learner import OnlineLearner
from coachlite.training.long_episodes import Spread, SpreadCollector

LENGTH = 1200


def years(level="Year", agent="PPO", length=LENGTH, **overrides):
    """Four copies, and just enough steps for one episode between them."""
    settings = {"env__num_envs": 4, "env__kwargs": {"length": length}, "schedule__total_steps": 1280}
    learning = {"agent__rollout_steps_per_env": 80} if agent == "PPO" else {"agent__train_every": 320}
    return brief(agent, f"seasons:{level}", **settings | learning | {"imports": ["seasons"]} | overrides)


@contextlib.contextmanager
def steps_learned_from():
    take_in, met = OnlineLearner.take_in, []

    def noting(source, steps):
        met.extend(np.rint(steps["observation"][..., 0] * LENGTH).ravel().tolist())
        take_in(source, steps)

    with mock.patch.object(OnlineLearner, "take_in", noting):
        yield met


@pytest.mark.parametrize(
    ("level", "agent", "overrides"),
    [
        ("Year", "PPO", {}),
        ("Years", "DQN", {"env__num_envs": 32}),
        slow("looped_years", "PPO", {"env__batched": True}),
        slow("Year", "DQN", {"env__num_workers": 2, "env__max_restarts": 1}),
    ],
)
def test_training_meets_every_step_and_logs_whole_episodes(level, agent, overrides, caplog):
    groups = min(overrides.get("env__num_envs", 4), 16)
    steps = 1280 * overrides.get("env__num_envs", 4) // groups
    with steps_learned_from() as met:
        summary = train(years(level, agent, schedule__total_steps=steps, **overrides))
    assert set(met) >= set(range(LENGTH)) and len(met) == summary.steps == steps
    assert {row["episode_length"] for row in training_rows("run")} == {str(LENGTH)}
    assert "Training met only" not in caplog.text


@pytest.mark.parametrize("level", ["Year", slow("SavedYears")])
def test_it_resumes_exactly_even_from_amid_the_random_play(level):
    train(years(level), "whole")
    skip = SpreadCollector.skip

    def interrupted(collector):
        skip(collector)
        signal.raise_signal(signal.SIGTERM)

    with (
        mock.patch.object(SpreadCollector, "skip", interrupted),
        pytest.raises(coachlite.TrainingInterrupted),
    ):
        train(years(level))
    assert train_until(500, years(level)).steps == 500
    assert resume().exact_resume
    assert_same_run("whole", "run")


@pytest.mark.slow
def test_copies_that_cannot_be_brought_back_are_played_to_where_they_stood():
    with steps_learned_from() as met:
        train_until(640, years("Years"))
        assert not resume().exact_resume
    assert set(met) == set(range(LENGTH))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"length": 4000}, "only 1,280 of an episode's 4,000 steps, .* at least 4,000"),
        slow({"length": 4000, "env__num_envs": 1}, "only 1,280 of an episode's 4,000 steps"),
        slow({"env__episode_steps": 0}, "only 320 of an episode's 1,200 steps, .* env.num_envs to 1 "),
    ],
)
def test_a_run_that_did_not_meet_the_whole_episode_says_so(overrides, message, caplog):
    train(years(**overrides))
    assert re.search(f"Training met {message}", caplog.text)


@pytest.mark.slow
def test_a_runs_length_is_not_taken_for_another_environment():
    train(years())
    assert coachlite.load_preset("run/preset.yaml").env.episode_steps == LENGTH
    other = coachlite.load_preset("run/preset.yaml", overrides={"env.kwargs.length": 3000})
    assert other.env.episode_steps == 3000


def test_measuring_a_short_episode_changes_no_weight(caplog):
    train(years(length=50), "measured")
    train(years(length=50, env__episode_steps=0))
    assert same_weights("measured", "run") and "episode" not in "".join(
        record.message for record in caplog.records if record.name == long_episodes.__name__
    )


@pytest.mark.slow
@pytest.mark.parametrize("level", ["Year", "Years"])
def test_a_copy_that_fails_in_the_random_play_is_restarted(level):
    preset = years(level, env__episode_steps=LENGTH, env__max_restarts=9, schedule__evaluation_episodes=0)
    summary = train(preset | {"env.kwargs": {"length": LENGTH, "fails_at": 800}})
    assert (summary.status, summary.restarts) == ("finished", 2)  # the second as it trains, from step 600


def planned_spread(parameters):
    return long_episodes.planned_spread(parameters.env, parameters.agent, parameters.schedule)


def planned(level, total_steps, **env):
    parameters = environment_only(level, **env)
    schedule = ScheduleSettings(total_steps=total_steps).completed()
    found = environment_limits.found_episode_length(EnvFactory.of(parameters), schedule, None)
    return planned_spread(parameters.replace(schedule=schedule).updated(found))


@pytest.mark.parametrize(
    ("length", "num_envs", "total_steps", "is_spread"),
    [
        (8760, 16, 100_000, True),
        (8760, 16, 1_000_000, True),
        (8760, 16, 10_000_000, True),
        (8760, 1, 100_000, False),
        (1000, 16, 100_000, False),
        (365, 512, 100_000, True),
        (365, 16, 2000, False),
    ],
)
def test_only_an_episode_that_is_long_for_the_run_is_spread(length, num_envs, total_steps, is_spread):
    spread = planned("seasons:Year", total_steps, num_envs=num_envs, kwargs={"length": length})
    assert spread == (Spread(length, num_envs) if is_spread else Spread())


def test_a_bundled_simulator_and_hardware_are_not_measured():
    assert planned("Pendulum-v1", 5000, num_envs=64) == Spread()
    assert planned("seasons:Year", 5000, num_envs=4, resume="restart") == Spread()


def loaded(agent="PPO", level="seasons:Year", schedule=None, **env):
    env = {"level": level, "kwargs": {"length": 6000}} | env
    return coachlite.load_preset({"env": env, "agent": {"type": agent}, "schedule": schedule})


def test_an_agent_without_replay_gets_four_copies_of_a_long_episode(caplog):
    parameters = loaded()
    assert (
        planned_spread(parameters) == Spread(6000, 4) and "With one copy, each update sees" not in caplog.text
    )
    assert parameters.agent == loaded(num_envs=4).agent
    assert parameters.to_preset()["env"].items() >= {"num_envs": 4, "episode_steps": 6000}.items()


@pytest.mark.parametrize(
    "changes",
    [
        {"agent": "DQN"},
        {"kwargs": {"length": 500}},
        {"episode_steps": 0},
        {"schedule": {"total_steps": 2000}},
    ],
    ids=str,
)
def test_one_copy_stays_where_it_does_no_harm(changes, caplog):
    parameters = loaded(shared_state="none", **changes)
    assert (parameters.env.num_envs, planned_spread(parameters)) == (1, Spread())
    assert "With one copy" not in caplog.text


@pytest.mark.parametrize(
    "env",
    [
        {"num_envs": 1, "shared_state": "none"},
        {"shared_state": "machine"},
        {"resume": "restart", "episode_steps": 6000},
        {"level": Year(6000), "kwargs": {}, "episode_steps": 6000},
    ],
    ids=["asked", "shared", "hardware", "instance"],
)
def test_a_run_that_must_have_one_copy_is_warned_before_it_trains(env, caplog):
    assert planned_spread(loaded(**env)) == Spread()
    assert "With one copy, each update sees only one part of an episode's 6,000 steps" in caplog.text


@pytest.mark.parametrize(("seats", "plan"), [(1, (1, False)), (2, (2, False)), (3, (2, True))])
def test_the_default_copies_keep_within_a_licence(seats, plan):
    class Licensed(Year):
        free = seats

        def __init__(self, length):
            if not Licensed.free:
                raise RuntimeError("no licence is free")
            Licensed.free -= 1
            super().__init__(length)

        def close(self):
            Licensed.free += 1

    parameters = loaded(level=Licensed)
    assert (parameters.env.num_envs, bool(parameters.schedule.evaluate_every)) == plan


@pytest.mark.parametrize(("env", "limit"), [({}, 10_000), ({"evaluation_kwargs": {"length": 500}}, None)])
def test_an_endless_task_gets_a_stated_cap_and_its_remedy_before_it_trains(env, limit, monkeypatch, caplog):
    monkeypatch.setattr(environment_limits, "LONGEST_EPISODE", 2000)
    parameters = loaded(shared_state="none", **env)
    assert (parameters.env.episode_steps, parameters.schedule.evaluation_step_limit) == (0, limit)
    assert ("set env.max_episode_steps to 10000" in caplog.text) == bool(limit)
    monkeypatch.setattr(environment_limits, "measure_episode", None)  # seeds and trials do not pay again
    assert coachlite.load_preset(parameters.to_preset()).schedule.evaluation_step_limit == limit


def test_a_vector_instance_that_would_meet_only_the_beginning_is_refused():
    with pytest.raises(coachlite.PresetError, match="would take only its first 320"):
        train(years() | {"env.level": Years(4, LENGTH), "env.kwargs": {}})


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [16, None])
def test_ppo_learns_both_seasons_of_a_year_of_quarter_hours(num_envs):
    schedule = {"total_steps": 100_000, "evaluate_every": 0, "evaluation_episodes": 0, "verdict": False}
    env = {"level": "seasons:Year"} | ({"num_envs": num_envs} if num_envs else {})
    agent = {"type": "PPO", "epochs": 2, "batch_size": 256}
    train({"seed": 0, "env": env, "agent": agent, "schedule": schedule, "imports": ["seasons"]})
    policy = coachlite.load_policy("run")
    for share, outside, right in [
        (0.05, -0.95, HEAT),
        (0.4, 0.8, COOL),
        (0.6, 0.8, COOL),
        (0.95, -0.95, HEAT),
    ]:
        assert policy.act(np.array([share, outside, 1 - right], np.float32)) == right
