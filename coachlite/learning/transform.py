"""`agent.batch_transform`: the user's NumPy function, inside the training graph."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.environments.runner import failure
from coachlite.errors import RunError
from coachlite.learning.batch import Batch
from coachlite.system.np_function import np_function
from coachlite.system.seeds import derive_seed


class BatchTransform:
    def __init__(self, function: Callable[..., Any], seed: int) -> None:
        self.function = function
        self.seed = derive_seed(seed, "batch transform")
        self.error: RunError | None = None

    def __call__(self, batch: Batch, update: tf.Tensor) -> Batch:
        dtypes = {name: column.dtype for name, column in batch.items()}
        changed = np_function(self._apply, output_dtypes=dtypes)(dict(batch), update)
        # The function may add rows, as a mirror image does.
        return Batch({name: tf.ensure_shape(changed[name], [None, *batch[name].shape[1:]]) for name in batch})

    def _apply(self, batch: dict[str, np.ndarray], update: np.ndarray) -> dict[str, np.ndarray]:
        """An exception would be buried in TensorFlow's own, so it is kept for the learner to raise."""
        if self.error is None:
            try:
                changed = self.function(dict(batch), np.random.default_rng([self.seed, int(update)]))
                _check(changed, batch)
                return changed
            except Exception as error:
                self.error = RunError(
                    f"{failure('agent.batch_transform', error)}\nThe batch has {', '.join(batch)}."
                )
        return batch


def _check(changed: Any, batch: dict[str, np.ndarray]) -> None:
    if not isinstance(changed, dict) or set(changed) != set(batch):
        returned = ", ".join(changed) if isinstance(changed, dict) else type(changed).__name__
        raise ValueError(f"it must return a dict with the keys that it was given, not {returned}")
    rows = len(changed["observation"])
    for name, column in batch.items():
        if np.shape(changed[name]) != (rows, *column.shape[1:]):
            raise ValueError(
                f"it returned {name} of shape {np.shape(changed[name])}, not {(rows, *column.shape[1:])}"
            )


def errors_by_position(errors: tf.Tensor, position: tf.Tensor, batch_size: int) -> tf.Tensor:
    """From the rows that a transform returned to those that were sampled. One it dropped gets the mean."""
    highest = tf.math.unsorted_segment_max(errors, position, batch_size)
    return tf.where(highest >= 0, highest, tf.reduce_mean(errors))
