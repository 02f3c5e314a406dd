"""What `Auto` does with simulators that fail, hang, are slow, share state or have long episodes."""

import dataclasses
import logging
import threading
import types
from pathlib import Path
from unittest import mock

import games
import gymnasium
import pytest
import simulators
from running import train
from stopping import stored_summary

import coachlite
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import UserCodeError
from coachlite.loading.auto import planning, rules, survey
from coachlite.system import watchdog
from coachlite.training import budget, reporter

YEAR = 35_040
SPACES = Spaces(Observations.of(gymnasium.spaces.Box(-1, 1, (3,))), Actions.of(gymnasium.spaces.Discrete(2)))


@pytest.fixture
def clock(monkeypatch):
    """The time of planning and of the budget, which only the test's simulators move."""
    clock = mock.Mock(now=1.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    for module in (survey, planning, budget, reporter):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(survey, "_multiplication_seconds", lambda: 3e-11)
    monkeypatch.setattr(budget, "_warned_commands", set())
    return clock


def timed(clock, step=1e-5, reset=0.0, length=13):
    class Timed(simulators.Walk):
        def __init__(self):
            super().__init__(length=length)

        def reset(self, **arguments):
            clock.now += reset
            return super().reset(**arguments)

        def step(self, action):
            clock.now += step
            return super().step(action)

    return Timed


def planned(level, env=None, **schedule):
    preset = {"env": {"level": level, **(env or {})}, "schedule": schedule or {"budget_seconds": 60}}
    return coachlite.load_preset(preset, _started_at=planning.time.monotonic())


class Typo(simulators.Walk):
    def step(self, action):
        return self.positon


def test_a_typo_in_step_is_shown_with_its_traceback_and_no_run_is_made():
    with pytest.raises(UserCodeError, match=r"(?s)At step 0 of Auto's random play.*return self.positon"):
        coachlite.train(Typo, run_dir="run")
    assert not Path("run").exists()


def test_restarts_do_not_hide_a_step_that_never_works():
    with pytest.raises(UserCodeError, match="positon"):
        planned(Typo, {"max_restarts": 2})


def test_check_takes_the_typo_for_bad_input(cli):
    assert "positon" in cli("check", f"{__name__}:Typo", status=2).err


@pytest.mark.slow
def test_a_run_that_failed_at_step_0_gets_a_new_plan(monkeypatch):
    def line(copies):
        monkeypatch.setattr(planning, "copy_limits", lambda *_: ("none", copies + 1))
        return {"overrides": {"schedule.total_steps": 10**6}, "run_dir": "run", "resume": True}

    agent = coachlite.create_agent(
        coachlite.create_environment(first := coachlite.load_preset("simulators:Walk", **line(1))), first
    )
    with mock.patch.object(simulators.Walk, "step", Typo.step), pytest.raises(UserCodeError):
        agent.env.step = Typo.step
        agent.improve()
    assert stored_summary("run")["failed_at"] == 0
    assert coachlite.load_preset("simulators:Walk", **line(4)).env.num_envs == 4


@pytest.mark.parametrize("method", ["reset", "step"])
def test_a_hang_while_loading_draws_the_usual_warning(method, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(watchdog.Watchdog, "patience", 0.05)
    is_told, inner = threading.Event(), getattr(simulators.Walk, method)
    monkeypatch.setattr(
        watchdog.log,
        "filters",
        [lambda record: "in hang" not in record.getMessage() or is_told.set() or True],
    )

    def hang(*arguments, **keywords):
        assert is_told.wait(60)
        return inner(*arguments, **keywords)

    monkeypatch.setattr(simulators.Walk, method, hang)
    planned("simulators:Walk")
    assert "has not answered for" in caplog.text and "is_told.wait" in caplog.text


@pytest.mark.parametrize(("imported", "seconds"), [({"keras"}, 83), (set(), 85)])
def test_slow_resets_are_timed_and_a_budget_that_they_exceed_is_said_before_training(
    clock, caplog, monkeypatch, imported, seconds
):
    monkeypatch.setattr(planning, "sys", types.SimpleNamespace(modules=imported))
    parameters = planned(timed(clock, reset=20))
    assert f"The budget of 60 s cannot be met. The run needs about {seconds} s" in caplog.text
    assert (parameters.env.num_envs, parameters.schedule.evaluate_every) == (1, 0)
    assert clock.now < 42  # one reset for the spaces, and one for the plan


def test_a_budget_that_can_be_met_draws_no_warning(clock, caplog):
    planned(timed(clock, step=0.01, reset=0.5))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.slow
def test_a_late_run_says_so_once_reports_all_its_seconds_and_plays_a_whole_episode(
    clock, caplog, monkeypatch
):
    monkeypatch.setattr("coachlite.experiments.run.time", clock)
    summary = coachlite.train(
        timed(clock, reset=20), schedule={"budget_seconds": 60}, compute={"compile": "eager"}
    )
    assert caplog.text.count("cannot be met") == 1
    assert summary.wall_time == pytest.approx(clock.now - 1, abs=0.01) == pytest.approx(80, abs=0.1)
    assert (summary.best_evaluation.mean_length, summary.best_evaluation.cut_episodes) == (13, 0)


@pytest.mark.slow
def test_a_named_agent_whose_first_rollout_outlasts_the_budget_is_told_at_once(clock, caplog):
    changes = {"env.level": timed(clock, step=1), "env.num_envs": 1, "agent.rollout_steps_per_env": 64}
    changes |= {"schedule.budget_seconds": 10, "schedule.total_steps": 640, "compute.compile": "eager"}
    told_at = []
    with mock.patch.object(budget.log, "warning", lambda *_: told_at.append(clock.now)):
        train({"env": {}, "agent": {"type": "PPO"}, "schedule": {"evaluate_every": 0}}, overrides=changes)
    assert len(told_at) == 1 and told_at[0] < 10


def test_the_end_of_a_year_is_found_and_passed_on(clock):
    parameters = planned(timed(clock, length=YEAR), total_steps=100_000)
    assert (parameters.env.episode_steps, parameters.schedule.evaluate_every) == (YEAR, 0)
    assert (parameters.env.num_envs, parameters.schedule.evaluation_episodes) == (16, 5)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "env"), [(3e-4, {}), (5e-4, {"max_episode_steps": YEAR})])
