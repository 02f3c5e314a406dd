"""`EnvironmentWrapper`, and environments as people write them, without an agent."""

import gymnasium
import numpy as np
import pytest
import simulators
from gymnasium import spaces
from stopping import environment_only

import coachlite
from coachlite.environments.runner import Runner


def make(level, **env):
    return coachlite.create_environment(environment_only(level, **env))


def with_spaces(observation_space=spaces.Discrete(5), action_space=spaces.Discrete(2)):  # noqa: B008
    env = make("simulators:WornTank")
    env.observation_space, env.action_space = observation_space, action_space
    return env


def test_env_types_ignores_case_and_lists_the_choices():
    assert coachlite.EnvTypes().verify("GYM") == ("gym", coachlite.GymEnvironmentWrapper)
    assert coachlite.EnvTypes().verify("worntank") == ("worntank", simulators.WornTank)
    with pytest.raises(coachlite.PresetError, match=r"choices are Gym, .*WornTank"):
        coachlite.EnvTypes().verify("Unity")


def test_discrete_actions_are_described():
    env = with_spaces(action_space=spaces.Discrete(3, start=-1))
    assert (env.discrete_controls, env.action_space_size, env.default_action) == (True, 3, -1)
    assert (env.action_space_low, env.action_space_high, env.action_space_abs_range) == (-1, 1, 1)
    assert env.actions_description == {-1: "-1", 0: "0", 1: "1"}
    assert env.key_to_action == {(ord("0"),): -1, (ord("1"),): 0, (ord("2"),): 1}
    assert (env.is_state_type_image, env.width, env.height, env.measurements_size) == (False, 5, 1, 0)


def test_continuous_actions_and_images_are_described():
    actions = spaces.Box(np.float32([2, -5]), np.float32([3, 4]))
    env = with_spaces(spaces.Box(0, 255, (6, 8, 3), np.uint8), actions)
    assert (env.discrete_controls, env.action_space_size, env.key_to_action) == (False, 2, {})
    assert (env.action_space_low.tolist(), env.action_space_high.tolist()) == ([2, -5], [3, 4])
    assert (env.action_space_abs_range.tolist(), env.default_action.tolist()) == ([3, 5], [2, 0])
    assert (env.is_state_type_image, env.width, env.height) == (True, 8, 6)


def test_the_latest_observation_and_measurements_are_offered(monkeypatch):
    monkeypatch.setattr(simulators.Walk, "step", lambda *_: ([4, 5], 0, 0, 0, {"measurements": [1, 2, 3]}))
    env = make("simulators:Walk")
    env.reset(seed=0)
    env.step(0)
    assert (env.observation, env.measurements, env.measurements_size) == ([4, 5], [1, 2, 3], 3)


def test_frame_skip_sums_rewards_and_stops_at_the_end_of_an_episode():
    env = make("simulators:Counter", frame_skip=2, kwargs={"lengths": [5]})
    env.reset()
    steps = [env.step(0) for _ in range(3)]
    assert [(step[0][2], *step[1:3]) for step in steps] == [(2, 2, False), (4, 2, False), (5, 1, True)]


@pytest.mark.parametrize(
    ("limit", "frame_skip", "length"), [(None, 1, 7), (3, 1, 3), (10, 1, 10), (10, 2, 10)]
)
def test_max_episode_steps_replaces_the_registered_limit(limit, frame_skip, length):
    env = make("simulators/LimitedWorn-v0", max_episode_steps=limit, frame_skip=frame_skip)
    for _ in range(2):
        env.reset(seed=0)
        assert [env.step(0)[2:4] for _ in range(length)] == [(False, False)] * (length - 1) + [(False, True)]


@pytest.mark.parametrize(
    "result",
    [
        (np.array([0.5, 2], np.float64), np.float32(3), np.True_, np.False_, {"is_success": np.True_}),
        ([0.5, 2], np.array([3]), 1, 0, {"is_success": np.array([1.0]), "other": object()}),
        [np.array([[0.5, 2]], np.float16), np.array(3.0), np.array([True]), None, {"is_success": 1}],
    ],
)
def test_loose_types_are_taken_for_what_they_mean(result, monkeypatch):
    monkeypatch.setattr(simulators.Walk, "step", lambda *_: result)
    parameters = environment_only("simulators:Walk")
    outcome = Runner(coachlite.create_environment(parameters), parameters.spaces, "It").step(np.array(0))
    assert (outcome.observation.dtype, outcome.observation.tolist()) == (np.float32, [0.5, 2])
    assert repr(outcome[3:7]) == "(3.0, True, False, {'is_success': 1.0})"


@pytest.mark.parametrize("level", ["simulators:Worn", "simulators/LimitedWorn-v0"])
def test_the_old_step_gets_the_remedy_inside_gymnasiums_wrappers_too(level, monkeypatch):
    monkeypatch.setattr(simulators.Worn, "step", lambda *_: ([0, 0], 0, False, {}))
    env = make(level)
    env.reset()
    with pytest.raises(coachlite.PresetError, match=r"four values.*split `done`"):
        env.step(0)


@pytest.mark.parametrize("reset", [lambda self: [0, 0], lambda self, seed=None, options=None: [0, 0]])
def test_the_old_reset_gets_the_remedy(reset, monkeypatch):
    monkeypatch.setattr(simulators.Walk, "reset", reset)
    with pytest.raises(coachlite.PresetError, match=r"observation, (info\)|\{\})"):
        make("simulators:Walk")


@pytest.mark.parametrize(
    ("space", "action", "mask", "repeats"),
    [
        (spaces.Discrete(3, start=-1), -1, [0, 1, 1], 1),
        (spaces.Discrete(3, start=-1), 0, [0, 1, 0], 3),
        (spaces.MultiDiscrete([2, 3]), [1, 2], ([0, 1], [1, 1, 0]), 1),
        (spaces.MultiDiscrete([2, 3]), [1, 2], ([0, 1], [0, 0, 1]), 3),
    ],
)
def test_frame_skip_never_repeats_an_action_that_the_mask_forbids(space, action, mask, repeats, monkeypatch):
    monkeypatch.setattr(simulators.Walk, "action_space", space)
    monkeypatch.setattr(simulators.Walk, "step", lambda *_: ([0, 0], 1, False, False, {"action_mask": mask}))
    assert make("simulators:Walk", frame_skip=3).step(action)[1] == repeats


def test_a_subclass_that_skips_the_base_class_is_told(monkeypatch):
    monkeypatch.setattr(simulators.WornTank, "__init__", lambda *_: None)
    with pytest.raises(coachlite.PresetError, match=r"must call super\(\).__init__"):
        make("simulators:WornTank")


def test_a_wrapper_that_may_hold_state_hides_the_simulators_get_state(monkeypatch):
    def wrapped():
        return gymnasium.wrappers.DelayObservation(simulators.WornWithState(), 1)

    monkeypatch.setattr(simulators, "wrapped", wrapped, raising=False)
    assert hasattr(make("simulators/LimitedWorn-v0"), "get_state")
    assert not hasattr(make("simulators:wrapped"), "get_state")


def test_a_constructor_that_draws_global_random_numbers_repeats():
    assert make("simulators:GloballyRandom").env.wind == make("simulators:GloballyRandom").env.wind


def test_each_copy_has_its_own_arguments():
    parameters = environment_only("simulators:WornTank", kwargs={"map": [1]})
    coachlite.create_environment(parameters).tuning_parameters.env.kwargs["map"].append(2)
    assert parameters.env.kwargs == {"map": [1]}
