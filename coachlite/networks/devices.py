"""Where TensorFlow runs: its threads, and the CPU or a GPU."""

import contextlib
import logging

import tensorflow as tf

from coachlite.config.sections import TuningParameters
from coachlite.errors import PresetError
from coachlite.networks.size import wants_gpu

log = logging.getLogger(__name__)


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
    return tf.config.threading.get_intra_op_parallelism_threads()


def chosen_gpu(parameters: TuningParameters) -> tf.config.PhysicalDevice | None:
    if not wants_gpu(parameters):
        return None
    gpus = tf.config.list_physical_devices("GPU")
    if parameters.compute.device == "gpu" and not gpus:
        raise PresetError(
            "The device is gpu, but TensorFlow sees none. It needs NVIDIA's driver and "
            '`pip install "tensorflow[and-cuda]"`. To run on the CPU, use --device cpu.'
        )
    return gpus[parameters.slot % len(gpus)] if gpus else None


def device_in_use() -> str:
    """`CPU`, or such as `GPU:1`."""
    gpus = tf.config.get_visible_devices("GPU")
    return gpus[0].name.removeprefix("/physical_device:") if gpus else "CPU"
