"""Making a GPU compute as a CPU does: the same sums each time, in all of float32's bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def deterministic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Both switches hold for the whole process, so they are set only while `function` traces or runs."""
    return _switched()(function) if has_gpu() else function


@contextlib.contextmanager
def _switched() -> Iterator[None]:
    from tensorflow.python.framework import config  # the public API can switch determinism on, but not off

    switches = tf.config.experimental
    with contextlib.ExitStack() as undo:
        # TensorFloat-32 keeps 10 bits, so an update would not see the probabilities that NumPy acted on.
        undo.callback(switches.enable_tensor_float_32_execution, switches.tensor_float_32_execution_enabled())
        switches.enable_tensor_float_32_execution(False)
        if not config.is_op_determinism_enabled():
            undo.callback(config.disable_op_determinism)
            switches.enable_op_determinism()
        yield


def xla_refuses(graph: tf.Graph) -> bool:
    """It has no deterministic gradient of max pooling, which a plain graph has."""
    if not has_gpu():
        return False
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return any(node.op.startswith("MaxPool") and "Grad" in node.op for body in bodies for node in body)
