"""Learning does not depend on the environment's units, unless the preset speaks in them."""

import logging

import numpy as np
import pytest
from agent_cases import cases
from marks import slow
from running import make_agent, tiny, train
from units import InUnits

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.objectives.policy_gradient import bound_loss


def actions_of(name, run_dir, kwargs, **overrides):
    """Those of heat-up, training and evaluation, and then the networks' weights."""
    preset = tiny(
        name,
        "units:InUnits",
        env__kwargs=kwargs,
        env__num_envs=2,
        agent__learning_rate=1e-2,
        schedule__total_steps=100,
        compute__compile="eager",
        **overrides,
    )
    preset["agent"] |= {key: 32 for key in ("train_every", "batch_size") if key in preset["agent"]}
    if "dataset" in preset:
        preset["schedule.total_steps"] = 4
    agent = make_agent(preset, run_dir=run_dir)
    before = {key: network.flat.numpy() for key, network in agent.weights.networks().items()}
    InUnits.actions.clear()
    agent.improve()
    after = {key: network.flat.numpy() for key, network in agent.weights.networks().items()}
    assert any((after[key] != before[key]).any() for key in after)
    return [*InUnits.actions, *(value.tobytes() for value in after.values())]


@pytest.mark.parametrize(("name", "continuous"), list(cases()))
def test_powers_of_two_leave_every_action_the_same(name, continuous):
    small = {"continuous": continuous, "factors": [2.0**-20, 2.0**20, 1], "reward_factor": 2.0**-20}
    large = {"continuous": continuous, "factors": [2.0**20, 2.0**-20, 2.0**10], "reward_factor": 2.0**20}
    assert actions_of(name, "small", small) == actions_of(name, "large", large)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("DQN", {"memory__type": "Prioritized"}),
        ("DQN", {"exploration__type": "Boltzmann"}),
        ("DQN", {"agent__n_step": 3, "env__filters": {"frame_stack": 2}}),
        ("PPO", {"exploration__distillation": {"weight": 1}}),
        slow("PPO", {"network__recurrent": True}),
    ],
)
def test_so_they_do_with_each_optional_part(name, part):
    other = {"factors": [2.0**20, 2.0**-20, 2.0**10], "reward_factor": 2.0**-20}
    assert actions_of(name, "usual", {}, **part) == actions_of(name, "other", other, **part)


def test_without_normalisation_they_do_not():
    off = {"env__normalize_reward": False}
    assert actions_of("PPO", "usual", {}, **off) != actions_of(
        "PPO", "other", {"reward_factor": 2.0**-20}, **off
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "kwargs",
    [
        {"factors": [1e5, 3e5, 1e-6], "reward_factor": 1e3},
        {"factors": [1e-6, 1, 1e6], "shift": [1e-3, -5e4, 0], "reward_factor": 1e-6},
    ],
)
def test_a_two_line_preset_learns_in_any_units(kwargs):
    """Standing still scores about -13. Steps of 0.5 cannot hit the target, so the best is near -3."""
    env = {"level": "units:InUnits", "kwargs": kwargs}
    schedule = {"total_steps": 5000, "evaluate_every": 0, "evaluation_episodes": 100}
    summary = train({"seed": 0, "env": env, "agent": {"type": "PPO"}, "schedule": schedule})
    assert summary.last_evaluation.mean_return / kwargs["reward_factor"] > -5


def normalizes(preset):
    env = coachlite.load_preset(preset).env
    return env.normalize_observation, env.normalize_reward


@pytest.mark.parametrize(
    ("agent", "key", "value"),
    [
        ("C51", "agent.v_min", -10),
        ("DQN", "env.filters.reward_scale", 0.01),
        ("DQN", "env.filters.reward_clip", 1),
        ("SAC", "agent.initial_temperature", 0.2),
        ("BootstrappedDQN", "agent.prior_scale", 1),
        ("ActorCritic", "agent.entropy_weight", 0.01),
        ("DQN", "agent.batch_transform", "units:unchanged"),
    ],
)
def test_a_preset_in_raw_units_keeps_its_meaning_and_is_told_why(agent, key, value, caplog):
    preset = tiny(agent, "units:InUnits", env__kwargs={"continuous": agent == "SAC"})
    assert normalizes(preset) == (True, True)
    with caplog.at_level(logging.INFO, "coachlite"):
        assert normalizes(preset | {key: value}) == (False, False)
    assert f"own units, since {key}" in caplog.text
    assert normalizes(preset | {key: value, "env.normalize_observation": True}) == (True, False)


def test_defaults_in_the_rewards_units_follow_its_scaling():
    scaled, raw = (coachlite.load_preset(tiny("C51", env__normalize_reward=on)).agent for on in (True, False))
    assert (scaled.v_min, scaled.v_max, raw.v_min, raw.v_max) == (-5, 5, -100, 100)


def test_the_hidden_layers_learn_from_an_observation_that_never_varies():
    agent = make_agent(tiny("PPO", "probes:StayOrQuit", compute__compile="eager"), run_dir="run")
    before = agent.policy.get_state()["weights"]
    agent.improve()
    moved = [
        name for name, after in agent.policy.get_state()["weights"].items() if (after != before[name]).any()
    ]
    assert {"actor/hidden_1/bias", "actor/output/kernel"} <= set(moved)


def test_a_mean_beyond_the_bounds_is_penalised():
    assert bound_loss(np.float32([[0.9, -1], [1.5, -3]])).numpy().tolist() == [0, 4.25]


def test_a_preset_in_raw_units_that_asks_for_scaling_gets_defaults_that_suit_it():
    preset = tiny("C51", env__filters={"reward_clip": 1}, env__normalize_reward=True)
    assert coachlite.load_preset(preset).agent.v_max == 5


def test_an_agent_of_ones_own_gets_only_those_in_the_rewards_units(monkeypatch):
    class OwnSAC(coachlite.SACAgent):
        pass

    monkeypatch.setitem(AGENTS._added, "OwnSAC", OwnSAC)
    assert normalizes(tiny("OwnSAC", "Pendulum-v1")) == (False, False)
    agent = coachlite.load_preset(tiny("OwnSAC", "Pendulum-v1", env__normalize_reward=True)).agent
    assert (agent.initial_temperature, agent.learning_rate) == (0.01, 3e-4)


@pytest.mark.parametrize("recurrent", [False, True])
def test_new_statistics_leave_ppos_policy_as_it_was(recurrent):
    agent = make_agent(
        tiny("PPO", "units:InUnits", env__kwargs={"continuous": True}, network__recurrent=recurrent)
    )
    rng = np.random.default_rng(0)
    agent.update_normalizer(rng.normal(50, 10, (100, 3)))
    observation, scale = np.float32([45, 60, 52]), agent.normalizer.scale
    before = agent.current_policy().act(observation)
    agent.update_normalizer(rng.normal([52, 40, 50], [1, 1, 15], (300, 3)))
    assert not np.allclose(agent.normalizer.scale, scale, rtol=0.1)
    assert agent.current_policy().act(observation) == pytest.approx(before, rel=1e-3)
