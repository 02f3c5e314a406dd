"""Runs a network in NumPy. A call takes about 10 µs, where TensorFlow needs 100 µs or more.

Each layer is described by a dict: its `kind`, the names of its `weights`, and any options of that kind.
"""

import itertools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from coachlite.policy.formulas import FORMULAS
from coachlite.policy.set_formulas import each_item

Layer = dict[str, Any]
Step = Callable[[np.ndarray], np.ndarray]

_ZERO = np.zeros((), np.float32)  # faster than a Python 0, which NumPy would convert at every call
# Formulas get this namespace as their `xp` argument. It is NumPy, but with `sum`, `max` and `min` calling the
# ufuncs directly, because on a short row NumPy's Python wrappers take longer than the computation.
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
    match layer["kind"]:
        case "dense":
            return _dense(weights[0], weights[1], layer["activation"])
        case "activation":
            return ACTIVATIONS[layer["activation"]]
        case "reshape":
            return lambda x: x.reshape(len(x), *layer["shape"])
        case "layer_norm":
            return lambda x: _layer_norm(x, layer["epsilon"]) * weights[0] + weights[1]
        # In the dict of each inner layer, "weights" is a count of arrays and not a list of their names.
        case "each_item":
            unused = iter(weights)
            inner = [
                step_of(each, list(itertools.islice(unused, each["weights"]))) for each in layer["layers"]
            ]
            return lambda x: each_item(NUMPY, x, network=lambda rows: _run(inner, rows))
        # Many continuous policies have this layer. This special case is twice as fast as its formula.
        case "shared_log_std":
            row = weights[0][None]
            return lambda x: np.concatenate((x, row if len(x) == 1 else row.repeat(len(x), 0)), 1)
    formula = FORMULAS[layer["kind"]]
    options = {
        name: np.array(value, np.float32) if isinstance(value, list) and name != "places" else value
        for name, value in layer.items()
        if name not in ("kind", "weights")
    }
    return lambda x: formula(NUMPY, x, *weights, **options)


def _run(steps: list[Step], x: np.ndarray) -> np.ndarray:
    for step in steps:
        x = step(x)
    return x


def _dense(kernel: np.ndarray, bias: np.ndarray, activation: str) -> Step:
    row, activate = bias[None], ACTIVATIONS[activation]  # a 2-D bias avoids broadcasting for a batch of one

    def affine(x: np.ndarray) -> np.ndarray:
        y = x.dot(kernel)
        y += row
        return y

    return affine if activation == "linear" else lambda x: activate(affine(x))


def _layer_norm(x: np.ndarray, epsilon: float) -> np.ndarray:
    width = x.shape[-1]
    centred = x - x.sum(-1, keepdims=True) / width
    return centred / np.sqrt((centred * centred).sum(-1, keepdims=True) / width + epsilon)


class PlainNetwork:
    """A NumPy network with fixed weights, used for acting.

    `parts` maps the name of each submodel to its layers. Only a recurrent network has several submodels.
    """

    def __init__(
        self,
        parts: Mapping[str, list[Layer]],
        arrays: Mapping[str, np.ndarray],
        torsos: Mapping[str, Step] | None = None,
        make_step: Callable[[Layer, list[np.ndarray]], Step] = step_of,
    ) -> None:
        """`torsos` maps a submodel's name to a function that runs its first layers in TensorFlow."""
        self.parts, self.arrays, self.torsos = parts, arrays, torsos or {}
        self._steps = {
            part: [make_step(layer, [arrays[name] for name in layer["weights"]]) for layer in layers]
            for part, layers in parts.items()
        }
        for part, torso in self.torsos.items():
            self._steps[part].insert(0, torso)

    def predict(self, inputs: np.ndarray, part: str = "acting") -> np.ndarray:
        for step in self._steps[part]:
            inputs = step(inputs)
        return inputs


def without_noise(layer: Layer) -> Layer:
    """Returns the layer without its noise source, which only training uses and a checkpoint cannot store."""
    inner = {"layers": list(map(without_noise, layer["layers"]))} if "layers" in layer else {}
    return {key: value for key, value in layer.items() if key != "noise"} | inner
