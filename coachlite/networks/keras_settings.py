"""Keras's global settings, which a user's `keras.json` or program may have changed."""

import contextlib
from collections.abc import Iterator

from keras import config

_DEFAULTS = (
    (config.dtype_policy, config.set_dtype_policy, "float32"),  # first, since reading it fixes it by floatx
    (config.floatx, config.set_floatx, "float32"),
    (config.epsilon, config.set_epsilon, 1e-7),
    (config.image_data_format, config.set_image_data_format, "channels_last"),
)


@contextlib.contextmanager
def keras_defaults() -> Iterator[None]:
    """For making layers and calling them. The host's own models keep the host's settings."""
    with contextlib.ExitStack() as undo:
        for read, write, default in _DEFAULTS:
            undo.callback(write, read())
            write(default)
        yield
