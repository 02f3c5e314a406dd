"""Defaults follow the number of copies and the run's length."""

import pytest
from marks import needing

import coachlite


def resolved(agent="PPO", **keys):
    preset = {"env": {"level": "CartPole-v1"}, "agent": {"type": agent}}
    return coachlite.load_preset(preset | {key.replace("__", "."): value for key, value in keys.items()})


@pytest.mark.parametrize("agent", ["PPO", "KLPenaltyPPO", "ActorCritic", "PolicyGradient", "PQN"])
@pytest.mark.parametrize(("copies", "steps"), [(1, 1000), (8, 100_000), (64, 1000), (1024, 100_000)])
def test_the_default_rollout_fits_the_copies_and_the_run(agent, copies, steps, caplog):
    parameters = resolved(agent, env__num_envs=copies, schedule__total_steps=steps)
    assert parameters.agent.rollout_steps_per_env * copies <= steps / 10
    assert not caplog.records


def test_many_copies_learn_early_in_a_long_run():
    parameters = resolved(env__num_envs=1024, schedule__total_steps=10**8)
    assert parameters.agent.rollout_steps_per_env == 8


def test_heatup_and_exploration_leave_a_short_run_time_to_learn():
    parameters = resolved("DQN", schedule__total_steps=1000)
    assert (parameters.schedule.heatup_steps, parameters.exploration.epsilon.steps) == (250, 500)


def test_going_a_tenth_past_the_length_is_said_first(caplog):
    resolved(env__num_envs=64, schedule__total_steps=1000, agent__rollout_steps_per_env=2048)
    assert "This run takes 131,072 steps, though schedule.total_steps is 1,000" in caplog.text


def test_ending_with_no_update_is_said_first(caplog):
    resolved("DQN", schedule__total_steps=640, schedule__heatup_steps=1000)
    assert "ends with no update" in caplog.text


def test_a_default_gives_way_where_the_preset_rules_it_out():
    assert (resolved("DQN").network.dueling, resolved("DQN", network__hidden=[]).network.dueling) == (
        True,
        False,
    )
    searched = resolved(search={"agent.learning_rate": {"low": 1e-4, "high": 1e-2}})
    assert searched.agent.learning_rate == resolved().agent.learning_rate.start
    linear = resolved("DQN", search={"network.hidden": {"choices": [[], [64]]}})
    assert not linear.network.dueling


@pytest.mark.parametrize(
    ("agent", "keys", "steps"),
    [
        ("PolicyGradient", {}, 128),
        ("PPO", {"network__recurrent": True, "network__sequence_steps": 64}, 64),
        ("PPO", {"agent__batch_size": 4096}, 64),
    ],
)
def test_many_copies_leave_the_rollout_as_long_as_it_has_to_be(agent, keys, steps):
    parameters = resolved(agent, env__num_envs=64, schedule__total_steps=10**7, **keys)
    assert parameters.agent.rollout_steps_per_env == steps


@pytest.mark.parametrize(
    ("keys", "ratio"), [({}, 1), ({"agent__updates_per_train": 4}, 4), ({"agent__train_every": 2}, 0.5)]
)
def test_one_key_of_the_update_ratio_keeps_its_meaning(keys, ratio):
    agent = resolved("SAC", env__level="Pendulum-v1", **keys).agent
    assert agent.updates_per_train / agent.train_every == ratio


@pytest.mark.parametrize(("level", "width"), [("Pendulum-v1", 64), needing("box2d", "BipedalWalker-v3", 256)])
def test_sacs_networks_are_wide_only_for_many_inputs(level, width):
    assert resolved("SAC", env__level=level).network.hidden == (width, width)
