"""Compiling a function of named arrays, so that calling it costs as little as it can."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.networks.backend import deterministic, keras_defaults, xla_refuses

log = logging.getLogger(__name__)


def direct_call(concrete: Any) -> Callable[..., Any]:
    """Calls a concrete function by TensorFlow's private path, which skips the matching of its arguments.

    If this version of TensorFlow lacks that path, the slower public call is used.
    """
    flat = getattr(concrete, "_call_flat", None)
    if flat is None or list(inspect.signature(flat).parameters) != ["tensor_inputs", "captured_inputs"]:
        return concrete
    return lambda *tensors: flat(list(tensors), concrete.captured_inputs)


def _traced(function: Callable[..., Any], examples: list[tf.Tensor], by_xla: bool) -> Callable[..., Any]:
    trace = tf.function(function, jit_compile=by_xla, autograph=False).get_concrete_function
    concrete = deterministic(trace)(*examples)
    if by_xla and xla_refuses(concrete.graph):
        log.info("On a GPU, XLA cannot train max pooling deterministically, so this run uses a plain graph.")
        return _traced(function, examples, by_xla=False)
    return direct_call(concrete)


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

        @keras_defaults()
        def on_buffers(*buffers: tf.Tensor) -> Any:
            tensors = {}
            for names, buffer, group_sizes in zip(self._groups, buffers, sizes, strict=True):
                for name, part in zip(names, tf.split(buffer, group_sizes), strict=True):
                    tensors[name] = tf.reshape(part, shapes[name])
            return function(tensors)

        call = on_buffers if mode == "eager" else _traced(on_buffers, self._buffers(examples), mode == "xla")
        self._call = deterministic(call)

    def _buffers(self, arrays: dict[str, np.ndarray]) -> list[tf.Tensor]:
        return [
            tf.constant(np.concatenate([arrays[name] for name in names], axis=None)) for names in self._groups
        ]

    def __call__(self, arrays: dict[str, np.ndarray]) -> Any:
        return self._call(*self._buffers(arrays))
