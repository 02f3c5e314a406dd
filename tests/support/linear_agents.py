"""Agents with no hidden layers and chosen weights, whose updates can be worked out by hand."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from running import make_agent

from coachlite.learning.batch import Batch, Now


class Line(gymnasium.Env):
    """One number is observed. The action is `dimensions` numbers or, with `choices`, an index."""

    observation_space = gymnasium.spaces.Box(-9, 9, (1,))

    def __init__(self, choices=0, dimensions=1):
        box = gymnasium.spaces.Box(-1, 1, (dimensions,))
        self.action_space = gymnasium.spaces.Discrete(choices) if choices else box

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, False, {}


def preset(kind, *, env=None, network=None, exploration=None, **settings):
    """The learning rate is 0, so that each loss of an update sees the chosen weights."""
    return {
        "seed": 0,
        "env": {"level": "linear_agents:Line", "kwargs": env or {}},
        "agent": {"type": kind, "learning_rate": 0, "max_gradient_norm": None, **settings},
        "network": {"hidden": [], **(network or {})},
        "exploration": exploration,
    }


def linear_agent(kind, **settings):
    return make_agent(preset(kind, **settings))


def set_weights(network, values):
    """Names that `values` leaves out keep their weights."""
    state = network.get_state()
    chosen = {name: np.reshape(value, network.shapes[name]) for name, value in values.items()}
    network.set_state(state | {"weights": state["weights"] | chosen})


def line(prefix, slopes, bias):
    return {f"{prefix}output/kernel": slopes, f"{prefix}output/bias": bias}


def weights_of(network):
    return network.get_state()["weights"]


def gradient(optimizer, name):
    """The gradient of an optimiser's first step, from Adam's running mean."""
    assert int(optimizer.steps) == 1
    return optimizer.get_state()["mean"][name].ravel() / (1 - optimizer.betas[0])


def batch_of(**columns):
    arrays = {name: np.array(column) for name, column in columns.items()}
    return Batch(
        {name: tf.constant(a, tf.float32 if a.dtype.kind == "f" else None) for name, a in arrays.items()}
    )


def moment(agent, update=1, noise=0.0):
    """A `Now` whose every normal draw is `noise`."""
    now = Now(tf.cast(update, tf.int64), dict(agent.settings), 0)
    now.normal = lambda shape: tf.fill(shape, noise)
    return now


def runner(mode):
    """Calls a function with arguments, eagerly or through XLA."""

    def run(function, *args, **kwargs):
        if mode == "eager":
            return function(*args, **kwargs)
        return tf.function(lambda: function(*args, **kwargs), jit_compile=True, autograph=False)()

    return run


both_ways = pytest.mark.parametrize("run", [runner("eager"), runner("xla")], ids=["eager", "xla"])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
