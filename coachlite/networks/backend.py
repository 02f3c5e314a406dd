"""Configures TensorFlow's threads, device, determinism and precision, and compiles functions."""

import contextlib
import functools
import inspect
import logging
import os
import platform
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from coachlite.config.sections import Command, ComputeSettings, LearnerSettings
from coachlite.errors import PresetError
from coachlite.networks.size import wants_gpu

log = logging.getLogger(__name__)

# On a CPU without AVX-512, oneDNN convolves a batch of one row a hundred times more slowly than usual, so
# `on_two_rows_or_more` duplicates the row. Set this variable to force the duplication on or off. With None,
# it depends on the CPU.
_pads: ContextVar[bool | None] = ContextVar("pads", default=None)


def start_tensorflow(command: Command, compute: ComputeSettings, learner: LearnerSettings) -> int:
    """Sets the threads and the device, unless TensorFlow has already started.

    Returns the number of threads, or 0 if TensorFlow's own default applies.
    """
    if not command.configures_tensorflow:
        return 0
    gpu = chosen_gpu(compute, learner, command.slot)
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(compute.threads or 1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    try:
        tf.config.set_visible_devices([gpu] if gpu else [], "GPU")
        if gpu:
            tf.config.experimental.set_memory_growth(gpu, True)  # runs of several seeds may share the GPU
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
    """Returns `CPU`, or a GPU's name such as `GPU:1`."""
    gpus = tf.config.get_visible_devices("GPU")
    return gpus[0].name.removeprefix("/physical_device:") if gpus else "CPU"


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def deterministic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that on a GPU it runs deterministically and in full float32, as on a CPU.

    TensorFlow's switches for this affect the whole process, so they are set only during each call.
    """
    return _deterministic_ops()(function) if has_gpu() else function


@contextlib.contextmanager
def _deterministic_ops() -> Iterator[None]:
    from tensorflow.python.framework import config  # the public API can switch determinism on, but not off

    switches = tf.config.experimental
    with contextlib.ExitStack() as undo:
        # Turn off TensorFloat-32. With its 10-bit mantissa, the action probabilities in an update would
        # differ from those that NumPy computed when acting.
        undo.callback(switches.enable_tensor_float_32_execution, switches.tensor_float_32_execution_enabled())
        switches.enable_tensor_float_32_execution(False)
        if not config.is_op_determinism_enabled():
            undo.callback(config.disable_op_determinism)
            switches.enable_op_determinism()
        yield


def xla_refuses(graph: tf.Graph) -> bool:
    """Returns whether `graph` trains max pooling on a GPU, which XLA cannot do deterministically."""
    if not has_gpu():
        return False
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return any(node.op.startswith("MaxPool") and "Grad" in node.op for body in bodies for node in body)


# The dtype policy must be listed before floatx. Keras derives the policy from floatx on the first read, so
# changing floatx first would lose the user's policy.
_KERAS_DEFAULTS = (
    (keras.config.dtype_policy, keras.config.set_dtype_policy, "float32"),
    (keras.config.floatx, keras.config.set_floatx, "float32"),
    (keras.config.epsilon, keras.config.set_epsilon, 1e-7),
    (keras.config.image_data_format, keras.config.set_image_data_format, "channels_last"),
)


@contextlib.contextmanager
def keras_defaults() -> Iterator[None]:
    """Restores Keras's default settings inside the block, whatever a user's `keras.json` or code has set."""
    with contextlib.ExitStack() as undo:
        for read, write, default in _KERAS_DEFAULTS:
            undo.callback(write, read())
            write(default)
        yield


_is_reduced = ContextVar("is_reduced", default=False)


@contextlib.contextmanager
def products_in(precision: str) -> Iterator[None]:
    """Runs large matrix products in `precision` inside the block. All other operations stay in float32."""
    token = _is_reduced.set(precision == "bfloat16")
    try:
        yield
    finally:
        _is_reduced.reset(token)


def is_reduced() -> bool:
    return _is_reduced.get()


def in_bfloat16(product: Callable[..., tf.Tensor], x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.cast(product(tf.cast(x, tf.bfloat16), tf.cast(kernel, tf.bfloat16)), tf.float32)


def direct_call(concrete: Any) -> Callable[..., Any]:
    """Returns a faster way to call a concrete function, which skips TensorFlow's argument matching.

    That relies on a private method. If this version of TensorFlow lacks the method, `concrete` is returned.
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
    """A function that is traced once, for arrays with the shapes and dtypes of `examples`.

    Passing one tensor to TensorFlow takes as long as a small network's update. So all arrays of the same
    dtype are passed in one buffer, which the graph splits again.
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


@contextlib.contextmanager
def padding_single_rows(is_on: bool) -> Iterator[None]:
    """Within the `with` block, `is_on` decides whether `on_two_rows_or_more` duplicates a batch of one row.

    Normally this machine's CPU decides that, but an exported graph must run well on any CPU.
    """
    token = _pads.set(is_on)
    try:
        yield
    finally:
        _pads.reset(token)


def on_two_rows_or_more(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Returns `function(x)` for a 2-D `x`. A single row is duplicated first on CPUs where that is faster."""
    pads = _pads.get()
    if x.shape[0] not in (None, 1) or not (is_slow_on_one_row() if pads is None else pads):
        return function(x)
    rows = x.shape[0] or tf.shape(x)[0]
    # A batch of unknown size is tiled twice if it has one row. Otherwise it is tiled once, which is free.
    copies = 2 if x.shape[0] else 1 + tf.cast(tf.equal(rows, 1), tf.int32)
    return function(tf.ensure_shape(tf.tile(x, [copies, 1]), [None, x.shape[1]]))[:rows]


@functools.cache
def is_slow_on_one_row() -> bool:
    return platform.machine() == "x86_64" and _uses_onednn() and not _may_use_avx512()


def _uses_onednn() -> bool:
    try:
        # TensorFlow has no public way to ask whether oneDNN is on. TF_ENABLE_ONEDNN_OPTS is no guide, since
        # it may have changed after TensorFlow was imported.
        from tensorflow.python.util._pywrap_util_port import IsMklEnabled
    except ImportError:
        return True
    return bool(IsMklEnabled())


def _may_use_avx512() -> bool:
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    if limit.upper().startswith(("SSE", "AVX2")) or limit.upper() == "AVX":
        return False
    try:
        return "avx512bw" in Path("/proc/cpuinfo").read_text("utf-8")
    except OSError:
        return False
