"""Keeps convolutions off oneDNN's reference kernel, which is a hundred times slower than its others.

Without AVX-512, oneDNN's usual kernel does not accept a batch of one, and its other fast kernels do not
accept TensorFlow's array layout. So a batch of one is run as two equal rows.
"""

import contextlib
import functools
import os
import platform
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

import tensorflow as tf

_pads: ContextVar[bool | None] = ContextVar("pads", default=None)


@contextlib.contextmanager
def padding(is_on: bool) -> Iterator[None]:
    """Turns the second row on or off, for an exported graph, which may run on any processor."""
    token = _pads.set(is_on)
    try:
        yield
    finally:
        _pads.reset(token)


def on_two_rows_or_more(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """`function(x)`, for [batch, values] in and out."""
    pads = _pads.get()
    if x.shape[0] not in (None, 1) or not (is_slow_on_one_row() if pads is None else pads):
        return function(x)
    rows = x.shape[0] or tf.shape(x)[0]
    copies = 2 if x.shape[0] else 1 + tf.cast(tf.equal(rows, 1), tf.int32)  # tiling once costs nothing
    return function(tf.ensure_shape(tf.tile(x, [copies, 1]), [None, x.shape[1]]))[:rows]


@functools.cache
def is_slow_on_one_row() -> bool:
    return platform.machine() == "x86_64" and _uses_onednn() and not _may_use_avx512()


def _uses_onednn() -> bool:
    try:
        # There is no public way to ask, and the variable that decided it may have changed since.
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
