"""Describing Keras layers in plain data, for the NumPy forward pass of `policy/`."""

from collections.abc import Callable

import keras
import numpy as np

from coachlite.networks.dense import Dense
from coachlite.networks.layers import FormulaLayer
from coachlite.networks.sets import EachItem, SetEncoder
from coachlite.networks.torsos import Torso
from coachlite.policy.forward import ACTIVATIONS, NUMPY, Layer, Step, on_each_item, step_of

_WEIGHTS_FOR_TENSORFLOW = 500_000
_ACTIVATION_NAMES = {keras.activations.get(name): name for name in ACTIVATIONS}


def described_layers(model: keras.Layer) -> tuple[list[keras.Layer], list[tuple[keras.Layer, Layer]]]:
    """The first layers, which are left to TensorFlow, and those after them, each with its description."""
    layers, described = _in_order(model), []
    while layers and not _stays_with_torso(layers) and (description := _describe(layers[-1])):
        described.append((layers.pop(), description))
    return layers, described[::-1]


def numpy_steps(
    model: keras.Layer, array_of: Callable[[keras.Variable], np.ndarray]
) -> tuple[list[keras.Layer], list[Step]]:
    """The layers that are left to TensorFlow, and the steps after them, on the arrays of `array_of`."""
    layers, described = described_layers(model)
    return layers, [_step(layer, each, array_of) for layer, each in described]


def takes_any_width(model: keras.Layer) -> bool:
    return any(isinstance(layer, SetEncoder) for layer in _in_order(model))


def _step(layer: keras.Layer, description: Layer, array_of: Callable[[keras.Variable], np.ndarray]) -> Step:
    if isinstance(layer, EachItem):
        inner = zip(layer.layers, description["layers"], strict=True)
        return on_each_item([_step(each, described, array_of) for each, described in inner])
    weights = list(map(array_of, layer.weights))
    if isinstance(layer, FormulaLayer) and type(layer).formula is not FormulaLayer.formula:
        return lambda x: layer.formula(NUMPY, x, *weights)
    return step_of(description, weights)


def _stays_with_torso(layers: list[keras.Layer]) -> bool:
    """A torso calls TensorFlow anyway, where a large layer after it has more threads and needs no copy."""
    *earlier, last = layers
    is_large = type(last) is Dense and last.count_params() >= _WEIGHTS_FOR_TENSORFLOW
    return isinstance(earlier[-1] if is_large and earlier else last, Torso)


def _in_order(layer: keras.Layer) -> list[keras.Layer]:
    if type(layer) is not keras.Sequential:
        return [layer]
    return [leaf for inner in layer.layers for leaf in _in_order(inner)]


def _describe(layer: keras.Layer) -> Layer | None:
    if isinstance(layer, FormulaLayer):
        options = {name: np.asarray(value).tolist() for name, value in layer.function.keywords.items()}
        return {"kind": layer.function.func.__name__, **options}
    if isinstance(layer, EachItem):
        inner = [(each := _describe(own)) and each | {"weights": len(own.weights)} for own in layer.layers]
        return {"kind": "each_item", "layers": inner} if all(inner) else None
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
