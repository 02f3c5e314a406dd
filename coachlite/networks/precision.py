"""`compute.precision`: an update's large products in bfloat16, with everything around them in float32."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import tensorflow as tf

_is_reduced = ContextVar("is_reduced", default=False)


@contextlib.contextmanager
def products_in(precision: str) -> Iterator[None]:
    token = _is_reduced.set(precision == "bfloat16")
    try:
        yield
    finally:
        _is_reduced.reset(token)


def is_reduced() -> bool:
    return _is_reduced.get()


def in_bfloat16(product: Callable[..., tf.Tensor], x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.cast(product(tf.cast(x, tf.bfloat16), tf.cast(kernel, tf.bfloat16)), tf.float32)
