"""Dueling heads and noisy layers."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from running import make_agent, tiny

from coachlite import RunPhase
from coachlite.environments.spaces.description import PolicyInput
from coachlite.learning.batch import Batch, Now
from coachlite.networks.action_values import DuelingHead, Linear, Noise
from coachlite.networks.dense import described_layers, stack
from coachlite.networks.network import Network
from coachlite.policy.exploration.policies import Greedy

OBSERVATIONS = np.random.default_rng(0).standard_normal((5, 4), np.float32)


def network_of(layer, inputs, weights):
    network = Network(stack("test", (inputs,), [layer]))
    network.set_state({"weights": weights, "statistics": {}})
    return network


def seeded_normal():
    rng = np.random.default_rng(1)
    return lambda shape: rng.standard_normal(shape, np.float32)


def test_dueling_head_centres_the_advantages_of_each_atom():
    weights = {
        "head/value/kernel": [[10, 20]],
        "head/value/bias": [0, 0],
        "head/advantage/kernel": [[1, 0, 2, 0, 6, 3]],
        "head/advantage/bias": np.full(6, 99),
    }
    network, x = network_of(DuelingHead(3, 2, None, name="head"), 2, weights), np.float32([[1, 2]])
    # The three actions' advantages are (2, 0), (4, 0) and (12, 6), whose mean is (6, 2).
    assert_allclose(network.predict(x), [[6, 18, 8, 18, 16, 24]])
    assert_allclose(network(x), [[6, 18, 8, 18, 16, 24]])


def test_noisy_layer_by_hand():
    weights = {
        "noisy/kernel": [[1], [2]],
        "noisy/bias": [3],
        "noisy/kernel_sigma": [[0.5], [0.25]],
        "noisy/bias_sigma": [2],
    }
    noise, x = Noise(), np.float32([[1, 2]])
    network = network_of(Linear(1, noise, name="noisy"), 2, weights)
    # The factors are 2 and -3 in, and 4 out. So the kernel is (1 + 4, 2 - 3), and the bias 3 + 8.
    with noise.drawn_by(lambda shape: np.float32([[4, -9, 16]])):
        assert_allclose(network.predict(x), [[14]])
        assert_allclose(network(x), [[14]])
    assert_allclose(network.predict(x), [[8]])


def test_plain_network_keeps_its_weight_names_and_a_noisy_one_starts_as_in_the_paper():
    plain, noisy = (
        make_agent(tiny(network__noisy=flag, network__dueling=False)).q.get_state()["weights"]
        for flag in (False, True)
    )
    assert list(plain) == ["hidden_1/kernel", "hidden_1/bias", "output/kernel", "output/bias"]
    assert_allclose(noisy["output/kernel_sigma"], np.full((16, 2), 0.5 / 4))


@pytest.mark.parametrize(
    ("name", "dueling", "noisy"),
    [
        ("DQN", True, False),
        ("DQN", False, True),
        ("C51", True, True),
        ("QRDQN", True, True),
        ("PQN", True, True),
    ],
)
def test_numpy_and_keras_agree(name, dueling, noisy):
    agent = make_agent(tiny(name, network__dueling=dueling, network__noisy=noisy, network__hidden=[8, 6]))
    assert not described_layers(agent.q.model)[0]
    with agent.noise.drawn_by(seeded_normal()):
        fast = agent.q.predict(OBSERVATIONS)
    with agent.noise.drawn_by(seeded_normal()):
        slow = agent.q(OBSERVATIONS)
    if name == "C51":
        slow = tf.nn.softmax(slow).numpy() @ agent.support
    if name == "QRDQN":
        slow = tf.reduce_mean(slow, axis=-1)
    assert fast.dtype == np.float32
    assert_allclose(fast, slow, atol=1e-4)
    assert np.array_equal(fast, agent.q.predict(OBSERVATIONS)) != noisy


def test_noise_comes_from_the_exploration_stream_and_only_in_training():
    agent = make_agent(tiny("Rainbow"))
    inputs = PolicyInput(np.ones((200, 4), np.float32), None, None, None)

    def actions(phase, seed):
        return agent.current_policy(phase).choose(
            inputs, Greedy(None, agent.spaces.actions, np.random.default_rng(seed))
        )[0]

    assert set(actions(RunPhase.TRAIN, 0)) == {0, 1}
    assert_array_equal(actions(RunPhase.TRAIN, 0), actions(RunPhase.TRAIN, 0))
    assert not np.array_equal(actions(RunPhase.TRAIN, 0), actions(RunPhase.TRAIN, 1))
    assert len({*actions(RunPhase.TEST, 0), *actions(RunPhase.TEST, 1)}) == 1


@pytest.mark.parametrize("name", ["DQN", "Rainbow", "QRDQN", "PAL", "NStepQ", "PQN"])
def test_every_weight_of_a_dueling_noisy_network_learns_and_each_update_has_its_own_noise(name):
    agent = make_agent(tiny(name, network__dueling=True, network__noisy=True))
    ones = tf.ones(5)
    batch = Batch(
        observation=OBSERVATIONS,
        next_observation=-OBSERVATIONS,
        action=tf.constant([0, 1, 0, 1, 1]),
        **dict.fromkeys(["reward", "discount", "weight", "value_target"], ones),
    )

    def loss(update, learning_rate=0.0):
        now = Now(tf.constant(update, tf.int64), {"learning_rate": learning_rate}, seed=0)
        return float(agent.update(batch, now)["loss"])

    before = {key: value.copy() for key, value in agent.q.get_state()["weights"].items()}
    assert loss(1) == loss(1) != loss(2, learning_rate=0.01)
    after = agent.q.get_state()["weights"]
    assert [key for key in before if np.array_equal(before[key], after[key])] == []
