"""Torsos, and whole runs on images."""

import shutil
from pathlib import Path
from unittest import mock

import gymnasium
import images
import numpy as np
import pytest
import tensorflow as tf
import yaml
from running import make_agent, tiny, train, weights
from stopping import assert_same_run, resume, train_until

import coachlite
from coachlite.agents.registry import AGENTS
from coachlite.config.network import NetworkSettings
from coachlite.environments.spaces.observations import Layout, Observations
from coachlite.errors import UserCodeError
from coachlite.learning.batch import Batch
from coachlite.networks.actor_critic import FeedForward
from coachlite.networks.backend import chosen_gpu
from coachlite.networks.dense import described_layers
from coachlite.networks.torsos import torso_layers


def lamp(agent="DQN", kwargs=None, **overrides):
    preset = tiny(agent, "images:Lamp", env__kwargs=kwargs or {}, schedule__total_steps=64, **overrides)
    return preset | ({"memory.capacity": 50} if "train_every" in preset["agent"] else {})


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ([84, 96], (1, 84, 96, 1, 1)),
        ([84, 96, 3], (1, 84, 96, 3, 1)),
        ([7, 7, 20], (1, 7, 7, 20, 1)),
        ([4, 84, 96], (4, 84, 96, 1, 4)),
        ([4, 84, 96, 3], (4, 84, 96, 3, 4)),
        ([4, 3, 84, 96], (12, 84, 96, 1, 4)),
    ],
)
def test_an_images_axes_are_told_by_its_shape(shape, layout):
    assert Layout.of(shape) == layout


def test_a_stack_of_colour_frames_reaches_a_torso_as_channels(monkeypatch):
    monkeypatch.setattr(images, "identity", images.keras.layers.Identity, raising=False)
    observations = Observations.of(gymnasium.spaces.Box(0, 255, (2, 5, 6, 3), np.uint8))
    frames = np.arange(180, dtype=np.float32).reshape(2, 5, 6, 3)
    (torso,) = torso_layers(NetworkSettings(torso="images:identity"), observations)
    features = torso(np.append(frames, np.float32(-7))[None]).numpy()[0]
    assert features[:-1].reshape(5, 6, 6).tolist() == np.concatenate(frames, -1).tolist()
    assert features[-1] == -7, "an action after the observation passes by"


@pytest.mark.parametrize(
    ("shape", "network", "resolved"),
    [
        ([36, 36], {}, ("nature", (512,), "graph")),
        ([36, 36], {"torso": "IMPALA"}, ("impala", (256,), "graph")),
        ([36, 36], {"torso": "dense"}, ("dense", (64, 64), "xla")),
        ([35, 36], {}, ("dense", (64, 64), "xla")),
    ],
)
def test_the_observation_chooses_the_network(shape, network, resolved):
    preset = {"env": {"level": "images:Lamp", "kwargs": {"shape": shape}}, "agent": {"type": "PPO"}}
    parameters = coachlite.load_preset(preset | {"network": network})
    assert (parameters.network.torso, parameters.network.hidden, parameters.compute.compile) == resolved


def test_the_cnns_have_their_papers_sizes():
    observations = Observations.of(gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8))
    (nature,), (impala,) = (
        torso_layers(NetworkSettings(torso=kind), observations) for kind in ("nature", "impala")
    )
    assert (nature.features, nature.count_params()) == (7 * 7 * 64, 8224 + 32832 + 36928)
    assert (impala.features, len(impala.weights)) == (11 * 11 * 32, 2 * 15)


@pytest.mark.parametrize(
    ("torso", "message"),
    [
        ("natrue", "did you mean 'nature'"),
        ("nature", "needs an image of at least 36 by 36"),
        ("images:missing", "network.torso.*missing"),
        ("images:Recall", "must return a Keras layer"),
        ("images:pooled", r"fails on inputs of shape \(None, 4\)"),
    ],
)
def test_a_torso_that_cannot_work_is_refused(torso, message):
    with pytest.raises(coachlite.PresetError, match=message):
        make_agent(tiny("PPO", network__torso=torso))


