"""Datasets that Minari's own collector writes."""

import copy
import json
import string
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import minari
import minigrid
import numpy as np
import optree
import pytest
from arcade import opened
from gymnasium import spaces

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.dataset import load_dataset
from coachlite.environments.probe import read_spaces
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError

ID = "tests/random-v0"


class Sampled(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def collect(env, **options):
    """Three episodes of random actions. Returns their steps, as the environment gave them."""
    steps = []
    env.action_space.seed(0)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        # The collector wants JAX for `tree_map` alone, and Keras brings a library with the same function.
        patch.setitem(sys.modules, "jax", SimpleNamespace(tree_util=optree))
        patch.setitem(sys.modules, "jax.tree_util", optree)
        collector = minari.DataCollector(env, **options)
        for seed in range(3):
            (observation, _), is_over = collector.reset(seed=seed), False
            while not is_over:
                action = env.action_space.sample()
                following, reward, terminated, truncated, info = collector.step(action)
                steps.append((observation, action, reward, following, terminated, truncated, info))
                observation, is_over = following, terminated or truncated
        collector.create_dataset(ID)
    collector.close()
    return steps


def load(path=ID, given=None, **settings):
    return load_dataset(DatasetSettings(path=str(path), **settings), given)


def sampled(observation_space, action_space):
    return gymnasium.wrappers.TimeLimit(Sampled(observation_space, action_space), 3)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    return tmp_path / "store"


ENVS = {
    "CartPole": lambda: gymnasium.make("CartPole-v1", max_episode_steps=20),
    "Pendulum": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=4),
    "a tuple": lambda: gymnasium.make("Blackjack-v1"),
    "nested, with unsorted keys": lambda: sampled(
        spaces.Dict(z=spaces.Box(-1, 1, (2, 2)), a=spaces.Dict(b=spaces.Discrete(3, start=-1))),
        spaces.MultiDiscrete([2, 5]),
    ),
    "images": lambda: sampled(spaces.Box(0, 255, (36, 36, 3), np.uint8), spaces.Discrete(3, start=-1)),
}


@pytest.mark.parametrize("name", ENVS)
def test_agents_see_a_dataset_as_they_would_have_seen_the_environment(name):
    env = ENVS[name]()
    before, actions, rewards, after, terminated, truncated, _ = zip(
        *collect(env, jpeg_encoding=False), strict=True
    )
    observations = Observations.of(env.observation_space)
    dataset = load(given=Spaces(observations, Actions.of(env.action_space)))
    steps = dataset.transitions()
    assert dataset.num_episodes == 3
    assert np.array_equal(steps["observation"], [observations.encode(each) for each in before])
    assert np.array_equal(steps["next_observation"], [observations.encode(each) for each in after])
    assert np.allclose([dataset.spaces.actions.decode(each) for each in steps["action"]], actions)
    assert np.allclose(steps["reward"], rewards)
    assert steps["terminated"].tolist() == list(terminated)
    assert steps["truncated"].tolist() == (np.array(truncated) & ~np.array(terminated)).tolist()


def collect_minigrid(level, wrapper=gymnasium.Wrapper):
    """As Minari's own are stored: the mission as text, and the grid as MiniGrid declares it."""
    env = wrapper(gymnasium.make(level, max_steps=5))
    mission = spaces.Text(99, charset=string.ascii_lowercase + " ")
    return collect(env, observation_space=spaces.Dict(env.observation_space.spaces | {"mission": mission}))


@pytest.mark.parametrize("wrapper", [None, "FullyObsWrapper"])
def test_a_minigrid_dataset_is_seen_as_minigrid_is(wrapper, caplog):
    level = "MiniGrid-DoorKey-5x5-v0"
    steps = collect_minigrid(level, getattr(minigrid.wrappers, wrapper) if wrapper else gymnasium.Wrapper)
    with opened(level, wrappers=[f"minigrid.wrappers:{wrapper}"] * bool(wrapper)) as env:
        given = read_spaces(env, 0)
    expected = [given.observations.encode(step[0]) for step in steps]
    for dataset in load(given=given), load():
        assert dataset.spaces.observations.parts == given.observations.parts
        assert np.array_equal(dataset.transitions()["observation"], expected)
    assert "different missions" not in caplog.text


def test_missions_that_differ_are_warned_of(caplog):
    missions = {step[0]["mission"] for step in collect_minigrid("MiniGrid-Fetch-5x5-N2-v0")}
    assert load().num_episodes == 3 and f"has {len(missions)} different missions" in caplog.text


def test_images_stored_as_jpeg_are_read_as_minari_reads_them():
    collect(sampled(spaces.Box(0, 255, (36, 36, 3), np.uint8), spaces.Discrete(2)))
    dataset = load()
    expected = dataset.spaces.observations.encode(minari.load_dataset(ID)[0].observations[1])
    assert np.array_equal(dataset.steps["next_observation"][0], expected)


def test_masks_come_from_the_infos():
    steps = collect(gymnasium.make("Taxi-v4", max_episode_steps=1), record_infos=True)
    masks = [step[-1]["action_mask"] for step in steps]
    with pytest.raises(PresetError, match="the mask forbids this action"):  # they were drawn with no mask
        load()
    assert np.array_equal(load(check_masks=False).steps["next_action_mask"], masks)


