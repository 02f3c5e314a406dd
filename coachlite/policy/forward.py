"""The forward pass in NumPy: some 10 µs a call, where TensorFlow needs 100 or more.

A layer is described in plain data: its `kind`, the names of its `weights`, and the kind's own options.
"""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from coachlite.policy.formulas import FORMULAS
from coachlite.policy.set_formulas import each_item

Layer = dict[str, Any]
Step = Callable[[np.ndarray], np.ndarray]

_ZERO = np.zeros((), np.float32)  # NumPy would convert a Python number at every call
# `xp` for formulas. NumPy's own functions of these names spend longer in Python than on a row of numbers.
NUMPY = SimpleNamespace(**vars(np))
NUMPY.sum, NUMPY.max, NUMPY.min = np.add.reduce, np.maximum.reduce, np.minimum.reduce
NUMPY.reshape = np.ndarray.reshape
ACTIVATIONS: dict[str, Step] = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, _ZERO),
    "tanh": np.tanh,
    "elu": lambda x: np.maximum(x, _ZERO) + np.expm1(np.minimum(x, _ZERO)),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),
}


def step_of(layer: Layer, weights: list[np.ndarray]) -> Step:
    """The step keeps these very arrays, so it sees whatever is later written into them."""
    match layer["kind"]:
        case "dense":
            return _dense(weights[0], weights[1], layer["activation"])
        case "activation":
            return ACTIVATIONS[layer["activation"]]
        case "reshape":
            return lambda x: x.reshape(len(x), *layer["shape"])
        case "layer_norm":
            return lambda x: _layer_norm(x, layer["epsilon"]) * weights[0] + weights[1]
        case "each_item":  # whose inner layers say only how many of its weights they have
            unused = iter(weights)
            inner = [
                step_of(each, list(itertools.islice(unused, each["weights"]))) for each in layer["layers"]
            ]
            return on_each_item(inner)
        case "shared_log_std":  # on every step of most continuous policies, and twice as quick as its formula
            row = weights[0][None]
            return lambda x: np.concatenate((x, row if len(x) == 1 else row.repeat(len(x), 0)), 1)
    formula = FORMULAS[layer["kind"]]
    options = {
        name: np.array(value, np.float32) if isinstance(value, list) and name != "places" else value
        for name, value in layer.items()
        if name not in ("kind", "weights")
    }
    return lambda x: formula(NUMPY, x, *weights, **options)


def on_each_item(steps: list[Step]) -> Step:
    def network(rows: np.ndarray) -> np.ndarray:
        for step in steps:
            rows = step(rows)
        return rows

    return lambda x: each_item(NUMPY, x, network=network)


def _dense(kernel: np.ndarray, bias: np.ndarray, activation: str) -> Step:
    row, activate = bias[None], ACTIVATIONS[activation]  # a row spares broadcasting for one environment

    def affine(x: np.ndarray) -> np.ndarray:
        y = x.dot(kernel)
        y += row
        return y

    return affine if activation == "linear" else lambda x: activate(affine(x))


def _layer_norm(x: np.ndarray, epsilon: float) -> np.ndarray:
    width = x.shape[-1]
    centred = x - x.sum(-1, keepdims=True) / width
    return centred / np.sqrt((centred * centred).sum(-1, keepdims=True) / width + epsilon)


class StoredNetwork:
    """What a `Network` is to acting, from its description and its state in a checkpoint."""

    def __init__(self, parts: dict[str, list[Layer]], state: dict[str, Any]) -> None:
        arrays = state["weights"] | state["statistics"]
        self._steps = {
            part: [step_of(layer, [arrays[name] for name in layer["weights"]]) for layer in layers]
            for part, layers in parts.items()
        }

    def predict(self, inputs: np.ndarray, part: str = "acting") -> np.ndarray:
        for step in self._steps[part]:
            inputs = step(inputs)
        return inputs
