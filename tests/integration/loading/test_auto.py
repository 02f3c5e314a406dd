"""`Auto`, a level in place of a preset, and a budget in seconds."""

import dataclasses
import json
import threading
import time
from pathlib import Path
from unittest import mock

import gymnasium
import pytest
import simulators
from hypothesis import given
from hypothesis import strategies as st
from marks import slow
from running import command, same_weights, train
from stopping import at_step, stored_summary, train_until

import coachlite
from coachlite.config.yaml_files import read_document
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.experiments import seeds
from coachlite.loading.auto import planning, rules, survey
from coachlite.loading.auto.survey import Survey
from coachlite.loading.reading import find_run
from coachlite.runs.files import write_record
from coachlite.runs.folder import SEEDS_FILE, RunFolder
from coachlite.training import budget

BOX = gymnasium.spaces.Box(-1, 1, (3,))
DISCRETE = Spaces(Observations.of(BOX), Actions.of(gymnasium.spaces.Discrete(2)))
CHEAP = Survey(2e-5, 100, True, 1.0, False, True, multiplication_seconds=3e-11)
REQUEST = rules.Request(DISCRETE, CHEAP, 60, None, ["PPO", "DQN"], None, False, False, cores=2)
CONTINUOUS = {"spaces": Spaces(Observations.of(BOX), Actions.of(BOX)), "agents": ["PPO", "SAC"]}
WIDE = Spaces(Observations.of(gymnasium.spaces.Box(-1, 1, (105,))), Actions.of(BOX))
GRID = Spaces(Observations.of(gymnasium.spaces.MultiBinary((10, 10, 4))), DISCRETE.actions)


def planned(**changes):
    return rules.plan(dataclasses.replace(REQUEST, **changes))


@pytest.mark.parametrize(
    ("changes", "agent"),
    [
        ({}, "PPO"),
        (CONTINUOUS, "PPO"),
        ({"seconds": None, "steps": 10_000}, "DQN"),
        (CONTINUOUS | {"survey": CHEAP._replace(step_seconds=0.01)}, "SAC"),
        (CONTINUOUS | {"seconds": 300}, "SAC"),
        (CONTINUOUS | {"seconds": 100, "spaces": WIDE}, "PPO"),
        (CONTINUOUS | {"seconds": 3000, "spaces": WIDE}, "SAC"),
        ({"steps": 10_000, "agents": ["PPO"]}, "PPO"),
        ({"seconds": 2}, "PPO"),  # few steps, but DQN would take far fewer
        ({"survey": CHEAP._replace(step_seconds=0.01)}, "DQN"),
        ({"spaces": GRID, "agents": ["PPO", "DQN", "PQN"]}, "PQN"),
    ],
)
def test_cheap_steps_get_ppo_and_few_or_costly_ones_replay(changes, agent):
    assert planned(**changes).sections["agent"]["type"] == agent


def test_slow_steps_get_workers_unless_there_can_be_only_one_copy():
    slow_steps = CHEAP._replace(step_seconds=0.01)
    assert (
        planned(survey=slow_steps._replace(can_be_copied=False)).sections["schedule"]["evaluate_every"] == 0
    )

    def copies_and_workers(**seen):
        env = planned(survey=CHEAP._replace(**seen), agents=["PPO"], seconds=6000).sections["env"]
        return env["num_envs"], env.get("num_workers", 0)

    assert [copies_and_workers(step_seconds=each) for each in (1e-4, 5e-4, 0.1)] == [(16, 0), (16, 2), (2, 2)]
    assert copies_and_workers(step_seconds=0.01, can_be_copied=False) == (1, 0)


@pytest.mark.parametrize(("level", "discount"), [("Fermenter", 0.999), ("Tickets", 0.99), ("Battery", 0.99)])
def test_a_reward_that_comes_at_the_end_gets_a_longer_horizon(level, discount):
    assert resolved(f"coachlite.environments.tasks:{level}", agent__epochs=4).agent.discount == discount


@pytest.mark.parametrize(("mean_reward", "returns"), [(1, (3, 0.995)), (-1, (1, None))])
def test_sac_looks_further_where_it_pays_to_last(mean_reward, returns):
    plan = planned(**CONTINUOUS, seconds=300, survey=CHEAP._replace(mean_reward=mean_reward))
    assert (plan.sections["agent"]["n_step"], plan.sections["agent"].get("discount")) == returns


