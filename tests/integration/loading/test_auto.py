"""`Auto`, a level in place of a preset, and a budget in seconds."""

import dataclasses
import json
from pathlib import Path

import gymnasium
import pytest
import simulators
from hypothesis import given
from hypothesis import strategies as st
from marks import slow
from stopping import at_step, stored_summary, train_until
from support import command, same_weights, train

import coachlite
from coachlite.config.yaml_files import read_document
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.loading.auto import rules
from coachlite.loading.auto.survey import Survey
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


def test_a_misspelt_key_is_still_an_error():
    with pytest.raises(coachlite.PresetError, match="did you mean 'discount'"):
        resolved(agent__discont=0.9)


def test_an_environment_that_holds_a_port_gets_one_copy():
    parameters = resolved("simulators:Seat")
    assert (parameters.env.num_envs, parameters.schedule.evaluate_every) == (1, 0)
    assert not list(Path().glob("seat-*"))


def test_hardware_gets_one_copy_and_is_not_moved(monkeypatch):
    monkeypatch.setattr(simulators.Walk, "step", lambda *_: pytest.fail("the hardware moved"))
    assert resolved(env__resume="restart").env.num_envs == 1


@pytest.mark.slow
def test_an_instance_trains_with_no_agent_named():
    summary = coachlite.train(simulators.Walk(), schedule={"total_steps": 200}, compute={"compile": "graph"})
    assert summary.steps == 200 and summary.updates and summary.run_dir.parent.name == "Walk_Auto"


def test_a_file_wins_over_a_level_of_its_name():
    Path("CartPole-v1").write_text("env: {level: Acrobot-v1}\nagent: {type: PPO}")
    assert coachlite.load_preset("CartPole-v1").env.level == "Acrobot-v1"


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
    with at_step(200, lambda: monkeypatch.setattr(budget, "_LEAVING_SECONDS", 9000)):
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
