"""Stacks of dense layers, as the preset's `network` section describes them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from coachlite.config.network import (
    LEAST_WIDTH_TO_REDUCE,
    NetworkSettings,
)
from coachlite.networks.backend import in_bfloat16, is_reduced


def of_critic(settings: NetworkSettings) -> NetworkSettings:
    hidden = getattr(settings, "critic_hidden", None)
    return settings if hidden is None else settings.model_copy(update={"hidden": hidden})


# Initial weights are drawn in NumPy, which is quicker than a first call into TensorFlow.
# `Agent` seeds the global stream around `build`.


def orthogonal(gain: float) -> Any:
    def draw(shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
        inputs, outputs = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(np.random.standard_normal((max(inputs, outputs), min(inputs, outputs))))
        q *= np.sign(np.diag(r))
        return gain * (q if inputs >= outputs else q.T).reshape(shape)

    return draw


def uniform(shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
    return np.random.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[:-1]))


class Dense(keras.layers.Dense):
    """With `gain`, the kernel starts orthogonal. Otherwise it and the bias are uniform in ±1/sqrt(inputs)."""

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
    """`linear(width, name)`, if given, makes each layer in place of `Dense`."""
    layers: list[keras.Layer] = []
    # An observation that never varies is standardised to 0, where a ReLU without a bias has no gradient.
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
    """Any `torso`, the hidden layers, a linear layer of `outputs` units, and then any `head`."""
    return stack(name, input_shape, [*torso, *hidden_layers(settings), Dense(outputs, name="output"), *head])


class SideBySide(keras.Model):
    """Several models that get the same input and share an optimiser. It returns a list of their outputs."""

    def __init__(self, *members: keras.Model) -> None:
        super().__init__()
        self.members = list(members)
        self.built = True

    def call(self, x: Any, training: bool = False) -> list[Any]:
        return [member(x, training=training) for member in self.members]
