import json
import os
import subprocess
import sys

import numpy as np
import pytest
from drawn_spaces import leaves, nests
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from marks import slow
from probes import SPACES, Wander
from running import ENVIRON, make_agent, tiny, train

import coachlite
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.masks import encode_mask
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import UserCodeError
from coachlite.policy.normalization import AbsoluteRewardScaler, RunningMoments
from coachlite.runs.checkpoints import Checkpoints


@given(nests)
def test_observations_flatten_as_gymnasium_does_and_survive_a_checkpoint(space):
    space.seed(0)
    observation = space.sample()
    restored = Observations(json.loads(json.dumps(Observations.of(space).parts)))
    encoded = restored.encode(observation)
    assert (encoded.dtype, encoded.shape) == (np.float32, restored.shape)
    assert encoded == pytest.approx(spaces.flatten(space, observation).astype(np.float64), rel=1e-3)


@given(leaves, st.sampled_from([1, 50]))
def test_decoded_actions_are_in_the_space(space, overshoot):
    actions = Actions.described(json.loads(json.dumps(Actions.of(space).description)))
    for action in actions.random(np.random.default_rng(0), 10, None):
        assert space.contains(actions.decode(action * overshoot if actions.kind == "continuous" else action))


def test_minus_one_to_one_spans_the_bounds():
    actions = Actions.of(spaces.Box(np.float32([0, -5]), np.float32([1, 20])))
    decoded = [actions.decode(np.float32([value, value])).tolist() for value in (-1, 0, 1, 3)]
    assert decoded == [[0, -5], [0.5, 7.5], [1, 20], [1, 20]]


def test_whole_numbers_share_the_range_equally():
    actions = Actions.of(spaces.Box(0, 2, (), np.int64))
    decoded = [int(actions.decode(np.float32([value]))) for value in np.linspace(-0.99, 0.99, 9)]
    assert decoded == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_choices_count_from_their_start():
    assert [Actions.of(SPACES["discrete"]()).decode(np.int64(index)) for index in range(3)] == [-1, 0, 1]
    assert Actions.of(SPACES["multi-discrete"]()).decode(np.array([1, 0])).tolist() == [2, -2]


def test_bytes_of_images_are_scaled():
    encoded = Observations.of(SPACES["image"]()).encode(np.full((4, 4, 3), 51, np.uint8))
    assert encoded == pytest.approx(np.full(48, 0.2))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        ("matrix", np.zeros((3, 2)), r"shape \(3, 2\), but its space says \(2, 3\)"),
        ("discrete", -2, "holds -2, but its space says -1 to 1"),
        ("discrete", 0.5, "holds 0.5"),
        ("nested", {"pair": (2, [0, 1])}, r"observation\['inner'\]"),
    ],
)
def test_an_observation_outside_its_space_is_named(space, observation, message):
    with pytest.raises(UserCodeError, match=message):
        Observations.of(SPACES[space]()).encode(observation)


def test_masks_hold_for_each_dimension():
    actions = Actions.of(SPACES["multi-discrete"]())
    mask = encode_mask(actions, (np.int8([0, 1]), np.int8([1, 0, 0, 1, 0])))
    drawn = actions.random(np.random.default_rng(0), 100, mask[None])
    assert {tuple(action) for action in drawn.tolist()} == {(1, 0), (1, 3)}
    with pytest.raises(UserCodeError, match="allows no action"):
        encode_mask(actions, [1, 1, 0, 0, 0, 0, 0])
    with pytest.raises(UserCodeError, match="3 entries for 7 choices"):
        encode_mask(actions, [1, 1, 1])
    assert encode_mask(actions, [0] * 7, episode_over=True).all()


@pytest.mark.parametrize(
    ("agent", "observations", "actions"),
    [
        ("PPO", "nested", "multi-discrete"),
        slow("PPO", "discrete", "multi-binary"),
        slow("PPO", "scalar", "half-bounded"),
        ("DQN", "nested", "discrete"),
        slow("SAC", "multi-binary", "matrix"),
        slow("SAC", "image", "whole"),
    ],
)
def test_trains_with_valid_actions(agent, observations, actions):
    kwargs = {"observations": observations, "actions": actions}
    assert train(tiny(agent, "probes:Spaced", env__kwargs=kwargs, schedule__total_steps=64)).updates > 0
    policy = coachlite.load_policy("run")
    for deterministic in (True, False):
        assert SPACES[actions]().contains(policy.act(SPACES[observations]().sample(), None, deterministic))


@pytest.mark.parametrize(
    ("agent", "kwargs", "message"),
    [
        ("PPO", {"observations": "text"}, "their embedding as a Box"),
        ("PPO", {"actions": "sequence"}, "no agent can act in the space.*one item at each step"),
        ("DQN", {"actions": "nested"}, "discrete and continuous parts. Agents that can: .*PPO"),
        ("SAC", {"actions": "float32-max"}, "needs finite bounds.*Give the action space the bounds"),
    ],
)
def test_unusable_spaces_are_refused_with_the_remedy(agent, kwargs, message):
    with pytest.raises(coachlite.PresetError, match=message):
        coachlite.load_preset(tiny(agent, "probes:Spaced", env__kwargs=kwargs))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_moments_do_not_depend_on_the_batches(sizes):
    values = np.random.default_rng(0).normal(1000, 0.1, (sum(sizes), 2)).astype(np.float32)
    moments = RunningMoments((2,))
    for batch in np.split(values, np.cumsum(sizes)[:-1]):
        moments.update(batch)
    assert moments.mean == pytest.approx(values.mean(0, np.float64))
    assert moments.variance == pytest.approx(values.var(0, np.float64))


def test_older_runs_scale_rewards_by_the_deviation_of_returns_within_episodes():
    scaler = AbsoluteRewardScaler(num_envs=1, discount=0.5)
    scaler.update(np.float32([[4], [4]]), {"episode_start": np.array([[True], [False]])})
    scaler.update(np.float32([[5], [2]]), {"episode_start": np.array([[False], [True]])})
    assert scaler(np.float32([1, 1000])) == pytest.approx([1 / np.std([4, 6, 8, 2]), 10])


@pytest.mark.slow
def test_normalisation_travels_with_the_policy_and_replay_stays_raw(tmp_path):
    preset = tiny("SAC", "probes:Wander", env__kwargs={"continuous": True}, env__normalize_observation=True)
    agent = make_agent(preset, run_dir="run")
    agent.improve()
    statistics = agent.normalizer.get_state()
    agent.evaluate(2)
    assert agent.normalizer.count == statistics["count"] == 256
    assert agent.normalizer.mean == pytest.approx(1000, abs=20)

    (replay,) = Checkpoints(tmp_path / "run").load_to_resume()[1]["learners"]["agent"]["memory"][
        "transitions"
    ]
    assert replay["observation"].min() > 900
    # Heat-up and learned actions alike are stored on the agent's scale, not the environment's.
    assert 0.9 < np.abs(replay["action"][:32]).max() <= np.abs(replay["action"]).max() <= 1

    observation = Wander().reset(seed=0)[0]
    mean = agent.policy((observation[None] - statistics["mean"]) / np.sqrt(statistics["variance"]))[0, :2]
    script = f"import coachlite; print(coachlite.load_policy('run').act({observation.tolist()}).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | ENVIRON)
    assert json.loads(printed) == pytest.approx([0.5, 7.5] + np.tanh(mean) * [0.5, 12.5], abs=1e-3)