def test_an_image_that_is_not_bytes_is_refused():
    observations = Observations(Observations.of(images.Lamp().observation_space).parts, framed=True)
    assert observations.encode(np.full((36, 36), 255)).dtype == np.uint8
    with pytest.raises(UserCodeError, match="not bytes"):
        observations.encode(np.full((36, 36), 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in AGENTS.names() if not getattr(AGENTS.find(name)[1], "learns_offline", False)]
)
def test_every_agent_trains_its_torso(name):
    kwargs = {"continuous": "discrete" not in AGENTS.find(name)[1].action_kinds}
    preset = lamp(name, kwargs, network__torso="images:pooled", compute__compile="eager")
    preset["schedule"]["heatup_steps"] = 56 if "train_every" in preset["agent"] else 32
    preset["agent"] |= {"updates_per_train": 3} if "train_every" in preset["agent"] else {}
    agent = make_agent(preset | ({"agent.n_step": 2} if name == "NEC" else {}), run_dir="run")
    acting = agent.acts_with[0]
    before = {
        key: value for key, value in getattr(agent, acting).get_state()["weights"].items() if "torso" in key
    }
    agent.improve()
    after = weights("run")
    assert before and all((after[f"/{acting}/weights/{key}"] != before[key]).any() for key in before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "kwargs", "overrides"),
    [
        ("DQN", {}, {"network__noisy": True}),
        ("PPO", {"mixed": True}, {"env__normalize_observation": True}),
    ],
    ids=["the CNN with noisy layers", "the CNN beside a vector"],
)
def test_a_policy_learns_from_images(agent, kwargs, overrides):
    preset = lamp(agent, kwargs, **overrides) | {"schedule.total_steps": 2400 if kwargs else 320}
    preset["agent"] |= {"discount": 0, "learning_rate": 1e-3}
    train(preset | ({"network.hidden": [64], "agent.batch_size": 32} if kwargs else {}))
    policy, env = coachlite.load_policy("run"), images.Lamp(**kwargs)
    right = [policy.act(env.reset(seed=seed)[0]) == env.side for seed in range(40)]
    assert np.mean(right) >= 0.9


@pytest.mark.parametrize(
    ("noisy", "width", "in_tensorflow"),
    [(False, 64, ["torso"]), (False, 8000, ["torso", "hidden_1"]), (True, 8000, ["torso"])],
)
def test_a_large_plain_layer_acts_with_its_torso(noisy, width, in_tensorflow):
    q = make_agent(lamp(network__hidden=[width], network__noisy=noisy)).q
    assert [layer.name for layer in described_layers(q.model)[0]] == in_tensorflow
    observation = np.random.default_rng(0).random((2, 36 * 36), np.float32)
    before = q.predict(observation)
    q.set_state(q.get_state() | {"weights": q.split(2 * q.flat.numpy())})
    assert q.predict(observation) == pytest.approx(q(observation).numpy(), rel=1e-4, abs=1e-4)
    assert not np.allclose(q.predict(observation), before)


def test_noisy_layers_after_a_cnn_draw_anew_for_each_action():
    agent = make_agent(lamp(network__noisy=True))
    observation, rng = np.zeros((1, 36 * 36), np.float32) + 0.5, np.random.default_rng(0)
    with agent.noise.drawn_by(lambda shape: rng.standard_normal(shape, np.float32)):
        assert (agent.q.predict(observation) != agent.q.predict(observation)).all()
    assert agent.q.predict(observation) == pytest.approx(agent.q(observation).numpy(), abs=1e-5)


@pytest.mark.parametrize(
    "preset",
    [
        lamp(env__num_envs=2, env__filters={"frame_stack": 3}, agent__n_step=3, memory__type="Prioritized"),
        lamp(
            "PPO",
            {"mixed": True},
            env__normalize_observation=True,
            network__recurrent=True,
            network__sequence_steps=2,
            network__torso="images:Fused",
            compute__compile="eager",
            agent__epochs=1,
        ),
    ],
    ids=["stacked frames in replay", "a recurrent policy on a Dict"],
)
def test_a_run_on_images_resumes_exactly(preset):
    preset = preset | {"schedule.total_steps": 96}
    train(preset, "unbroken")
    train_until(58, preset)
    assert resume().exact_resume
    assert_same_run("run", "unbroken")


