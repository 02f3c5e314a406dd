"""The `small` torso, on grids of every kind."""

import grids
import numpy as np
import pytest
from exporting import assert_plays_alike, scrambled
from gymnasium import spaces
from running import make_agent, tiny, train
from stopping import assert_same_run, resume, train_until

import coachlite
from coachlite.config.network import NetworkSettings
from coachlite.environments.spaces.observations import Observations, layout_for
from coachlite.networks.torsos import torso_layers

FORMS = ["flags", "planes", "codes", "bytes", "choices"]


def forage(form, side=4):
    return {"level": "grids:Forage", "env__kwargs": {"form": form, "side": side}, "network__torso": "small"}


@pytest.mark.parametrize(
    ("space", "frame_stack", "seen"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), 1, (10, 10, 4)),
        (spaces.Box(-1, 1, (3, 6, 7)), 1, (6, 7, 3)),
        (spaces.Box(0, 2, (1, 5), np.int8), 1, (1, 5, 1)),
        (spaces.MultiBinary((3, 3)), 1, (3, 3, 1)),
        (spaces.MultiDiscrete(np.broadcast_to([11, 6, 3], (7, 7, 3))), 1, (7, 7, 20)),
        (spaces.Box(0, 2, (4, 3, 3), np.int8), 4, (3, 3, 4)),
        (spaces.Box(0, 1, (2, 10, 10, 4), bool), 2, (10, 10, 8)),
        (spaces.Box(-1, 1, (4, 9)), 4, None),
        (spaces.MultiDiscrete([[2, 3], [4, 5]]), 1, None),
    ],
)
def test_what_the_convolution_sees(space, frame_stack, seen):
    layout = layout_for("small", Observations.of(space).parts[0], frame_stack)
    assert (layout and layout.channels_last) == seen


@pytest.mark.parametrize(
    ("shape", "features"), [((2, 2), 2 * 2 * 16), ((16, 16), 16 * 16 * 16), ((33, 8), 9 * 2 * 16)]
)
def test_a_grid_of_any_size_gives_few_features(shape, features):
    space = spaces.Dict(grid=spaces.Box(0, 1, shape), speed=spaces.Box(0, 1, (3,)))
    (torso,) = torso_layers(NetworkSettings(torso="small"), Observations.of(space))
    assert torso(np.ones((2, np.prod(shape) + 3), np.float32)).shape == (2, features + 3)


@pytest.mark.parametrize("form", FORMS)
def test_the_convolution_sees_a_moved_pattern_as_the_same(form):
    env = grids.Forage(form, side=8)
    observations, grid = Observations.of(env.observation_space), np.zeros_like(env.reset(seed=0)[0])
    axes = (1, 2) if form == "planes" else (0, 1)
    np.moveaxis(grid, axes, (0, 1))[2, 3] = 1
    (torso,) = torso_layers(NetworkSettings(torso="small"), observations)
    pair = [observations.encode(each) for each in (grid, np.roll(grid, (2, 1), axes))]
    here, moved = torso(np.array(pair)).numpy().reshape(2, 8, 8, 16)
    assert here[1:4, 2:5] == pytest.approx(moved[3:6, 3:6], abs=1e-6)
    assert (here != moved).any()


@pytest.mark.parametrize("form", FORMS)
def test_it_is_chosen_only_by_name_and_its_grid_is_normalised(form):
    preset = {"env": {"level": "grids:Forage", "kwargs": {"form": form}}, "agent": {"type": "PPO"}}
    assert coachlite.load_preset(preset).network.torso == "dense"
    chosen = coachlite.load_preset(preset | {"network": {"torso": "small"}})
    assert (chosen.network.hidden, chosen.network.activation) == ((128,), "relu")
    assert chosen.env.normalize_observation and chosen.compute.compile == "graph"


@pytest.mark.parametrize(
    ("preset", "message"),
    [
        ({"network__torso": "small"}, r"small needs a grid.* \[4\]; dense takes anything"),
        ({"network__torso": "small", "env__filters": {"frame_stack": 3}}, "first axis is the stack"),
        (forage("codes") | {"network__torso": "impala"}, "impala needs an image.*small takes that"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(preset, message):
    with pytest.raises(coachlite.PresetError, match=message):
        coachlite.load_preset(tiny("PPO", **preset))


def test_a_policy_learns_a_grid_of_booleans():
    preset = tiny("DQN", **forage("flags"), schedule__total_steps=600, exploration__epsilon=1)
    preset["agent"] |= {"discount": 0, "learning_rate": 3e-3}
    train(preset | {"network.hidden": [32]})
    policy, env = coachlite.load_policy("run"), grids.Forage(side=4)
    assert np.mean([policy.act(env.reset(seed=seed)[0]) == env.way for seed in range(40)]) >= 0.9


def test_a_recurrent_run_on_stacked_grids_resumes_exactly():
    preset = tiny("PPO", **forage("bytes"), env__filters={"frame_stack": 4}, compute__compile="eager")
    preset["agent"] |= {"rollout_steps_per_env": 8, "epochs": 1}
    preset |= {"network.recurrent": True, "network.sequence_steps": 2, "schedule.total_steps": 24}
    train(preset, "unbroken")
    train_until(13, preset)
    assert resume().exact_resume
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(("form", "is_recurrent"), [("flags", False), ("planes", True)])
def test_it_exports_with_its_stack_and_normalisation(form, is_recurrent):
    overrides = {"env__filters": {"frame_stack": 2}, "network__recurrent": is_recurrent}
    agent = scrambled("PPO", **forage(form), **overrides)
    _, actions = assert_plays_alike(agent, grids.Forage(form, side=4))
    assert agent.normalizer and len(set(actions)) > 1


def test_it_learns_from_a_dataset():
    agent = make_agent(tiny("BC", **forage("codes"), schedule__total_steps=2, compute__compile="eager"))
    before = agent.policy.get_state()["weights"]
    agent.improve()
    (name,) = (name for name in before if name.endswith("convolution_1/kernel"))
    assert (agent.policy.get_state()["weights"][name] != before[name]).any()
