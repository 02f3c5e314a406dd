"""Keras layers in plain data, for the NumPy forward pass of `policy/`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np

from coachlite.networks.dense import Dense
from coachlite.policy.forward import ACTIVATIONS, Layer

_WEIGHTS_FOR_TENSORFLOW = 500_000
_ACTIVATION_NAMES = {keras.activations.get(name): name for name in ACTIVATIONS}


class FormulaLayer(keras.layers.Layer):
    """Runs one of the formulas of `policy/`, so that learning and acting share its definition."""

    def __init__(self, function: Callable[..., Any], *, name: str | None = None, **options: Any) -> None:
        """`options` are the formula's keywords."""
        super().__init__(name=name)
        self.formula = partial(function, **options)

    def call(self, x: Any) -> Any:
        return self.formula(keras.ops, x, *map(keras.ops.convert_to_tensor, self.weights))

    def describe(self) -> Layer | None:
        options = {
            name: value if name == "noise" else np.asarray(value).tolist()
            for name, value in self.formula.keywords.items()
        }
        return {"kind": self.formula.func.__name__, **options}


def described_layers(model: keras.Layer) -> tuple[list[keras.Layer], list[tuple[keras.Layer, Layer]]]:
    """The first layers, which are left to TensorFlow, and those after them, each with its description."""
    layers, described = in_order(model), []
    while layers and not _stays_with_torso(layers) and (description := describe(layers[-1])):
        described.append((layers.pop(), description))
    return layers, described[::-1]


def _stays_with_torso(layers: list[keras.Layer]) -> bool:
    """A large layer after a torso is quicker in TensorFlow, which has more threads and needs no copy."""
    *earlier, last = layers
    is_large = type(last) is Dense and last.count_params() >= _WEIGHTS_FOR_TENSORFLOW
    return is_large and bool(earlier) and not describe(earlier[-1])


def in_order(layer: keras.Layer) -> list[keras.Layer]:
    if type(layer) is not keras.Sequential:
        return [layer]
    return [leaf for inner in layer.layers for leaf in in_order(inner)]


def describe(layer: keras.Layer) -> Layer | None:
    """None for a layer that NumPy cannot run."""
    if isinstance(layer, FormulaLayer):
        return layer.describe()
    # Exact types, since a subclass may compute anything.
    kind, activation = type(layer), _ACTIVATION_NAMES.get(getattr(layer, "activation", None))
    if kind in (Dense, keras.layers.Dense) and activation and len(layer.weights) == 2 and layer.use_bias:
        return {"kind": "dense", "activation": activation}
    if kind is keras.layers.Activation and activation:
        return {"kind": "activation", "activation": activation}
    if kind is keras.layers.Dropout:
        return {"kind": "activation", "activation": "linear"}
    if kind is keras.layers.Reshape:
        return {"kind": "reshape", "shape": list(layer.target_shape)}
    if kind is keras.layers.LayerNormalization and len(layer.weights) == 2 and _on_last_axis(layer):
        return {"kind": "layer_norm", "epsilon": layer.epsilon}
    return None


def _on_last_axis(layer: keras.Layer) -> bool:
    return np.ravel(layer.axis).tolist() in ([-1], [len(layer.input.shape) - 1])
