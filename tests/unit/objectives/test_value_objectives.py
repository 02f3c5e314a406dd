"""The maths of value learning, against numbers worked out by hand."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from coachlite.objectives.distributional import (
    distribution_of,
    kl_divergence,
    projected,
    quantile_huber,
    shifted_atoms,
)
from coachlite.objectives.temporal_difference import (
    action_gap,
    best_value,
    generalized_advantage,
    greedy_action,
    huber,
    lambda_return,
    td_target,
    value_of,
)

VALUES = [[1.0, 9.0, 3.0], [-5.0, -2.0, -4.0]]
MASK = [[True, False, True], [True, False, True]]
# Two environments. The first is cut by a time limit at its second step, where the second terminates.
ROLLOUT = {
    "reward": [[1.0, 1.0], [2.0, 2.0], [3.0, 3.0], [4.0, 4.0]],
    "discount": [[0.5, 0.5], [0.5, 0.0], [0.5, 0.5], [0.5, 0.5]],
    "continues": [[1.0, 1.0], [0.0, 0.0], [1.0, 1.0], [0.0, 0.0]],
    "next_value": [[10.0, 10.0], [20.0, 99.0], [30.0, 30.0], [40.0, 40.0]],
}
CASES = {
    "best value": (best_value, {"values": VALUES, "mask": None}, [9, -2]),
    "best allowed value": (best_value, {"values": VALUES, "mask": MASK}, [3, -4]),
    "best allowed action": (greedy_action, {"values": VALUES, "mask": MASK}, [2, 2]),
    "value of": (value_of, {"values": VALUES, "action": [2, 0]}, [3, -5]),
    "gap": (action_gap, {"values": VALUES, "action": [0, 2], "mask": MASK}, [2, 0]),
    "td target": (
        td_target,
        {"reward": [1.0, 2.0], "discount": [0.5, 0.0], "next_value": [10.0, 99.0]},
        [6, 2],
    ),
    "huber": (huber, {"error": [-3.0, -0.5, 0.0, 1.0, 2.0]}, [2.5, 0.125, 0, 0.5, 1.5]),
    "lambda 0": (lambda_return, ROLLOUT | {"q_lambda": 0.0}, [[6, 6], [12, 2], [18, 18], [24, 24]]),
    "lambda 1": (lambda_return, ROLLOUT | {"q_lambda": 1.0}, [[7, 2], [12, 2], [15, 15], [24, 24]]),
    "lambda 1/4": (
        lambda_return,
        ROLLOUT | {"q_lambda": 0.25},
        [[6.25, 5], [12, 2], [17.25, 17.25], [24, 24]],
    ),
    "advantage": (
        generalized_advantage,
        ROLLOUT | {"value": [[5.0, 5.0]] * 4, "gae_lambda": 0.5},
        [[2.75, 0.25], [7, -3], [17.75, 17.75], [19, 19]],
    ),
    "distribution of": (
        distribution_of,
        {"distributions": [[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0], [7.0, 8.0]]], "action": [1, 0]},
        [[3, 4], [5, 6]],
    ),
    "shifted atoms": (
        shifted_atoms,
        {"reward": [1.0, 3.0], "discount": [0.5, 0.0], "atoms": [-2.0, 0.0, 4.0]},
        [[0, 1, 3], [3, 3, 3]],
    ),
    "projection between, on and beyond the atoms": (
        projected,
        {
            "atoms": [[-1.5, 1.0, 1.0], [-2.0, 0.0, 2.0], [-7.0, 0.0, 9.0]],
            "probabilities": [[0.4, 0.2, 0.4]] * 2 + [[0.1, 0.2, 0.7]],
            "support": [-2.0, 0.0, 2.0],
        },
        [[0.3, 0.4, 0.3], [0.4, 0.2, 0.4], [0.1, 0.2, 0.7]],
    ),
    "divergence": (
        kl_divergence,
        {"target": [[1.0, 0.0], [0.25, 0.75], [0.5, 0.5]], "logits": [[5.0, 5 + math.log(3)]] * 3},
        [math.log(4), 0, 0.5 * math.log(4 / 3)],
    ),
    # Quantile 1/4, at 1: errors -0.5, 1 and 3 cost (3/4 * 0.125 + 1/4 * 0.5 + 1/4 * 2.5) / 3.
    # Quantile 3/4, at 2: errors -1.5, 0 and 2 cost (1/4 * 1 + 0 + 3/4 * 1.5) / 3.
    "quantile loss": (
        quantile_huber,
        {"target": [[0.5, 2.0, 4.0]], "quantiles": [[1.0, 2.0]]},
        [(0.84375 + 1.375) / 3],
    ),
}


def tensors(arguments):
    return {name: tf.constant(value) if type(value) is list else value for name, value in arguments.items()}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_worked_example(case, compiled):
    function, arguments, expected = CASES[case]
    if compiled:
        function = tf.function(function, jit_compile=True, autograph=False)
    assert_allclose(function(**tensors(arguments)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "learned"),
    [
        ("td target", []),
        ("gap", []),
        ("lambda 1/4", []),
        ("advantage", []),
        ("shifted atoms", []),
        ("projection between, on and beyond the atoms", []),
        ("divergence", ["logits"]),
        ("quantile loss", ["quantiles"]),
    ],
)
def test_no_gradient_reaches_a_target(case, learned):
    function, arguments, _ = CASES[case]
    arguments = tensors(arguments)
    watched = {name: x for name, x in arguments.items() if tf.is_tensor(x) and x.dtype.is_floating}
    with tf.GradientTape() as tape:
        tape.watch(watched)
        result = function(**arguments)
    gradients = tape.gradient(result, watched)
    assert [name for name, gradient in gradients.items() if gradient is not None] == learned


@given(st.lists(st.floats(-10, 10, width=32), min_size=3, max_size=3))
def test_projection_keeps_the_probability_and_the_mean(atoms):
    support, probabilities = np.linspace(-10, 10, 6, dtype=np.float32), np.float32([0.2, 0.3, 0.5])
    result = projected(atoms=np.float32([atoms]), probabilities=probabilities[None], support=support).numpy()
    assert result.min() >= 0
    assert result.sum() == pytest.approx(1, abs=1e-5)
    assert result[0] @ support == pytest.approx(probabilities @ atoms, abs=1e-4)


def test_quantile_loss_is_least_at_the_quantiles():
    samples = tf.constant(np.linspace(0, 1000, 1001, dtype=np.float32)[None])
    losses = {
        guess: float(quantile_huber(target=samples, quantiles=tf.constant([guess], tf.float32))[0])
        for guess in [(250, 750), (230, 750), (270, 750), (250, 730), (250, 770), (750, 250)]
    }
    assert min(losses, key=losses.get) == (250, 750)
