"""`collect`: what the dataset holds, and the probabilities of its actions."""

import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import minari
import numpy as np
import pytest
import watched
from gymnasium import spaces
from running import TESTS, command, tiny, train

import coachlite
from coachlite.config.env import EnvSettings
from coachlite.environments.runner import Outcome
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError
from coachlite.experiments.collect import Behaviour, DatasetWriter, collect
from coachlite.policy.exploration.outputs import (
    ActionLogits,
    GaussianAction,
    PointAction,
    SquashedGaussianAction,
)

BOUNDED, UNBOUNDED = spaces.Box(0, 10, (1,)), spaces.Box(-np.inf, np.inf, (1,))
MEAN, LOG_STD = np.float32([[0.8]]), np.float32([[-0.7]])


def draws(space, output, count, mask=None, *, stochastic=False, epsilon=0.0, noise=0.0):
    """The environment's actions, and the probability that was stated for each."""
    actions, inputs = Actions.of(space), PolicyInput(np.zeros((1, 1)), mask, None, np.array([True]))
    behaviour = Behaviour(
        actions, np.random.default_rng(0), stochastic=stochastic, epsilon=epsilon, noise=noise
    )
    pairs = [
        (actions.decode(behaviour.choose(output, inputs)[0]), behaviour.probability) for _ in range(count)
    ]
    return map(np.array, zip(*pairs, strict=True))


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({}, {1: 1}),
        ({"epsilon": 0.5}, {-1: 0.25, 1: 0.75}),
        ({"stochastic": True}, {-1: 0.2, 1: 0.8}),
        ({"stochastic": True, "epsilon": 0.5}, {-1: 0.35, 1: 0.65}),
    ],
)
def test_discrete_actions_come_as_often_as_is_stated(options, chances):
    space, mask = spaces.Discrete(3, start=-1), np.array([[True, False, True]])
    output = ActionLogits(np.log([[1, 100, 4]]), Actions.of(space), mask)
    taken, stated = draws(space, output, 4000, mask, **options)
    assert stated == pytest.approx([chances[action] for action in taken])
    assert {action: np.mean(taken == action) for action in chances} == pytest.approx(chances, abs=0.04)


def test_the_chances_of_several_choices_multiply():
    space = spaces.MultiDiscrete([2, 3])
    output = ActionLogits(np.log([[1, 3, 1, 1, 2]]), Actions.of(space), None)
    taken, stated = draws(space, output, 30, stochastic=True, epsilon=0.3)
    own = np.array([0.25, 0.75])[taken[:, 0]] * np.array([0.25, 0.25, 0.5])[taken[:, 1]]
    assert stated == pytest.approx(0.3 / 6 + 0.7 * own)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "output", "options", "low", "high"),
    [
        (BOUNDED, PointAction(MEAN), {"noise": 0.5}, 7, 10),
        (BOUNDED, GaussianAction(2 * MEAN, LOG_STD), {"noise": 0.5, "epsilon": 0.3}, 0, 10),
        (BOUNDED, SquashedGaussianAction(MEAN, LOG_STD), {"stochastic": True}, 6, 9),
        (BOUNDED, PointAction(MEAN), {"epsilon": 1}, 0, 10),
        (UNBOUNDED, GaussianAction(MEAN, LOG_STD), {"stochastic": True}, 0.2, 1.5),
    ],
)
def test_importance_weights_measure_an_interval_in_the_environments_units(space, output, options, low, high):
    taken, stated = draws(space, output, 3000, **options)
    assert np.mean(((low < taken) & (taken < high)).ravel() / stated) == pytest.approx(high - low, rel=0.06)
    assert not np.isin(taken, [0, 10]).any()


@pytest.mark.parametrize(
    ("space", "output", "options"),
    [
        (BOUNDED, PointAction(MEAN), {"stochastic": True}),
        (BOUNDED, PointAction(MEAN), {"epsilon": 0.5}),
        (BOUNDED, GaussianAction(MEAN, LOG_STD), {"stochastic": True}),  # clipped
        (BOUNDED, SquashedGaussianAction(MEAN, LOG_STD), {"stochastic": True, "noise": 0.1}),
        (spaces.Box(0, np.inf, (1,)), PointAction(MEAN), {"noise": 0.5}),
        (spaces.Box(0, 10, (1,), int), PointAction(MEAN), {"noise": 0.5}),
    ],
)
def test_no_density_is_stated_where_none_is_known(space, output, options):
    _, stated = draws(space, output, 10, **options)
    assert np.isnan(stated).all()


def record(run_dir, name, episodes, overrides=None, **options):
    parameters = coachlite.load_preset(None, run_dir=run_dir, evaluate=True, overrides=overrides)
    with DatasetWriter(Path(name)) as dataset:
        collect(parameters, dataset, episodes, **options)
    return minari.MinariDataset(Path(name, "data"))