@given(
    st.floats(1e-6, 100),
    st.floats(0.1, 1e6),
    st.none() | st.integers(1, 10**9),
    st.sampled_from([*rules.AGENTS]),
)
def test_any_plan_learns_before_it_ends_and_names_the_length_of_its_schedules(cost, seconds, steps, name):
    plan = planned(survey=CHEAP._replace(step_seconds=cost), seconds=seconds, steps=steps, agents=[name])
    agent, schedule = plan.sections["agent"], plan.sections["schedule"]
    assert schedule.get("heatup_steps", 0) < plan.steps == agent["learning_rate"]["steps"]
    assert plan.steps <= schedule["total_steps"] == (steps or schedule["total_steps"])
    assert agent.get("updates_per_train", 1) >= 1


def resolved(level="simulators:Walk", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return coachlite.load_preset(level, overrides={"schedule.budget_seconds": 5} | overrides)


def test_it_says_what_it_chose_and_takes_a_minute_unless_told(caplog):
    with caplog.at_level("INFO"):
        parameters = coachlite.load_preset({"env": {"level": "simulators:Walk"}})
    assert parameters.schedule.budget_seconds == 60
    assert "random episodes last 13" in caplog.text and f"It chose {parameters.agent.type}" in caplog.text


@pytest.mark.parametrize(
    ("key", "value", "agent"),
    [
        ("agent.clip_range", 0.1, "PPO"),
        ("network.recurrent", True, "PPO"),
        ("memory.capacity", 777, "DQN"),
        ("agent.n_step", 5, "DQN"),
        ("agent.q_lambda", 0.5, "PQN"),
        ("exploration.epsilon", 0.2, "DQN"),
    ],
)
def test_what_the_user_sets_wins_and_decides_the_agent(key, value, agent):
    preset = resolved(**{key: value, "env.num_envs": 3, "agent.discount": 0.5}).to_preset()
    section, name = key.split(".")
    assert (preset[section][name], preset["agent"]["type"]) == (value, agent)
    assert (preset["env"]["num_envs"], preset["agent"]["discount"]) == (3, 0.5)


def test_a_key_that_is_searched_decides_the_agent_too():
    assert resolved(search={"agent.q_lambda": {"choices": [0.5, 0.9]}}).agent.type == "PQN"


@pytest.mark.parametrize(("period", "updates"), [(1, 1), (400, 100)])
def test_another_period_keeps_the_planned_updates_for_a_step(period, updates):
    agent = resolved(agent__train_every=period, schedule__total_steps=10_000).agent
    assert (agent.type, agent.updates_per_train) == ("DQN", updates)


@pytest.mark.parametrize(
    "keys",
    [
        {"agent.batch_size": 16_384},
        {"agent.rollout_steps_per_env": 2},
        {"network.recurrent": True, "network.sequence_steps": 1024},
    ],
)
def test_a_rollout_holds_the_batch_and_the_sequence(keys, caplog):
    parameters = resolved(**keys, agent__clip_range=0.1, schedule__total_steps=10**6)
    steps = parameters.agent.rollout_steps_per_env
    assert steps * parameters.env.num_envs >= parameters.agent.batch_size
    assert steps >= keys.get("network.sequence_steps", 1) and "no effect" not in caplog.text


def test_it_plans_with_the_users_workers_and_network():
    assert resolved(env__num_workers=3).env.num_envs % 3 == 0
    costly = {"survey": CHEAP._replace(step_seconds=1e-3), "agents": ["PPO"]}
    assert planned(**costly, num_workers=0).steps < 0.6 * planned(**costly).steps
    assert planned(hidden=[512, 512]).steps < planned().steps / 5


def test_what_cannot_be_pickled_stays_out_of_workers(monkeypatch):
    monkeypatch.setattr(planning, "usable_cores", lambda: 2)
    monkeypatch.setattr(planning, "survey", lambda *_: CHEAP._replace(step_seconds=0.01))

    def workers(held):
        return resolved({"env": {"level": lambda: held and simulators.Walk()}}).env.num_workers

    assert (workers("text"), workers(threading.Lock())) == (2, 0)


@pytest.mark.slow
def test_a_simulator_that_may_die_is_surveyed_in_a_worker(caplog):
    env = {"level": "simulators:Faulty", "kwargs": {"fault": "dies"}, "num_workers": 1, "max_restarts": 3}
    with caplog.at_level("INFO"):
        resolved({"env": env}, schedule__budget_seconds=9000)
    assert "random episodes last 13" in caplog.text


def test_the_users_schedule_ends_when_the_plan_does():
    agent = resolved(agent__critic_learning_rate={"from": 1e-3, "to": 0}).agent
    assert agent.critic_learning_rate.steps == agent.learning_rate.steps


def test_it_plans_for_max_seconds_if_that_is_the_only_limit(caplog):
    with caplog.at_level("INFO"):
        schedule = resolved(schedule__budget_seconds=None, schedule__max_seconds=7).schedule
    assert schedule.budget_seconds is None and "It plans for 7 s" in caplog.text


def test_an_empty_section_leaves_the_plan_whole():
    Path("mine.yaml").write_text("env: {level: 'simulators:Walk'}\nschedule:\n")
    assert coachlite.load_preset("mine.yaml").schedule.budget_seconds == 60


def test_a_dataset_alone_needs_an_agent_named():
    with pytest.raises(coachlite.PresetError, match="Auto needs an env"):
        coachlite.train(None, dataset={"path": "log.csv"})


def test_other_seconds_are_not_cut_short_where_an_earlier_run_ended():
    ended = resolved(schedule__stop_at_step=64).to_preset()
    assert resolved(ended).schedule.stop_at_step == 64
    assert resolved(ended, schedule__budget_seconds=50).schedule.stop_at_step is None


def test_a_misspelt_key_is_still_an_error():
    with pytest.raises(coachlite.PresetError, match="did you mean 'discount'"):
        resolved(agent__discont=0.9)


def test_an_environment_that_holds_a_port_gets_one_copy():
    parameters = resolved("simulators:Seat")
    assert (parameters.env.num_envs, parameters.schedule.evaluate_every) == (1, 0)
    assert not list(Path().glob("seat-*"))


def test_hardware_gets_one_copy_and_is_not_moved(monkeypatch):
    monkeypatch.setattr(simulators.Walk, "step", lambda *_: pytest.fail("the hardware moved"))
    parameters = resolved(env__resume="restart")
    assert parameters.env.num_envs == 1
    assert parameters.schedule.total_steps >= 100 * parameters.agent.learning_rate.steps  # it may be quick


@pytest.mark.slow
def test_an_instance_trains_with_no_agent_named():
    summary = coachlite.train(simulators.Walk(), schedule={"total_steps": 200}, compute={"compile": "graph"})
    assert summary.steps == 200 and summary.updates and summary.run_dir.parent.name == "Walk_Auto"


def test_a_file_wins_over_a_level_of_its_name():
    Path("CartPole-v1").write_text("env: {level: Acrobot-v1}\nagent: {type: PPO}")
    assert coachlite.load_preset("CartPole-v1").env.level == "Acrobot-v1"


@pytest.mark.slow
def test_steps_that_are_slower_than_planned_are_still_saved(monkeypatch):
    line = {"schedule.budget_seconds": 9000, "schedule.total_steps": 64, "schedule.checkpoint_every": 10**6}
    line |= {"agent.train_every": 16, "schedule.heatup_steps": 60, "compute.compile": "eager"}
    later = mock.Mock(monotonic=lambda: time.monotonic() + 1000)
    with at_step(20, lambda: monkeypatch.setattr(budget, "time", later)):
        train("simulators:Walk", overrides=line)
    assert len(find_run("run").checkpoints.newest_first()) == 2


@pytest.mark.slow
def test_episodes_that_never_end_are_evaluated_for_the_time_that_is_left():
    env = {"level": "simulators:Walk", "kwargs": {"length": 10**9}}
    summary = coachlite.train(env, schedule={"budget_seconds": 0.1}, compute={"compile": "eager"})
    assert summary.stop_reason == "budget_seconds" and 1 <= summary.last_evaluation.mean_length < 10_000


def test_a_level_does_not_stand_for_the_runs_of_a_preset_that_is_named_as_its_file(monkeypatch):
    monkeypatch.setattr(RunFolder, "newest", lambda name: name)
    assert (find_run("shop.py:Shop"), find_run("shop.yaml")) == ("Shop", "shop")


def test_the_starter_preset_is_autos(cli):
    cli("init", "--level", "Acrobot-v1", "-o", "starter.yaml")
    assert read_document(Path("starter.yaml")).data["agent"] == {"type": "Auto"}
    assert json.loads(cli("check", "starter.yaml", "--json").out)["env"]["level"] == "Acrobot-v1"


@pytest.mark.parametrize("key", ["agent.n_step", slow("agent.epochs")])
def test_a_run_that_its_time_ended_resumes_by_the_same_line_and_repeats_from_its_preset(key, monkeypatch):
    line = {"schedule.budget_seconds": 9000, key: 1, "compute.compile": "graph", "network.hidden": [8]}
    line |= {"agent.train_every": 64, "schedule.heatup_steps": 64} if key == "agent.n_step" else {}
    line |= {"agent.rollout_steps_per_env": 32, "env.num_envs": 2} if key == "agent.epochs" else {}
    train_until(100, "simulators:Walk", overrides=line)
    planned_at_first = Path("run/preset.yaml").read_text()
    with at_step(200, lambda: monkeypatch.setattr(budget, "LEAVING_SECONDS", 9000)):
        summary = train("simulators:Walk", overrides=line, resume=True)
    assert (summary.steps, summary.stop_reason) == (256, "budget_seconds")
    assert Path("run/preset.yaml").read_text() == planned_at_first.replace(
        "stop_at_step: null", "stop_at_step: 256"
    )
    assert train("simulators:Walk", overrides=line, resume=True).steps == 256
    assert train("run/preset.yaml", "again").steps == 256 and same_weights("run", "again")
    longer = train("simulators:Walk", overrides=line | {"schedule.budget_seconds": 9001}, resume=True)
    assert longer.steps > 256


@pytest.mark.slow
def test_seeds_share_one_plan_and_the_time():
    Path("mine.py").write_text("from simulators import Walk as Mine")
    result = command("train", "mine.py:Mine", "--seconds", 2, "--seeds", "0,1", "--run-dir", "runs")
    assert result.returncode == 0 and result.stderr.count("It chose") == 1, result.stderr
    first, second = (read_document(Path(f"runs/seed-{seed}/preset.yaml")).data for seed in (0, 1))
    assert first["agent"] == second["agent"] and first["schedule"]["budget_seconds"] == 1
    assert stored_summary("runs/seed-1")["stop_reason"] == "budget_seconds"


def test_resumed_seeds_share_the_time_though_they_are_not_named_again(cli, monkeypatch):
    Path("runs").mkdir()
    write_record(Path("runs", SEEDS_FILE), {"format": seeds.FORMAT, "seeds": [0, 1, 2]})
    monkeypatch.setattr(seeds, "train_seeds", spy := mock.Mock(return_value=[]))
    cli("train", "simulators:Walk", "--seconds", "60", "--resume", "--run-dir", "runs", "--jobs", "1")
    assert spy.call_args.args[1]["schedule.budget_seconds"] == 20


@pytest.fixture
def clock(monkeypatch):
    """The survey's time, which only the test's simulators move."""
    now = mock.Mock(seconds=0.0)
    monkeypatch.setattr(
        survey, "time", mock.Mock(monotonic=lambda: now.seconds, perf_counter=lambda: now.seconds)
    )
    monkeypatch.setattr(survey, "_multiplication_seconds", lambda: CHEAP.multiplication_seconds)
    return now


def timed_walk(clock, step=1e-3, first_step=0.0, opening=0.0):
    class Timed(simulators.Walk):
        def __init__(self):
            super().__init__()
            self.delay = first_step
            clock.seconds += opening

        def step(self, action):
            clock.seconds, self.delay = clock.seconds + step + self.delay, 0
            return super().step(action)

    return Timed


def plan_for(**env):
    return coachlite.load_preset({"env": env, "agent": {"clip_range": 0.2}, "schedule": {"max_seconds": 60}})


def test_a_first_step_that_compiles_does_not_change_the_plan(clock):
    slow_start, usual = (plan_for(level=timed_walk(clock, first_step=each), num_workers=0) for each in (5, 0))
    assert slow_start.schedule.total_steps == pytest.approx(usual.schedule.total_steps, rel=0.05)


def test_copies_that_are_slow_to_make_are_few(clock):
    assert plan_for(level=timed_walk(clock, opening=2), num_workers=0).env.num_envs == 2


@pytest.mark.parametrize(("loops", "copies"), [(True, 16), (False, 256)])
def test_only_a_vector_environment_that_steps_as_one_gets_hundreds_of_copies(clock, loops, copies):
    def level(num_envs):
        return gymnasium.vector.SyncVectorEnv(
            [timed_walk(clock, 1e-3 / (1 if loops else num_envs))] * num_envs
        )

    assert plan_for(level=level, batched=True).env.num_envs == copies
