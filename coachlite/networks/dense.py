"""The `network` section, and the stacks of dense layers that it describes."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import keras
import numpy as np

from coachlite.config.settings import AnyCase, PositiveCount, Settings


class NetworkSettings(Settings):
    """The shape of each of the agent's networks."""

    hidden: tuple[PositiveCount, ...] = (256, 256)
    """The widths of the hidden layers."""
    activation: Annotated[Literal["relu", "tanh", "elu", "silu"], AnyCase] = "relu"
    """The function after each hidden layer."""
    layer_norm: bool = False
    """Normalise each hidden layer before its activation."""


# Initial weights are drawn in NumPy, which is quicker than a first call into TensorFlow.
# `Agent` seeds the global stream around `build`.


def _orthogonal(gain: float) -> Any:
    def draw(shape: tuple[int, int], dtype: Any = None) -> np.ndarray:
        q, r = np.linalg.qr(np.random.standard_normal((max(shape), min(shape))))
        q *= np.sign(np.diag(r))
        return gain * (q if shape[0] >= shape[1] else q.T)

    return draw


class Dense(keras.layers.Dense):
    """Starts orthogonal with `gain` or, without one, uniform within 1 / sqrt(inputs), bias included."""

    def __init__(self, units: int, *, gain: float | None = None, **kwargs: Any) -> None:
        super().__init__(units, **kwargs)
        self.gain = gain

    def build(self, input_shape: tuple[int, ...]) -> None:
        if self.gain is None:
            bound = 1 / math.sqrt(input_shape[-1])
            self.kernel_initializer = self.bias_initializer = lambda shape, dtype=None: np.random.uniform(
                -bound, bound, shape
            )
        else:
            self.kernel_initializer = _orthogonal(self.gain)
        super().build(input_shape)


def hidden_layers(
    settings: NetworkSettings,
    *,
    gain: float | None = None,
    linear: Callable[[int, str], keras.Layer] | None = None,
) -> list[keras.Layer]:
    """`linear` makes a layer to stand in for each `Dense`, from its width and name."""
    layers: list[keras.Layer] = []
    for depth, width in enumerate(settings.hidden, 1):
        name = f"hidden_{depth}"
        layers.append(linear(width, name) if linear else Dense(width, gain=gain, name=name))
        if settings.layer_norm:
            layers.append(keras.layers.LayerNormalization(epsilon=1e-5, name=f"norm_{depth}"))
        layers.append(keras.layers.Activation(settings.activation))
    return layers


def stack(name: str, input_shape: tuple[int, ...], layers: list[keras.Layer]) -> keras.Sequential:
    return keras.Sequential([keras.Input(input_shape), *layers], name=name)


def mlp(
    name: str, settings: NetworkSettings, input_shape: tuple[int, ...], outputs: int, *head: keras.Layer
) -> keras.Sequential:
    """The hidden layers, a linear layer of `outputs` units, and then any `head`."""
    return stack(name, input_shape, [*hidden_layers(settings), Dense(outputs, name="output"), *head])


class SideBySide(keras.Model):
    """Several models that get the same input and share an optimiser. It returns a list of their outputs."""

    def __init__(self, *members: keras.Model) -> None:
        super().__init__()
        self.members = list(members)
        self.built = True

    def call(self, x: Any, training: bool = False) -> list[Any]:
        return [member(x, training=training) for member in self.members]
