"""The filters of images, in the graph. They round where OpenCV rounds, and so give the same bytes."""

import math

import numpy as np
import tensorflow as tf

from coachlite.config.env import CropSettings, FilterSettings

_GREY_WEIGHTS = np.array([9798, 19235, 3735]) / 2**15  # BT.601 in fixed point, so float32 sums are exact
_LEAST_OVERLAP = 1e-3


def filtered_image(image: tf.Tensor, settings: FilterSettings) -> tf.Tensor:
    """From whole numbers as float32, with or without channels, to [batch, height, width, channels]."""
    crop, (_, height, width, *channels) = settings.crop or CropSettings(), image.shape
    image = tf.reshape(image, [-1, height, width, math.prod(channels)])
    image = image[:, crop.top : height - crop.bottom, crop.left : width - crop.right]
    if settings.grey and channels in ([3], [4]):
        image = tf.floor(tf.reduce_sum(image[..., :3] * _GREY_WEIGHTS, -1, keepdims=True) + 0.5)
    return _shrunk(image, *settings.resize) if settings.resize else image


def _shrunk(image: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Each pixel is the mean of the area that it covers."""
    _, old_height, old_width, channels = image.shape
    if old_height % height or old_width % width:
        return tf.round(_averaged(_averaged(image, width, axis=2), height, axis=1))
    rows, columns = old_height // height, old_width // width
    sums = tf.reduce_sum(tf.reshape(image, [-1, height, rows, width, columns, channels]), [2, 4])
    means = sums * (1 / (rows * columns))
    rounds_halves_up = rows == columns == 2 and channels != 2
    return tf.floor(means + 0.5) if rounds_halves_up else tf.round(means)


def _averaged(image: tf.Tensor, length: int, *, axis: int) -> tf.Tensor:
    """Term by term, since a matrix product would add in an order of its own."""
    old_length = image.shape[axis]
    span = old_length / length
    start, total = span * np.arange(length), 0.0
    for offset in range(math.ceil(span) + 1):
        source = start.astype(int) + offset
        overlap = np.minimum(source + 1, start + span) - np.maximum(source, start)
        share = np.where(overlap > _LEAST_OVERLAP, overlap / span, 0).reshape(-1, *[1] * (3 - axis))
        total += tf.gather(image, np.minimum(source, old_length - 1), axis=axis) * share
    return total
