"""The targets of Dosovitskiy and Koltun (2017), "Learning to act by predicting the future"."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf


def future_target(
    *, change: tf.Tensor, steps_missing: tf.Tensor, next_prediction: tf.Tensor, offsets: Sequence[int]
) -> tf.Tensor:
    """The observed change plus, where the record was cut short, the change predicted for the missing steps.

    That prediction is linear between the offsets, and 0 for no steps. `change` and `next_prediction` are
    [batch, offset, measurement], and `steps_missing` is [batch, offset].
    """
    known = np.array([0, *offsets], np.float32)
    # Nothing discounts, so predictions that feed on themselves could grow without end. They are held to
    # the paces that the batch shows.
    pace = change / (known[1:] - steps_missing)[..., None]
    lowest, highest = (known[1:, None] * bound(pace, [0, 1]) for bound in (tf.reduce_min, tf.reduce_max))
    next_prediction = tf.minimum(tf.maximum(next_prediction, lowest), highest)
    # The share of each stretch between two offsets that the missing steps cover.
    covered = tf.clip_by_value((steps_missing[..., None] - known[:-1]) / np.diff(known), 0, 1)
    stretches = next_prediction - tf.pad(next_prediction[:, :-1], [[0, 0], [1, 0], [0, 0]])
    return tf.stop_gradient(change + covered @ stretches)