def test_reusing_next_values_changes_none():
    agent = make_agent(lamp("PPO", network__torso="images:pooled"))
    seen = np.random.default_rng(0).random((5, 2, 36 * 36), np.float32)
    continues = np.array([[1, 1], [0, 1], [1, 1], [0, 0]], np.float32)
    arrivals = np.where(continues[..., None], seen[1:], 1 - seen[1:])
    rollout = Batch(
        observation=tf.constant(seen[:-1]),
        next_observation=tf.constant(arrivals),
        continues=tf.constant(continues),
    )
    assert agent.actor_critic.reuses_values
    *_, every = FeedForward(agent.policy, reuses_values=False).over_rollout(rollout)
    assert agent.actor_critic.over_rollout(rollout)[2].numpy() == pytest.approx(every.numpy(), abs=1e-6)


def test_a_batch_transform_sees_images_as_numbers_up_to_one(monkeypatch):
    seen = []
    monkeypatch.setattr(
        images, "look", lambda batch, rng: seen.append(batch["observation"]) or batch, raising=False
    )
    train(
        lamp(network__torso="images:pooled", agent__batch_transform="images:look", compute__compile="eager")
    )
    assert (seen[0].dtype, seen[0].max()) == (np.float32, pytest.approx(219 / 255))


def test_a_stored_run_that_names_no_torso_goes_on_with_flattened_images():
    preset = lamp(compute__compile="eager")
    train(preset | {"network.torso": "dense"})
    stored = yaml.safe_load(Path("run/preset.yaml").read_text())
    del stored["network"]["torso"]
    Path("run/preset.yaml").write_text(yaml.safe_dump(stored))
    shutil.copytree("run", "copy")
    assert make_agent(None, run_dir="run", evaluate=True).evaluate(1).step == 64
    assert coachlite.load_preset("run/preset.yaml").network.torso == "dense"
    assert make_agent(preset, init_from="run").network_settings.torso == "dense"
    assert train(preset | {"schedule.total_steps": 72}, resume=True).exact_resume
    assert resume("copy", schedule__total_steps=72).exact_resume


@pytest.mark.parametrize(
    ("device", "is_large", "is_taken"),
    [("auto", True, True), ("auto", False, False), ("cpu", True, False), ("gpu", False, True)],
)
def test_a_gpu_is_for_large_networks_unless_chosen(device, is_large, is_taken):
    preset = lamp("PPO", {"shape": [84, 84, 3]}, agent__batch_size=32) if is_large else tiny("PPO")
    parameters = coachlite.load_preset(preset | {"compute.device": device})
    with mock.patch.object(tf.config, "list_physical_devices", return_value=["first", "second"]):
        assert chosen_gpu(parameters.compute, parameters.learner) == ("first" if is_taken else None)


def test_a_rollout_that_is_one_minibatch_counts_whole_towards_a_gpu():
    env = {"level": "images:Lamp", "kwargs": {"shape": [84, 84, 3]}, "num_envs": 8}
    parameters = coachlite.load_preset({"env": env, "agent": {"type": "ActorCritic"}})
    with mock.patch.object(tf.config, "list_physical_devices", return_value=["first"]):
        assert chosen_gpu(parameters.compute, parameters.learner) == "first"


def test_without_a_gpu_asking_for_one_is_refused_and_its_runs_still_play():
    train(lamp(network__torso="dense", compute__compile="eager"))
    stored = Path("run/preset.yaml")
    stored.write_text(stored.read_text().replace("device: auto", "device: gpu"))
    with mock.patch.object(tf.config, "list_physical_devices", return_value=[]):
        assert make_agent(None, run_dir="run", evaluate=True).step == 64
        with pytest.raises(coachlite.PresetError, match="TensorFlow sees none"):
            make_agent(None, run_dir="run", resume=True)