@pytest.fixture(scope="module")
def masked_run(tmp_path_factory):
    preset = tiny("DQN", "watched:Masked", schedule__total_steps=40, compute__compile="eager")
    return train(preset, tmp_path_factory.mktemp("masked") / "run").run_dir


def test_entry_t_plus_1_is_the_probability_of_action_t(masked_run):
    dataset, policy = record(masked_run, "my data", 6, epsilon=0.5), coachlite.load_policy(masked_run)
    assert (dataset.total_episodes, dataset.total_steps, dataset.spec.dataset_id) == (6, 30, "my_data-v0")
    for episode in dataset:
        best = [policy.act(seen, [0, 1, 1]) for seen in episode.observations[:-1]]
        expected = [np.nan, *np.where(episode.actions == best, 0.75, 0.25)]
        np.testing.assert_allclose(episode.infos["action_probability"], expected)
        assert episode.infos["action_mask"].tolist() == [[0, 1, 1]] * 6
        assert episode.infos["measurements"].ravel().tolist() == [0, 1, 2, 3, 4, 5]
        assert episode.rewards.tolist() == episode.actions.tolist()
        assert episode.terminations.tolist() == [0, 0, 0, 0, 1] and not episode.truncations.any()
        assert len(np.unique(episode.observations)) == 12


def test_the_seed_decides_the_data_and_a_cut_episode_is_truncated(masked_run):
    cut = {"schedule.evaluation_step_limit": 3}
    first, same, other = (
        record(masked_run, name, 1, cut | {"seed": seed})[0]
        for name, seed in zip("abc", (1, 1, 2), strict=True)
    )
    assert np.array_equal(first.observations, same.observations)
    assert not np.array_equal(first.observations, other.observations)
    assert first.truncations.tolist() == [0, 0, 1] and not first.terminations.any()


def test_ctrl_c_while_writing_keeps_that_episode(masked_run, monkeypatch):
    def interrupted(storage, metadata):
        if metadata.get("total_episodes") == 2:
            os.kill(os.getpid(), signal.SIGINT)
        update(storage, metadata)

    storage = minari.dataset.minari_storage.MinariStorage
    update = storage.update_metadata
    monkeypatch.setattr(storage, "update_metadata", interrupted)
    with pytest.raises(KeyboardInterrupt):
        record(masked_run, "data", 5)
    assert [len(episode) for episode in minari.MinariDataset(Path("data/data"))] == [5, 5]


def test_a_failed_attempt_leaves_nothing_and_an_existing_folder_is_refused(masked_run, monkeypatch):
    with pytest.raises(PresetError, match="Use --epsilon"):
        record(masked_run, "data", 1, noise=0.1)
    monkeypatch.setattr(watched.Masked, "step", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        record(masked_run, "data", 1)
    Path("data").mkdir()
    with pytest.raises(PresetError, match="already exists"):
        record(masked_run, "data", 1)
    assert Path("data").exists()


def test_nested_observations_and_images_are_kept_exactly():
    image = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    space = spaces.Dict(image=image, pair=spaces.Tuple([spaces.Discrete(3, start=5), BOUNDED]), seed=0)
    seen = [space.sample(), space.sample()]
    with DatasetWriter(Path("data")) as dataset:
        for observation, action in zip(seen, [None, np.float32([7])], strict=True):
            env = SimpleNamespace(observation=observation, observation_space=space, action_space=BOUNDED)
            env.env_settings = EnvSettings(type="Gym")
            runner = SimpleNamespace(env=env, spaces=Spaces(Observations.of(space), Actions.of(BOUNDED)))
            dataset.see(runner, action, Outcome(None, None, None))
        dataset.end_episode()
    stored = minari.MinariDataset(Path("data/data"))[0].observations
    assert np.array_equal(stored["image"], [each["image"] for each in seen])
    assert stored["pair"][0].tolist() == [each["pair"][0] for each in seen]


@pytest.mark.slow
def test_the_command_writes_actions_that_repeat_the_rewards():
    shutil.copytree(TESTS / "stored_runs/format-1/sac", "run")
    result = command("collect", "run", "--episodes", 1, "--noise", 0.5, "-o", "data")
    assert result.returncode == 0 and "Wrote 1 episode, 200 steps" in result.stdout
    (episode,) = minari.MinariDataset(Path("data/data"))
    cosine, sine, speed = episode.observations[:-1].T
    cost = np.arctan2(sine, cosine) ** 2 + 0.1 * speed**2 + 0.001 * episode.actions[:, 0] ** 2
    np.testing.assert_allclose(episode.rewards, -cost, atol=2e-5)
    assert (episode.infos["action_probability"][1:] > 0).all()
