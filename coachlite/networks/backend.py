"""The process-wide settings of TensorFlow and Keras: threads, the device, determinism and precision."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from coachlite.config.sections import Command, ComputeSettings, LearnerSettings
from coachlite.errors import PresetError
from coachlite.networks.size import wants_gpu

log = logging.getLogger(__name__)


def start_tensorflow(command: Command, compute: ComputeSettings, learner: LearnerSettings) -> int:
    """Sets the threads and the device, unless TensorFlow is running already. Returns the threads, or 0."""
    if not command.configures_tensorflow:
        return 0
    gpu = chosen_gpu(compute, learner, command.slot)
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(compute.threads or 1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    try:
        tf.config.set_visible_devices([gpu] if gpu else [], "GPU")
        if gpu:
            tf.config.experimental.set_memory_growth(gpu, True)  # several seeds may share it
    except RuntimeError:
        if bool(gpu) != bool(tf.config.get_visible_devices("GPU")):
            log.warning("TensorFlow is running already, so compute.device cannot change its device.")
    return tf.config.threading.get_intra_op_parallelism_threads()


def chosen_gpu(
    compute: ComputeSettings, learner: LearnerSettings, slot: int = 0
) -> tf.config.PhysicalDevice | None:
    if not wants_gpu(compute, learner):
        return None
    gpus = tf.config.list_physical_devices("GPU")
    if compute.device == "gpu" and not gpus:
        raise PresetError(
            "The device is gpu, but TensorFlow sees none. It needs NVIDIA's driver and "
            '`pip install "tensorflow[and-cuda]"`. To run on the CPU, use --device cpu.'
        )
    return gpus[slot % len(gpus)] if gpus else None


def device_in_use() -> str:
    """`CPU`, or such as `GPU:1`."""
    gpus = tf.config.get_visible_devices("GPU")
    return gpus[0].name.removeprefix("/physical_device:") if gpus else "CPU"


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def deterministic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a GPU compute `function` as a CPU does: repeatably, and in full float32.

    TensorFlow's switches for that are process-wide, so they are set only while `function` traces or runs.
    """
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
    """On a GPU, XLA has no deterministic gradient of max pooling. A plain graph has one."""
    if not has_gpu():
        return False
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return any(node.op.startswith("MaxPool") and "Grad" in node.op for body in bodies for node in body)


# The dtype policy comes first, because Keras derives it from floatx when it is first read.
_KERAS_DEFAULTS = (
    (keras.config.dtype_policy, keras.config.set_dtype_policy, "float32"),
    (keras.config.floatx, keras.config.set_floatx, "float32"),
    (keras.config.epsilon, keras.config.set_epsilon, 1e-7),
    (keras.config.image_data_format, keras.config.set_image_data_format, "channels_last"),
)


@contextlib.contextmanager
def keras_defaults() -> Iterator[None]:
    """Overrides what a user's `keras.json` or program has set, while coachlite makes or calls its layers."""
    with contextlib.ExitStack() as undo:
        for read, write, default in _KERAS_DEFAULTS:
            undo.callback(write, read())
            write(default)
        yield


_is_reduced = ContextVar("is_reduced", default=False)


@contextlib.contextmanager
def products_in(precision: str) -> Iterator[None]:
    """Applies `compute.precision` to large matrix products. Everything around them stays in float32."""
    token = _is_reduced.set(precision == "bfloat16")
    try:
        yield
    finally:
        _is_reduced.reset(token)


def is_reduced() -> bool:
    return _is_reduced.get()


def in_bfloat16(product: Callable[..., tf.Tensor], x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.cast(product(tf.cast(x, tf.bfloat16), tf.cast(kernel, tf.bfloat16)), tf.float32)
