"""Settings for a process that coachlite owns: what it prints, and how it allocates."""

import ctypes
import gc
import os
import sys
from typing import TextIO

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """Stops glibc from returning each update's buffers to the kernel, only to fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_TOP_PAD, 16 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def return_freed_memory() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def reserve_stdout() -> TextIO:
    """Returns the real standard output. All other prints, from C and children too, go to standard error."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return reserved


def prepare_for_libraries(*, verbose: bool) -> None:
    """Must come before NumPy and TensorFlow are imported. Children inherit the variables."""
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Unless this is set one way or the other, TensorFlow announces it before it reads its log level.
    # It changes how sums round, so it must not depend on `verbose`.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Acting multiplies small matrices, and idle BLAS threads would spin on TensorFlow's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing TensorFlow makes a million lasting objects. Looking for garbage among them is wasted time.
    gc.set_threshold(100_000)
