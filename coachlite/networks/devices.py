"""Where TensorFlow runs: its threads, and the CPU or a GPU."""

import contextlib
import logging

import tensorflow as tf

from coachlite.config.sections import TuningParameters
from coachlite.errors import PresetError
from coachlite.networks.size import work_of

log = logging.getLogger(__name__)

# Multiplications in a forward pass. Below this, launching kernels is likely to cost more than a GPU saves.
_WORK_FOR_A_GPU = 100_000_000


def start_tensorflow(parameters: TuningParameters) -> int:
    """Sets the threads and the device, unless TensorFlow is running already. Returns the threads, or 0."""
    if not parameters.configures_tensorflow:
        return 0
    gpu = chosen_gpu(parameters)
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(parameters.compute.threads or 1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    try:
        tf.config.set_visible_devices([gpu] if gpu else [], "GPU")
        if gpu:
            tf.config.experimental.set_memory_growth(gpu, True)  # several seeds may share it
    except RuntimeError:
        if bool(gpu) != bool(tf.config.get_visible_devices("GPU")):
            log.warning("TensorFlow is running already, so compute.device cannot change its device.")
    if gpu and tf.config.get_visible_devices("GPU"):
        tf.config.experimental.enable_op_determinism()  # or sums would not repeat on resume
        log.info("Using %s", gpu.name)
    return tf.config.threading.get_intra_op_parallelism_threads()


def chosen_gpu(parameters: TuningParameters) -> tf.config.PhysicalDevice | None:
    device = parameters.compute.device
    if device == "cpu" or (device == "auto" and work_of(parameters) < _WORK_FOR_A_GPU):
        return None
    gpus = tf.config.list_physical_devices("GPU")
    if device == "gpu" and not gpus:
        raise PresetError(
            "The device is gpu, but TensorFlow sees none. It needs NVIDIA's driver and "
            '`pip install "tensorflow[and-cuda]"`. To run on the CPU, use --device cpu.'
        )
    return gpus[0] if gpus else None
