"""Compiling a function of named arrays, so that calling it costs as little as it can."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


def direct_call(concrete: Any) -> Callable[..., Any]:
    """The public call matches its arguments against the signature each time, in Python.

    It serves only where TensorFlow no longer has the private one, in the form that is known here.
    """
    flat = getattr(concrete, "_call_flat", None)
    if flat is None or list(inspect.signature(flat).parameters) != ["tensor_inputs", "captured_inputs"]:
        return concrete
    return lambda *tensors: flat(list(tensors), concrete.captured_inputs)


class Compiled:
    """Traced once, for arrays like `examples`.

    Handing TensorFlow a tensor costs as much as a small network's update, so arrays of one dtype
    cross together in one buffer, and are taken apart again inside the graph.
    """

    def __init__(
        self, function: Callable[[dict[str, tf.Tensor]], Any], examples: dict[str, np.ndarray], mode: str
    ) -> None:
        by_dtype: dict[np.dtype[Any], list[str]] = {}
        for name, array in examples.items():
            by_dtype.setdefault(array.dtype, []).append(name)
        self._groups = list(by_dtype.values())
        shapes = {name: array.shape for name, array in examples.items()}
        sizes = [[examples[name].size for name in names] for names in self._groups]

        def on_buffers(*buffers: tf.Tensor) -> Any:
            tensors = {}
            for names, buffer, group_sizes in zip(self._groups, buffers, sizes, strict=True):
                for name, part in zip(names, tf.split(buffer, group_sizes), strict=True):
                    tensors[name] = tf.reshape(part, shapes[name])
            return function(tensors)

        self._call = on_buffers
        if mode != "eager":
            traced = tf.function(on_buffers, jit_compile=mode == "xla", autograph=False)
            self._call = direct_call(traced.get_concrete_function(*self._buffers(examples)))

    def _buffers(self, arrays: dict[str, np.ndarray]) -> list[tf.Tensor]:
        return [
            tf.constant(np.concatenate([arrays[name] for name in names], axis=None)) for names in self._groups
        ]

    def __call__(self, arrays: dict[str, np.ndarray]) -> Any:
        return self._call(*self._buffers(arrays))
