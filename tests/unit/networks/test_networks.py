from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from running import FIXED_RATES, make_agent, rows, same_weights, tiny, train, weights

import coachlite
from coachlite.learning.batch import Batch, Now
from coachlite.learning.modifiers import errors_by_position
from coachlite.learning.optimizer import Adam
from coachlite.networks.backend import direct_call
from coachlite.networks.dense import NetworkSettings, described_layers, mlp
from coachlite.networks.network import Network, Parameters
from coachlite.runs.checkpoints import Checkpoints

INPUTS = 3 * np.random.default_rng(0).standard_normal((5, 3), np.float32)


def shaken(network):
    noise = np.random.default_rng(0).standard_normal(network.flat.shape, np.float32)
    network.set_state(network.get_state() | {"weights": network.split(noise)})
    return network


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", ["relu", "tanh", "elu", "silu"])
def test_numpy_and_keras_agree(activation, layer_norm):
    settings = NetworkSettings(hidden=(8, 4), activation=activation, layer_norm=layer_norm)
    network = Network(mlp("q", settings, (3,), 2))
    assert not described_layers(network.model)[0]
    network.predict(INPUTS)  # a copy that the next line must replace
    assert shaken(network).predict(INPUTS) == pytest.approx(network(INPUTS).numpy(), rel=1e-4, abs=1e-5)


def users_model():
    inputs = keras.Input((3,))
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(3, activation="softplus")(inputs))
    return keras.Model(inputs, keras.layers.Dense(2)(inputs + hidden))


def test_any_other_model_acts_through_a_graph_and_has_stable_names():
    network, other = shaken(Network(users_model())), Network(users_model())
    assert described_layers(network.model)[0]
    before = other.predict(INPUTS)
    network(INPUTS, training=True)
    assert np.any(network.get_state()["statistics"]["layer_2/moving_mean"])
    assert list(network.get_state()["weights"])[:2] == ["layer_1/kernel", "layer_1/bias"]
    other.set_state(network.get_state())
    assert other.predict(INPUTS) == pytest.approx(network(INPUTS).numpy(), rel=1e-5)
    assert not np.allclose(other.predict(INPUTS), before)


def test_a_target_changes_only_when_told():
    online = Network(mlp("q", NetworkSettings(hidden=(2,)), (3,), 1))
    target, start = online.target(), online.flat.numpy()
    online.flat.assign_add(tf.ones_like(start))
    target.copy(online, when=tf.constant(False))
    assert target.flat.numpy().tolist() == start.tolist()
    target.track(online, 0.25)
    assert target.flat.numpy() == pytest.approx(start + 0.25)
    target.copy(online, when=tf.constant(True))
    assert target.flat.numpy().tolist() == online.flat.numpy().tolist()


def test_a_target_made_later_starts_from_the_present_weights():
    online = shaken(Network(mlp("q", NetworkSettings(hidden=(2,)), (3,), 1)))
    assert online.target().flat.numpy().tolist() == online.flat.numpy().tolist()


def test_adam_follows_the_paper():
    parameters = Parameters(x=[1.0])
    adam = Adam(parameters, epsilon=0.5, betas=(0.5, 0.75))
    adam.apply(tf.constant([2.0]), 0.1)
    assert parameters["x"].numpy() == pytest.approx(1 - 0.1 * 2 / (2 + 0.5))
    adam.apply(tf.constant([-4.0]), 0.1)
    # The moments are -1.5 and 4.75, and their corrections 3/4 and 7/16.
    assert parameters["x"].numpy() == pytest.approx(0.92 + 0.1 * 2 / ((4.75 * 16 / 7) ** 0.5 + 0.5))


@pytest.mark.parametrize("rate", [1, 1.0, np.float64(1), [1.0]])
def test_a_learning_rate_may_be_any_one_number(rate):
    adam = Adam(Parameters(x=[3.0]))
    adam.apply(tf.constant([2.0]), rate)
    assert adam.parameters["x"].numpy() == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(("limit", "clipped"), [(None, [3, 4]), (10, [3, 4]), (1, [0.6, 0.8]), (0, [0, 0])])
def test_gradients_are_clipped_by_their_length(limit, clipped):
    adam = Adam(Parameters(x=0.0, y=0.0), max_gradient_norm=limit, betas=(0, 0))
    adam.apply(tf.constant([3.0, 4.0]), 0.1)
    assert adam.mean.numpy() == pytest.approx(clipped, rel=1e-5)


def test_compiled_noise_differs_by_draw_update_and_seed_only():
    def draws(seed):
        def two(update):
            now = Now(update, {}, seed)
            return tf.stack([now.normal([500]), now.normal([500])])

        compiled = tf.function(two, jit_compile=True, autograph=False)
        return np.concatenate([compiled(tf.constant(update, tf.int64)) for update in (1, 2, 1)])

    first, second = draws(0), draws(1)
    assert first[:2].tolist() == first[4:].tolist()
    distinct = np.concatenate([first[:4], second[:4]])
    assert len(np.unique(distinct)) > 0.99 * distinct.size
    assert np.abs(np.corrcoef(distinct) - np.eye(8)).max() < 0.2


