"""A NumPy forward pass derived from Keras layers: some 10 µs a call, where TensorFlow needs 100 or more."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from coachlite.networks.dense import Dense
from coachlite.networks.layers import FormulaLayer, SharedLogStd
from coachlite.networks.torsos import Torso

Step = Callable[[np.ndarray], np.ndarray]

_WEIGHTS_FOR_TENSORFLOW = 500_000
_ZERO = np.zeros((), np.float32)  # NumPy would convert a Python number at every call
_ACTIVATIONS: dict[Any, Step] = {
    keras.activations.linear: lambda x: x,
    keras.activations.relu: lambda x: np.maximum(x, _ZERO),
    keras.activations.tanh: np.tanh,
    keras.activations.elu: lambda x: np.maximum(x, _ZERO) + np.expm1(np.minimum(x, _ZERO)),
    keras.activations.silu: lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),
}


def numpy_steps(
    model: keras.Layer, array_of: Callable[[keras.Variable], np.ndarray]
) -> tuple[list[keras.Layer], list[Step]]:
    """The first layers, which are left to TensorFlow, and the steps after them.

    The steps keep the arrays that `array_of` gives, so they see whatever is later written into them.
    """
    layers, steps = _in_order(model), []
    while layers and not _stays_with_torso(layers):
        if not (step := _step(layers[-1], [array_of(weight) for weight in layers[-1].weights])):
            break
        layers.pop()
        steps.append(step)
    return layers, steps[::-1]


def _stays_with_torso(layers: list[keras.Layer]) -> bool:
    """A torso calls TensorFlow anyway, where a large layer after it has more threads and needs no copy."""
    *earlier, last = layers
    is_large = type(last) is Dense and last.count_params() >= _WEIGHTS_FOR_TENSORFLOW
    return isinstance(earlier[-1] if is_large and earlier else last, Torso)


def _in_order(layer: keras.Layer) -> list[keras.Layer]:
    if type(layer) is not keras.Sequential:
        return [layer]
    return [leaf for inner in layer.layers for leaf in _in_order(inner)]


def _step(layer: keras.Layer, weights: list[np.ndarray]) -> Step | None:
    # Exact types, since a subclass may compute anything.
    kind, activation = type(layer), _ACTIVATIONS.get(getattr(layer, "activation", None))
    if kind is SharedLogStd:  # on every step of most continuous policies, and twice as quick as its formula
        row = weights[0][None]
        return lambda x: np.concatenate((x, row if len(x) == 1 else row.repeat(len(x), 0)), 1)
    if isinstance(layer, FormulaLayer):
        return lambda x: layer.formula(np, x, *weights)
    if kind in (Dense, keras.layers.Dense) and activation and len(weights) == 2 and layer.use_bias:
        affine = _affine(*weights)
        return affine if layer.activation is keras.activations.linear else lambda x: activation(affine(x))
    if kind is keras.layers.Activation:
        return activation
    if kind is keras.layers.Dropout:
        return lambda x: x
    if kind is keras.layers.Reshape:
        return lambda x: x.reshape(len(x), *layer.target_shape)
    if kind is keras.layers.LayerNormalization and len(weights) == 2 and _on_last_axis(layer):
        return lambda x: _layer_norm(x, layer.epsilon) * weights[0] + weights[1]
    return None


def _affine(kernel: np.ndarray, bias: np.ndarray) -> Step:
    row = bias[None]  # spares broadcasting for one environment

    def step(x: np.ndarray) -> np.ndarray:
        y = x.dot(kernel)
        y += row
        return y

    return step


def _on_last_axis(layer: keras.Layer) -> bool:
    return np.ravel(layer.axis).tolist() in ([-1], [len(layer.input.shape) - 1])


def _layer_norm(x: np.ndarray, epsilon: float) -> np.ndarray:
    width = x.shape[-1]
    centred = x - x.sum(-1, keepdims=True) / width
    return centred / np.sqrt((centred * centred).sum(-1, keepdims=True) / width + epsilon)
