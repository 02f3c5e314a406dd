"""Defaults that follow the papers, and stored runs that keep what they had."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from exporting import assert_plays_alike, scrambled
from running import make_agent, tiny, train
from stopping import assert_same_run, brief, resume, train_until

import coachlite
from coachlite.loading.defaults import _PAPERS, atari_defaults
from coachlite.loading.registries import class_named

BREAKOUT = "MinAtar/Breakout-v1"


def on_pong(agent, **overrides):
    preset = {"env": {"type": "Atari", "level": "pong"}, "agent": {"type": agent}}
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return coachlite.load_preset(preset, overrides=overrides).to_preset()


@pytest.mark.parametrize("name", _PAPERS)
def test_each_atari_default_is_a_valid_setting_of_its_agent(name):
    class_named("agent", name).Settings(type=name, **atari_defaults(name, 1000)["agent"])


def test_c51_plays_atari_as_in_its_paper():
    preset = on_pong("CategoricalDQN", schedule__total_steps=10_000_000, memory__capacity=1000)
    agent = preset["agent"]
    assert (agent["v_min"], agent["v_max"], agent["adam_epsilon"]) == (-10, 10, 0.01 / 32)
    assert agent["updates_per_target_copy"] * agent["train_every"] / agent["updates_per_train"] == 10_000
    assert preset["schedule"]["heatup_steps"] == 50_000
    assert {"from": 1, "to": 0.01, "steps": 1_000_000}.items() <= preset["exploration"]["epsilon"].items()


@pytest.mark.slow
def test_atari_defaults_give_way_to_the_preset_and_to_a_short_run():
    ppo = on_pong("PPO")
    assert (ppo["env"]["num_envs"], ppo["agent"]["rollout_steps_per_env"]) == (8, 128)
    assert ppo["agent"]["entropy_weight"] == 0.01
    assert on_pong("PPO", env__num_envs=1)["env"]["num_envs"] == 1
    dqn = on_pong("DQN", schedule__total_steps=8000)
    assert (dqn["schedule"]["heatup_steps"], dqn["exploration"]["epsilon"]["steps"]) == (2000, 4000)
    assert (
        "epsilon"
        not in on_pong("DQN", schedule__total_steps=8000, exploration__type="Boltzmann")["exploration"]
    )
    assert on_pong("Rainbow", schedule__total_steps=8000, env__normalize_reward=True)["agent"]["v_max"] == 5


def test_the_floor_on_the_advantages_spread_can_be_turned_off():
    from coachlite.learning.batch import Batch

    batch = Batch(advantage=np.float32([0.1, -0.1]), value_target=np.float32([100, 100]))
    for floor, expected in ((0.01, 0.1), (0, 1)):
        agent = make_agent(tiny("PPO", agent__advantage_spread_floor=floor))
        np.testing.assert_allclose(agent.advantage(batch), [expected, -expected], rtol=1e-5)


@pytest.mark.slow
def test_pqn_normalises_its_convolutions_before_their_activation():
    agent = scrambled("PQN", BREAKOUT, env__max_episode_steps=10)
    cnn = agent.q.model.layers[0].layers[0]
    image = np.random.default_rng(0).normal(size=(2, 10, 10, 4)).astype(np.float32)
    features = np.reshape(cnn(image), (2, 100, 16))
    np.testing.assert_allclose(
        cnn(100 * image).numpy(), features.reshape(2, -1), atol=1e-3
    )  # it has no bias yet
    assert features.min() == 0
    assert_plays_alike(agent, episodes=1)


@pytest.mark.slow
def test_rnd_convolves_and_an_older_run_keeps_its_networks():
    def weight_names(run_dir):
        from coachlite.runs.checkpoints import Checkpoints

        policy, training = Checkpoints(Path(run_dir)).load_weights()
        rnd = training["distillation"]
        return [" ".join(part["weights"]) for part in (policy["parts"]["q"], rnd["target"], rnd["predictor"])]

    preset = tiny("PQN", BREAKOUT, compute__compile="eager", exploration__distillation={"weight": 1})
    preset |= {"schedule.total_steps": 96, "agent.epochs": 1, "agent.batch_size": 32}
    train(preset, "new")
    q, target, predictor = weight_names("new")
    assert "convolution_1_norm" in q and "convolution_1" in target and "convolution_1" in predictor

    older = preset | {
        "network.torso_layer_norm": False,
        "exploration.distillation": {"weight": 1, "convolutional": False},
    }
    train(older, "unbroken")
    train_until(40, older)
    stored = yaml.safe_load(Path("run/preset.yaml").read_text())
    del stored["network"]["torso_layer_norm"], stored["exploration"]["distillation"]["convolutional"]
    Path("run/preset.yaml").write_text(yaml.safe_dump(stored))
    train(preset, resume=True)
    assert_same_run("run", "unbroken")
    q, target, _ = weight_names("run")
    assert "convolution_1_norm" not in q and "convolution" not in target


@pytest.mark.slow
def test_minatar_needs_only_its_level_and_resumes_exactly():
    assert (
        coachlite.load_preset({"env": {"level": BREAKOUT}, "agent": {"type": "PPO"}}).network.torso == "small"
    )
    preset = brief("DQN", BREAKOUT, env__num_envs=2)
    train(preset, "unbroken")
    train_until(50, preset)
    assert resume().exact_resume
    assert_same_run("run", "unbroken")