def test_a_missing_column_is_named():
    assert Batch().action_mask is None
    with pytest.raises(AttributeError, match=r"no column 'rewards'. It has reward"):
        _ = Batch(reward=1).rewards


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["DQN", "PPO"])
def test_every_way_of_compiling_learns_the_same(agent):
    for mode in ("xla", "graph", "eager"):
        train(
            tiny(agent, compute__compile=mode, schedule__total_steps=64, env__normalize_observation=True),
            mode,
        )
    for mode in ("graph", "eager"):
        for name, value in weights("xla").items():
            assert weights(mode)[name] == pytest.approx(value, abs=1e-4), name


@pytest.mark.slow
def test_schedules_reach_the_update_without_retracing():
    preset = tiny("PPO", agent__learning_rate={"from": 1e-2, "to": 0, "steps": 96}, schedule__log_every=32)
    preset["env.normalize_observation"] = False  # or the first layer follows the statistics
    train(preset | {"schedule.total_steps": 64}, "short")
    train(preset, "long")
    short, long = weights("short"), weights("long")
    assert all(np.array_equal(short[name], long[name]) for name in short if name.startswith("/policy"))
    logged = [float(row["value"]) for row in rows("long", "signals.csv") if row["name"] == "learning_rate"]
    assert logged[:4] == pytest.approx([2e-2 / 3, 1e-2 / 3, 0, 0])


seen = []


def relabel(batch, rng):
    seen.append((rng.random(), batch["observation"].mean()))
    return batch | {"reward": 5 * batch["reward"]}


def mirror(batch, rng):
    flipped = batch | {"observation": -batch["observation"], "action": 1 - batch["action"]}
    return {name: np.concatenate([batch[name], flipped[name]]) for name in batch}


def jitter(batch, rng):
    return batch | {"observation": batch["observation"] + rng.normal(size=batch["observation"].shape)}


def reverse(batch, rng):
    return {name: column[::-1] for name, column in batch.items()}


def unchanged(batch, rng):
    return batch


def drop_reward(batch, rng):
    return {name: column for name, column in batch.items() if name != "reward"}


def divide(batch, rng):
    return 1 / 0


def test_batch_transform_gets_each_raw_minibatch_and_is_learned_from(caplog):
    seen.clear()
    preset = tiny(
        "DQN",
        "probes:Constant",
        env__kwargs={"terminates": True},
        env__normalize_observation=True,
        agent__batch_transform="test_networks:relabel",
        agent__learning_rate=0.1,
        schedule__total_steps=800,
    )
    agent = make_agent(preset, run_dir="run")
    with caplog.at_level("INFO", "coachlite"):
        summary = agent.improve()
    assert "uses a plain graph" in caplog.text
    draws, observations = zip(*seen, strict=True)
    assert len(set(draws)) == len(draws) == summary.updates
    assert set(observations) == {1}
    assert agent.q(tf.zeros((1, 1))).numpy() == pytest.approx(5, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "more"), [("PPO", {}), ("DQN", {"memory__type": "Prioritized"})])
def test_batch_transform_may_add_rows(agent, more):
    train(tiny(agent, agent__batch_transform="test_networks:mirror", **more), "mirrored")
    train(tiny(agent, compute__compile="graph", **more), "plain")
    assert not same_weights("mirrored", "plain")


def test_errors_return_to_their_transitions_whatever_a_transform_did_to_the_rows():
    errors = errors_by_position(tf.constant([9.0, 1.0, 2.0]), tf.constant([2, 0, 0]), batch_size=3)
    assert errors.numpy().tolist() == [2, 4, 9]


@pytest.mark.slow
def test_reordering_rows_changes_no_priority():
    for name in ("reverse", "unchanged"):
        train(
            tiny(
                memory__type="Prioritized",
                agent__batch_transform=f"test_networks:{name}",
                schedule__total_steps=40,
            ),
            name,
        )
    reordered, plain = (
        Checkpoints(Path(name)).load_weights()[1]["memory"]["priorities"] for name in ("reverse", "unchanged")
    )
    assert reordered == pytest.approx(plain, rel=1e-4)


@pytest.mark.slow
def test_batch_transform_resumes_exactly():
    preset = tiny(agent__batch_transform="test_networks:jitter") | FIXED_RATES
    train(preset, "whole")
    train(preset | {"schedule.total_steps": 128}, "parts")
    train(preset, "parts", resume=True)
    assert same_weights("whole", "parts")


@pytest.mark.parametrize(
    ("function", "message"),
    [("drop_reward", "keys that it was given"), ("divide", "1 / 0.*ZeroDivisionError")],
)
def test_a_faulty_batch_transform_is_reported(function, message):
    with pytest.raises(coachlite.RunError, match=f"(?s)agent.batch_transform failed.*{message}"):
        train(tiny(agent__batch_transform=f"test_networks:{function}"))


@pytest.mark.parametrize("private", [None, lambda args, inputs, manager: 1 / 0])
def test_a_compiled_call_does_without_tensorflows_private_one(private):
    concrete = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec([]))
    assert direct_call(concrete) is not concrete

    def public(x):
        return concrete(x)

    public._call_flat = private
    assert direct_call(public)(tf.constant(3.0)) == 6
