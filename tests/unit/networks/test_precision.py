"""`compute.precision`."""

import numpy as np
import pytest
import tensorflow as tf
from running import same_weights, tiny, train, weights
from stopping import assert_same_run, resume, train_until

from coachlite.networks.backend import products_in
from coachlite.networks.dense import Dense, stack
from coachlite.networks.network import Network
from coachlite.networks.torsos import Conv2D

REDUCED = {"compute.precision": "bfloat16"}
JUST_OVER_ONE = 1 + 2**-10  # bfloat16 has seven bits after the point, so it reads this as 1


def ones_network(shape, layer):
    network = Network(stack("ones", shape, [layer]))
    network.flat.assign(tf.ones_like(network.flat))
    return network


@pytest.mark.parametrize(
    ("shape", "layer", "expected"),
    [
        ((128,), Dense(128), 129),
        ((4, 4, 8), Conv2D(2, 4), 129),
        ((128,), Dense(2), 129.125),
        ((8,), Dense(128), 9 + 2**-7),
    ],
    ids=["hidden", "convolution", "output", "input"],
)
def test_only_large_products_are_rounded(shape, layer, expected):
    network, inputs = ones_network(shape, layer), np.full((1, *shape), JUST_OVER_ONE, np.float32)
    with products_in("bfloat16"):
        inside = network(inputs).numpy()
    assert inside.dtype == np.float32
    assert set(inside.flat) == {expected}
    assert set(network(inputs).numpy().flat) == {inputs.sum() + 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    [
        tiny("DQN", network__hidden=[128, 128], schedule__total_steps=64),
        tiny("PPO", "images:Lamp", schedule__total_steps=64),
    ],
    ids=["dense under XLA", "convolutions in a graph"],
)
def test_a_run_in_bfloat16_stores_the_same_arrays_and_resumes_exactly(preset):
    train(preset, "full")
    train(preset | REDUCED, "unbroken")
    assert not same_weights("full", "unbroken")
    full, reduced = weights("full"), weights("unbroken")
    assert {name: np.asarray(array).dtype for name, array in full.items()} == {
        name: np.asarray(array).dtype for name, array in reduced.items()
    }
    train_until(45, preset | REDUCED)
    resume()
    assert_same_run("run", "unbroken")
