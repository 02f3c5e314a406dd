"""`Policy.predict`, held against `act`."""

import gymnasium
import numpy as np
import pytest
from as_written import Masked
from exporting import scrambled
from gymnasium.vector.utils import concatenate, create_empty_array


def batch_of(space, observations):
    return concatenate(space, observations, create_empty_array(space, len(observations)))


@pytest.fixture(scope="module")
def cartpole():
    return scrambled("PPO", "CartPole-v1").current_policy()


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        *((name, "discrete") for name in ("scalar", "half-bounded", "matrix", "image", "nested")),
        ("box", "box"),
        ("discrete", "multi-discrete"),
    ],
)
def test_one_observation_or_a_batch(observations, actions):
    agent = scrambled("PPO", "probes:Spaced", env__kwargs={"observations": observations, "actions": actions})
    policy, env = agent.current_policy(), agent.env
    seen = [env.reset(seed=seed)[0] for seed in range(3)]
    expected = np.array([policy.act(observation) for observation in seen])
    action, state = policy.predict(seen[0], deterministic=True)
    assert (state, action.shape) == (None, env.action_space.shape)
    assert env.action_space.contains(action)
    np.testing.assert_allclose(action, expected[0])
    for count in (1, 3):
        batch, state = policy.predict(batch_of(env.observation_space, seen[:count]), deterministic=True)
        assert (state, batch.shape) == (None, (count, *env.action_space.shape))
        np.testing.assert_allclose(batch, expected[:count], atol=1e-5)


def test_actions_are_drawn_unless_deterministic(cartpole):
    same = np.zeros((200, 4))
    assert set(cartpole.predict(same)[0]) == {0, 1}
    assert len(set(cartpole.predict(same, deterministic=True)[0])) == 1


def test_a_value_agent_is_nearly_greedy_and_keeps_to_the_mask():
    policy, same = scrambled("DQN").current_policy(), np.full((2000, 3), 1000)
    masks = np.tile([True, True, True, False], (2000, 1))
    drawn, best = (policy.predict(same, deterministic=each, action_masks=masks)[0] for each in (False, True))
    assert set(drawn) == {-1, 0, 1}
    assert np.mean(drawn != best) == pytest.approx(0.05 * 2 / 3, abs=0.015)


@pytest.mark.parametrize(
    "overrides",
    [
        {"network__recurrent": True},
        {"env__filters": {"frame_stack": 3}},
        {"network__recurrent": True, "env__filters": {"frame_stack": 2}},
    ],
)
def test_the_state_carries_each_environments_episode(overrides):
    agent = scrambled("PPO", "Pendulum-v1", **overrides)
    policies, rng, state = [agent.current_policy() for _ in range(3)], np.random.default_rng(0), None
    for step in range(8):
        observations, starts = rng.normal(size=(3, 3)), np.array([False, step == 3, step % 2 == 1])
        for index in np.flatnonzero(starts):
            policies[index].reset()
        expected = [policy.act(row) for policy, row in zip(policies, observations, strict=True)]
        # The same policy serves `act` meanwhile, and a state may be used twice.
        policies[0].predict(-observations, state, starts)
        actions, state = policies[0].predict(observations, state, starts, deterministic=True)
        np.testing.assert_allclose(actions, expected, atol=1e-5)
    assert not np.allclose(policies[0].predict(observations, deterministic=True)[0], actions)


def test_masks_have_a_row_for_each_observation(cartpole):
    masks = np.eye(2, dtype=bool)[[0, 1, 1, 0]]
    for given in (masks, tuple(masks.tolist()), masks.ravel()):
        assert cartpole.predict(np.zeros((4, 4)), action_masks=given)[0].tolist() == [0, 1, 1, 0]
    assert [cartpole.predict(np.zeros(4), action_masks=mask)[0] for mask in masks] == [0, 1, 1, 0]


@pytest.mark.parametrize("kwargs", [{}, {"declared": "tuple", "dimensions": 2}])
def test_it_plays_a_vector_environment_whose_observations_hold_the_masks(kwargs):
    kwargs = kwargs | {"via": ["observation"]}
    policy = scrambled("PPO", "as_written:Masked", env__kwargs=kwargs).current_policy()
    envs = gymnasium.vector.SyncVectorEnv([lambda: Masked(**kwargs)] * 4)
    (observations, _), Masked.forbidden_taken = envs.reset(seed=0), 0
    for _ in range(20):
        observations, *_ = envs.step(policy.predict(observations)[0])
    assert Masked.forbidden_taken == 0


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"observation": np.zeros((2, 5))}, r"shape \(2, 5\), but its space says \(4,\)"),
        ({"observation": np.zeros((0, 4))}, "one or more rows"),
        ({"observation": (np.zeros(4), {})}, "does not fit the observation space"),
        ({"observation": np.full((2, 4), np.nan)}, "not finite"),
        ({"episode_start": [True] * 3}, "episode_start has 3 entries for 2 observations"),
        ({"action_masks": np.ones((3, 2))}, "action_masks has 3 rows for 2 observations"),
        ({"action_masks": np.ones((2, 3))}, "3 entries for 2 choices"),
        ({"state": (np.zeros(2), np.zeros(2))}, "state must be None, or what predict gave"),
    ],
)
def test_refusals(cartpole, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        cartpole.predict(**{"observation": np.zeros((2, 4))} | arguments)