class Masked(Sampled):
    """Forbids only the last choice of `a`, which `collect` is told never to draw."""

    def __init__(self, mask, *, observed=False):
        seen = spaces.Dict(action_mask=spaces.Dict(a=spaces.MultiBinary(3))) if observed else spaces.Box(0, 1)
        super().__init__(seen, spaces.Dict(b=spaces.Discrete(2), a=spaces.Discrete(3)))
        self.action_space.sample = lambda: {"b": np.int64(1), "a": np.int64(0)}
        self.seen, self.info = (
            ({"action_mask": mask}, {}) if observed else (np.zeros(1, "f"), {"action_mask": mask})
        )

    def reset(self, **options):
        return self.seen, self.info

    def step(self, action):
        return self.seen, 1.0, True, False, self.info


@pytest.mark.parametrize("observed", [False, True])
def test_a_mask_that_is_stored_as_a_dict_is_honoured(observed):
    env = Masked({"a": np.int8([1, 1, 0])}, observed=observed)
    collect(env, record_infos=True)
    given = Spaces(Observations.of(env.observation_space), Actions.of(env.action_space), masked=True)
    for dataset in load(given=given), load():
        masks = dataset.spaces.actions.decode_mask(dataset.steps["next_action_mask"][0])
        assert (masks["a"].tolist(), masks["b"].tolist()) == ([True, True, False], [True, True])
    assert load(given=given, strict=False, check_masks=False).steps["action_mask"].all()


@pytest.mark.parametrize(
    "actions", [spaces.MultiDiscrete([3, 2]), spaces.Tuple(map(spaces.Discrete, (3, 2)))]
)
def test_a_mask_that_is_stored_as_a_tuple_is_honoured(actions):
    env = Masked((np.int8([1, 1, 0]), np.int8([0, 1])))
    env.action_space = copy.deepcopy(actions)
    env.action_space.sample = lambda: (0, 1) if isinstance(actions, spaces.Tuple) else np.int64([0, 1])
    collect(env, record_infos=True)
    assert load().steps["next_action_mask"].tolist() == [[1, 1, 0, 0, 1]] * 3


@pytest.mark.parametrize("frames", [2, 3])
def test_of_a_dict_mask_in_stacked_frames_the_newest_counts(frames):
    env = Masked({"a": np.int8([1, 1, 0])}, observed=True)
    env.step = lambda action: ({"action_mask": {"a": np.int8([0, 1, 1])}}, 1.0, True, False, {})
    collect(gymnasium.wrappers.FrameStackObservation(env, frames))
    dataset = load()
    for name, expected in ("action_mask", [1, 1, 0]), ("next_action_mask", [0, 1, 1]):
        assert dataset.spaces.actions.decode_mask(dataset.steps[name][0])["a"].tolist() == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [({"a": np.ones(4, "b")}, "has 4 entries for 3 choices"), ({"c": np.ones(3, "b")}, "it has 'c'")],
)
def test_a_stored_mask_that_does_not_fit_is_refused(mask, message):
    collect(Masked(mask), record_infos=True)
    with pytest.raises(PresetError, match=message):
        load()


def test_a_dataset_is_found_by_id_or_by_folder(store):
    collect(ENVS["CartPole"]())
    by_id = load().checksum
    moved = (store / ID).rename("moved")
    assert load(moved).checksum == load(moved / "data").checksum == by_id


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Box(-9, 9, (4,)), spaces.Box(-2, 2, (1,)), "does not fit the spaces: it has"),
        (spaces.Box(-9, 9, (3,)), spaces.Box(-3, 3, (1,)), r"its actions are continuous from \[-2\.\]"),
        (spaces.Box(-9, 9, (3,)), spaces.Discrete(2), "not discrete from 0 to 1"),
    ],
)
def test_other_spaces_are_refused(observations, actions, message):
    collect(ENVS["Pendulum"]())
    with pytest.raises(PresetError, match=message):
        load(given=Spaces(Observations.of(observations), Actions.of(actions)))


def test_a_value_that_is_no_number_is_named_with_its_place():
    collect(gymnasium.wrappers.TransformReward(ENVS["Pendulum"](), lambda _: np.nan))
    with pytest.raises(PresetError, match="episode 0, step 0, reward: expected a number, not nan"):
        load()


def test_a_damaged_dataset_is_refused(store):
    collect(ENVS["Pendulum"]())
    (store / ID / "data/main_data.hdf5").write_text("half a file")
    with pytest.raises(PresetError, match="cannot be read"):
        load()
    with pytest.raises(PresetError, match="no Minari dataset"):
        load(store)


def test_reading_never_imports_the_environment_that_a_dataset_names(store, monkeypatch):
    collect(ENVS["Pendulum"]())
    Path("named.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    file = store / ID / "data/metadata.json"
    metadata = json.loads(file.read_text())
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | {"entry_point": "named:Env"})
    file.write_text(json.dumps(metadata))
    assert load().num_episodes == 3
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(PresetError, match="does not give observation_space and action_space"):
        load()
    assert not Path("imported").exists()


@pytest.mark.parametrize("density", [1e-60, 1e60])
def test_the_density_of_an_action_of_many_dimensions_keeps_its_size(density):
    class Stating(Sampled):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_probability": np.nan}

        def step(self, action):
            return *super().step(action)[:3], True, {"action_probability": density}

    collect(Stating(spaces.Box(0, 1), spaces.Box(-1, 1, (30,))), record_infos=True)
    assert load().steps["action_probability"].tolist() == [density] * 3


def test_a_dataset_that_cannot_fit_into_memory_is_refused(monkeypatch):
    collect(ENVS["images"]())
    monkeypatch.setattr("coachlite.datasets.minari_log.spare_memory", lambda: 100_000)
    with pytest.raises(PresetError, match="its 9 steps need at least"):
        load()