def test_a_year_of_slower_steps_is_found_or_read_from_its_time_limit(clock, step, env):
    parameters = planned(timed(clock, step=step, length=YEAR), env)
    assert (parameters.env.episode_steps, parameters.schedule.evaluation_episodes) == (YEAR, 1)


def test_one_copy_of_a_long_episode_gets_an_agent_with_replay(clock):
    assert planned(timed(clock, length=6000), {"num_envs": 1}).agent.type == "DQN"


@pytest.mark.parametrize(
    ("full_length", "seconds", "plan"),
    [
        (YEAR, None, ("DQN", 1)),
        (10_000, None, ("PPO", 16)),
        (10**6, None, ("PPO", 16)),
        (YEAR, 60, ("PPO", 16)),
    ],
)
def test_where_random_play_crashes_a_long_episode_one_copy_gets_all_the_steps(full_length, seconds, plan):
    seen = survey.Survey(2e-5, 400, True, 1.0, False, True, 3e-11, full_length=full_length)
    request = rules.Request(SPACES, seen, seconds, 100_000, ["PPO", "DQN"], None, False, False, cores=2)
    sections = rules.plan(request).sections
    assert (sections["agent"]["type"], sections["env"]["num_envs"]) == plan


def test_a_search_that_runs_out_of_time_names_the_remedies(clock, caplog):
    planned(timed(clock, step=5e-4, length=10**6))
    assert "If episodes do end, set env.episode_steps" in caplog.text


def test_the_search_goes_on_where_the_longest_episode_is_within_reach(clock, monkeypatch):
    monkeypatch.setattr(survey, "_LENGTHS_TO_REACH", (30_000,))
    assert planned(timed(clock, step=5e-4, length=30_000)).env.episode_steps == 30_000


def test_short_episodes_are_not_spread(clock):
    assert planned(timed(clock)).env.episode_steps == 0


@pytest.mark.parametrize(
    ("length", "changes", "copies", "episodes"),
    [
        (YEAR, {}, 16, 1),
        (10**6, {}, 2, 1),
        (10**6, {"seconds": 3600}, 16, 2),
        (YEAR, {"seconds": None, "steps": 100_000, "is_batched": True}, 32, 5),
    ],
)
def test_long_episodes_get_the_copies_and_evaluations_that_there_is_time_for(
    length, changes, copies, episodes
):
    seen = survey.Survey(2e-5, length, False, 1.0, False, True, 3e-11, steps_as_one="is_batched" in changes)
    request = rules.Request(SPACES, seen, 60, None, ["PPO"], None, False, False, cores=2)
    sections = rules.plan(dataclasses.replace(request, **changes)).sections
    assert (sections["env"]["num_envs"], sections["schedule"]["evaluation_episodes"]) == (copies, episodes)


@pytest.mark.parametrize(
    ("limits", "env", "plan"),
    [
        (("none", 2), {}, (1, 0, True)),
        (("none", 6), {"num_workers": 2}, (4, 2, True)),
        (("process", 3), {}, (1, 0, False)),  # its steps are quicker than a worker's answer
        (("process", 3), {"num_workers": 1}, (1, 1, True)),
        (("process", 3), {"num_workers": 0}, (1, 0, False)),
        (("machine", 1), {}, (1, 0, False)),
    ],
)
def test_it_plans_for_the_copies_that_it_can_have(clock, monkeypatch, limits, env, plan):
    monkeypatch.setattr(planning, "copy_limits", lambda *_: limits)
    parameters = planned(timed(clock), env)
    assert (
        parameters.env.num_envs,
        parameters.env.num_workers,
        bool(parameters.schedule.evaluate_every),
    ) == plan
    assert parameters.env.shared_state == limits[0]


def test_slow_copies_that_share_a_process_get_one_each(clock, monkeypatch, caplog):
    monkeypatch.setattr(planning, "copy_limits", lambda *_: ("process", 3))
    env = planned(timed(clock, step=0.001)).env
    assert (env.num_envs, env.num_workers) == (2, 2) and "share state" in caplog.text


def test_a_licence_for_two_copies_gives_one_to_training_and_one_to_evaluation():
    class Licensed(simulators.Walk):
        seats = 2

        def __init__(self):
            if not Licensed.seats:
                raise RuntimeError("no licence is free")
            Licensed.seats -= 1
            super().__init__()

        def close(self):
            Licensed.seats += 1

    parameters = planned(Licensed)
    assert parameters.env.num_envs == 1 and parameters.schedule.evaluate_every


@pytest.mark.parametrize(
    "level", ["games:Nim", "classic/tictactoe_v3", games.Nim, games.Nim(), lambda: games.Nim()], ids=range(5)
)
def test_a_game_needs_no_type(level):
    parameters = coachlite.load_preset({"env": {"level": level}, "agent": {"type": "PPO"}})
    assert parameters.env.type == "PettingZoo" and parameters.teams
