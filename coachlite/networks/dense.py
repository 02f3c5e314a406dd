"""Stacks of dense layers, and their description in plain data for the NumPy forward pass."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from coachlite.config.network import LEAST_WIDTH_TO_REDUCE, NetworkSettings
from coachlite.networks.backend import in_bfloat16, is_reduced
from coachlite.policy.forward import ACTIVATIONS, Layer

_WEIGHTS_FOR_TENSORFLOW = 500_000
_ACTIVATION_NAMES = {keras.activations.get(name): name for name in ACTIVATIONS}


def of_critic(settings: NetworkSettings) -> NetworkSettings:
    hidden = getattr(settings, "critic_hidden", None)
    return settings if hidden is None else settings.model_copy(update={"hidden": hidden})


# Initial weights are drawn with NumPy, because TensorFlow's first random operation is slow. The draws are
# repeatable because `Agent` seeds NumPy's global generator while `build` runs.


def orthogonal(gain: float) -> Any:
    def draw(shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
        inputs, outputs = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(np.random.standard_normal((max(inputs, outputs), min(inputs, outputs))))
        q *= np.sign(np.diag(r))
        return gain * (q if inputs >= outputs else q.T).reshape(shape)

    return draw


def fan_in(inputs: int) -> Any:
    """Returns an initialiser that is uniform in ±1/sqrt(inputs)."""
    bound = 1 / math.sqrt(inputs)
    return lambda shape, dtype=None: np.random.uniform(-bound, bound, shape)


def uniform(shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
    return np.random.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[:-1]))


class Dense(keras.layers.Dense):
    """A dense layer. With `gain` the kernel starts orthogonal, and otherwise uniform in ±1/sqrt(inputs)."""

    def __init__(self, units: int, *, gain: float | None = None, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.gain = gain

    def build(self, input_shape: tuple[int, ...]) -> None:
        if self.gain is None:
            self.kernel_initializer = self.bias_initializer = fan_in(input_shape[-1])
        else:
            self.kernel_initializer = orthogonal(self.gain)
        super().build(input_shape)

    def call(self, inputs: Any) -> Any:
        if not is_reduced() or min(self.kernel.shape) < LEAST_WIDTH_TO_REDUCE:
            return super().call(inputs)
        return self.activation(in_bfloat16(keras.ops.matmul, inputs, self.kernel) + self.bias)


def hidden_layers(
    settings: NetworkSettings,
    *,
    gain: float | None = None,
    linear: Callable[[int, str], keras.Layer] | None = None,
) -> list[keras.Layer]:
    """Returns the layers for `settings.hidden`. `linear(width, name)`, if given, replaces `Dense`."""
    layers: list[keras.Layer] = []
    # The bias starts above 0 for ReLU. A constant observation is standardised to 0, and with a zero bias the
    # ReLU would then pass no gradient.
    bias = keras.initializers.Constant(0.01 if settings.activation == "relu" else 0.0)
    for depth, width in enumerate(settings.hidden, 1):
        name = f"hidden_{depth}"
        layers.append(
            linear(width, name) if linear else Dense(width, gain=gain, bias_initializer=bias, name=name)
        )
        if settings.layer_norm:
            layers.append(keras.layers.LayerNormalization(epsilon=1e-5, name=f"norm_{depth}"))
        layers.append(keras.layers.Activation(settings.activation))
    return layers


def stack(name: str, input_shape: tuple[int, ...], layers: list[keras.Layer]) -> keras.Sequential:
    return keras.Sequential([keras.Input(input_shape), *layers], name=name)


def mlp(
    name: str,
    settings: NetworkSettings,
    input_shape: tuple[int, ...],
    outputs: int,
    *head: keras.Layer,
    torso: Sequence[keras.Layer] = (),
) -> keras.Sequential:
    """Builds a model from `torso`, the hidden layers, a linear layer of `outputs` units, and `head`."""
    return stack(name, input_shape, [*torso, *hidden_layers(settings), Dense(outputs, name="output"), *head])


class SideBySide(keras.Model):
    """Runs several models on the same input, and returns a list of their outputs."""

    def __init__(self, *members: keras.Model) -> None:
        super().__init__()
        self.members = list(members)
        self.built = True

    def call(self, x: Any, training: bool = False) -> list[Any]:
        return [member(x, training=training) for member in self.members]


class FormulaLayer(keras.layers.Layer):
    """A Keras layer that runs a formula from `coachlite.policy`, so training and acting share the code."""

    def __init__(self, function: Callable[..., Any], *, name: str | None = None, **options: Any) -> None:
        """`options` are passed to `function` as keyword arguments."""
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
    """Splits a model into its first layers, which need TensorFlow, and the rest, which NumPy can run.

    Each of the NumPy layers is returned in a pair with the result of `describe`.
    """
    layers, described = in_order(model), []
    while layers and not _stays_with_torso(layers) and (description := describe(layers[-1])):
        described.append((layers.pop(), description))
    return layers, described[::-1]


def _stays_with_torso(layers: list[keras.Layer]) -> bool:
    """Returns whether the last layer is a large dense layer that directly follows a TensorFlow torso.

    Such a layer is faster in TensorFlow, which uses more threads and does not have to copy the weights.
    """
    *earlier, last = layers
    is_large = type(last) is Dense and last.count_params() >= _WEIGHTS_FOR_TENSORFLOW
    return is_large and bool(earlier) and not describe(earlier[-1])


def in_order(layer: keras.Layer) -> list[keras.Layer]:
    if type(layer) is not keras.Sequential:
        return [layer]
    return [leaf for inner in layer.layers for leaf in in_order(inner)]


def describe(layer: keras.Layer) -> Layer | None:
    """Returns the layer as plain data for the NumPy forward pass, or None if NumPy cannot run the layer."""
    if isinstance(layer, FormulaLayer):
        return layer.describe()
    # Types are compared exactly, because a subclass may compute something else.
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
