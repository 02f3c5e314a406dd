"""Adam (Kingma and Ba, 2015), with the weight decay of AdamW (Loshchilov and Hutter, 2019).

The optimiser works on a single flat variable that holds all of a network's weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.networks.network import Parameters

Signals = dict[str, tf.Tensor]

# A loss can stop training early by returning a signal of this name with the value True. That skips the
# current update, and all the remaining updates in the same call of `Updater.learn`.
STOP = "stop"


class Adam:
    def __init__(
        self,
        parameters: Parameters,
        *,
        max_gradient_norm: float | None = None,
        epsilon: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        self.parameters = parameters
        self.max_gradient_norm = max_gradient_norm
        self.epsilon = epsilon
        self.betas = betas
        self.weight_decay = weight_decay
        self.steps = tf.Variable(np.int64(0))
        self.mean, self.square = (tf.Variable(np.zeros(parameters.flat.shape, np.float32)) for _ in range(2))

    def minimize(
        self,
        loss: Callable[[], tuple[tf.Tensor, Signals]],
        learning_rate: tf.Tensor,
        *,
        log_norm: bool = False,
    ) -> Signals:
        """Takes one gradient step, and returns the signals. `loss()` must return (loss, signals).

        With `log_norm`, the signals also include `gradient_norm`, measured before clipping.
        """
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(self.parameters.flat)
            value, signals = loss()
        gradient = tape.gradient(value, self.parameters.flat)
        if STOP in signals:
            tf.cond(signals[STOP], lambda: None, lambda: self.apply(gradient, learning_rate))
        else:
            self.apply(gradient, learning_rate)
        return signals | {"gradient_norm": _norm(gradient)} if log_norm else signals

    def apply(self, gradient: tf.Tensor, learning_rate: tf.Tensor) -> None:
        """Takes one Adam step. `learning_rate` is a scalar, or a vector with a rate for each weight."""
        flat, learning_rate = self.parameters.flat, tf.cast(learning_rate, tf.float32)
        if self.weight_decay:
            is_kernel = self.parameters.mask(lambda name, shape: len(shape) > 1)
            flat.assign_sub(learning_rate * (self.weight_decay * is_kernel) * flat)
        if self.max_gradient_norm is not None:
            gradient *= tf.minimum(1.0, self.max_gradient_norm / (_norm(gradient) + 1e-6))
        beta_1, beta_2 = self.betas
        steps = tf.cast(self.steps.assign_add(1), tf.float32)
        if learning_rate.shape.num_elements() != 1:
            mean = self.mean.assign(beta_1 * self.mean + (1 - beta_1) * gradient) / (1 - beta_1**steps)
            square = self.square.assign(beta_2 * self.square + (1 - beta_2) * tf.square(gradient))
            flat.assign_sub(learning_rate * mean / (tf.sqrt(square / (1 - beta_2**steps)) + self.epsilon))
            return
        # This fused op makes one pass over the weights. Without XLA, separate ops as above would make ten.
        tf.raw_ops.ResourceApplyAdam(
            var=flat.handle,
            m=self.mean.handle,
            v=self.square.handle,
            beta1_power=beta_1**steps,
            beta2_power=beta_2**steps,
            lr=tf.reshape(learning_rate, []),
            beta1=beta_1,
            beta2=beta_2,
            # The op adds epsilon before the bias correction. This factor makes it match the paper's formula.
            epsilon=self.epsilon * tf.sqrt(1 - beta_2**steps),
            grad=gradient,
        )

    def get_state(self) -> dict[str, Any]:
        split = self.parameters.split
        return {
            "steps": int(self.steps),
            "mean": split(self.mean.numpy()),
            "square": split(self.square.numpy()),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.steps.assign(state["steps"])
        self.mean.assign(self.parameters.join(state["mean"]))
        self.square.assign(self.parameters.join(state["square"]))


def _norm(gradient: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(2 * tf.nn.l2_loss(gradient))  # one pass over the data, while `tf.norm` makes two
