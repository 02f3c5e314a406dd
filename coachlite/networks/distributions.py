"""Action distributions in TensorFlow, and the layers that output their log standard deviations."""

import math
from collections.abc import Callable
from typing import Any, Self

import keras
import tensorflow as tf

from coachlite.networks.dense import FormulaLayer
from coachlite.objectives.distributional import distribution_of
from coachlite.objectives.temporal_difference import masked, value_of
from coachlite.policy import formulas

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """Independent categorical choices. Choice i has `sizes[i]` options, and the logits are concatenated."""

    def __init__(self, logits: tf.Tensor, sizes: list[int], mask: tf.Tensor | None = None) -> None:
        self.log_probabilities = [
            tf.nn.log_softmax(part) for part in tf.split(masked(logits, mask), sizes, -1)
        ]

    def log_probability(self, action: tf.Tensor) -> tf.Tensor:
        choices = tf.unstack(tf.reshape(action, [-1, len(self.log_probabilities)]), axis=1)
        return tf.add_n([value_of(*pair) for pair in zip(self.log_probabilities, choices, strict=True)])

    def entropy(self) -> tf.Tensor:
        return -tf.add_n([tf.reduce_sum(tf.exp(part) * part, -1) for part in self.log_probabilities])

    def kl(self, other: Self) -> tf.Tensor:
        """Returns KL(self || other)."""
        pairs = zip(self.log_probabilities, other.log_probabilities, strict=True)
        return tf.add_n([tf.reduce_sum(tf.exp(own) * (own - others), -1) for own, others in pairs])


class DiagonalGaussian:
    def __init__(self, mean: tf.Tensor, log_std: tf.Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def log_probability(self, action: tf.Tensor) -> tf.Tensor:
        deviations = (action - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum(0.5 * tf.square(deviations) + self.log_std + _HALF_LOG_TWO_PI, -1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.log_std + 0.5 + _HALF_LOG_TWO_PI, -1)

    def kl(self, other: Self) -> tf.Tensor:
        """Returns KL(self || other)."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * tf.exp(-other.log_std)
        return tf.reduce_sum(0.5 * (tf.exp(2 * log_ratio) + tf.square(shift) - 1) - log_ratio, -1)

    def over_means(self, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        return function(self.mean)


class Hybrid:
    """Discrete choices, and continuous values whose mean depends on the choices. See `HybridAction`.

    The continuous values have the same standard deviations whichever choice is made. Otherwise an entropy
    bonus would favour choices that ignore the continuous values, since those could be very noisy at no cost.
    """

    def __init__(
        self, outputs: tf.Tensor, sizes: list[int], values: int, mask: tf.Tensor | None = None
    ) -> None:
        by_choice = tf.reshape(outputs[:, :-values], [-1, sum(sizes), 1 + values])
        self.choices = Categorical(by_choice[..., 0], sizes, mask)
        # For each discrete part of the action, the continuous means as [batch, choice, continuous dimension].
        self.means = tf.split(by_choice[..., 1:], sizes, 1)
        self.log_std = outputs[:, -values:]

    def log_probability(self, action: tf.Tensor) -> tf.Tensor:
        count = len(self.means)
        chosen = tf.cast(action[:, :count], tf.int32)
        picked = [distribution_of(means, chosen[:, n]) for n, means in enumerate(self.means)]
        gaussian = DiagonalGaussian(tf.add_n(picked) / count, self.log_std)
        return self.choices.log_probability(chosen) + gaussian.log_probability(action[:, count:])

    def entropy(self) -> tf.Tensor:
        return self.choices.entropy() + DiagonalGaussian(None, self.log_std).entropy()

    def kl(self, other: Self) -> tf.Tensor:
        """Returns KL(self || other)."""
        # The difference between the two distributions' continuous means depends on the discrete choices.
        # `shift` is the expectation of that difference over the choices, and `variance` is its variance.
        shift = variance = tf.zeros_like(self.log_std)
        for log_probability, own, others in zip(
            self.choices.log_probabilities, self.means, other.means, strict=True
        ):
            chance, distance = tf.exp(log_probability)[..., None], (own - others) / len(self.means)
            expected = tf.reduce_sum(chance * distance, 1)
            shift += expected
            variance += tf.reduce_sum(chance * tf.square(distance - expected[:, None]), 1)
        gaussians = DiagonalGaussian(shift, self.log_std).kl(DiagonalGaussian(0.0, other.log_std))
        return (
            self.choices.kl(other.choices)
            + gaussians
            + 0.5 * tf.reduce_sum(variance * tf.exp(-2 * other.log_std), -1)
        )

    def over_means(self, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Averages `function(means)` over the discrete choices, weighted by their probabilities.

        No gradient flows into the probabilities.
        """
        pairs = zip(self.choices.log_probabilities, self.means, strict=True)
        terms = [tf.reduce_sum(tf.stop_gradient(tf.exp(logs)) * function(means), -1) for logs, means in pairs]
        return tf.add_n(terms) / len(terms)


Distribution = Categorical | DiagonalGaussian | Hybrid


def squashed_sample(*, mean: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a reparameterised tanh-Gaussian sample and its log density (Haarnoja et al., 2018)."""
    unsquashed = mean + tf.exp(log_std) * noise
    # This is log(1 - tanh(x) ** 2), in a numerically stable form. See the paper's appendix C.
    log_slope = 2 * (math.log(2) - unsquashed - tf.nn.softplus(-2 * unsquashed))
    log_density = -0.5 * tf.square(noise) - log_std - _HALF_LOG_TWO_PI - log_slope
    return tf.tanh(unsquashed), tf.reduce_sum(log_density, -1)


class SharedLogStd(FormulaLayer):
    def __init__(self, initial: float, *, size: int | None = None, name: str | None = None) -> None:
        """`size` is the number of log standard deviations. The default is one for each input."""
        super().__init__(formulas.shared_log_std, name=name)
        self.initial, self.size = initial, size

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.add_weight(
            name="value",
            shape=(self.size or input_shape[-1],),
            initializer=keras.initializers.Constant(self.initial),
        )


class BoundLogStd(FormulaLayer):
    def __init__(self, size: int | None = None) -> None:
        options: dict[str, Any] = {"size": size} if size else {}
        super().__init__(formulas.bound_log_std, **options)
