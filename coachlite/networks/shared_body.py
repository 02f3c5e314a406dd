"""An actor and a critic on one body, with or without a memory."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from coachlite.config.settings import PositiveCount
from coachlite.networks.dense import NetworkSettings, orthogonal
from coachlite.networks.layers import FormulaLayer


class RecurrentNetworkSettings(NetworkSettings):
    """The shape of the actor and the critic. With a torso or a memory, they share all but their outputs."""

    recurrent: bool = False
    """Put an LSTM after the hidden layers, so that the policy remembers its episode."""
    recurrent_size: PositiveCount = 64
    """The LSTM's units."""
    sequence_steps: PositiveCount = 16
    """Steps through which the LSTM's gradient flows back. The memory itself lasts the whole episode."""


class SharedBody(keras.Model):
    def __init__(self, body: keras.Model, actor: keras.Model, critic: keras.Model) -> None:
        super().__init__()
        self.body, self.actor, self.critic = body, actor, critic
        self.built = True

    def call(self, x: Any, training: bool = False) -> list[Any]:
        features = self.body(x, training=training)
        return [self.actor(features), self.critic(features)]


class LSTMStep(FormulaLayer):
    """From features beside the state to the next state, which is the output beside the cell.

    Hochreiter and Schmidhuber (1997), with the forget gate of Gers et al. (2000), which starts open.
    """

    def __init__(self, features: int, units: int) -> None:
        super().__init__(name="lstm")
        self.units = units
        self.add_weight(name="kernel", shape=(features + units, 4 * units), initializer=orthogonal(1.0))
        self.add_weight(
            name="bias",
            shape=(4 * units,),
            initializer=lambda shape, dtype=None: np.repeat([0.0, 1.0, 0.0, 0.0], units),
        )
        self.built = True

    def formula(self, xp: Any, x: Any, *weights: Any) -> Any:
        n = self.units
        sums, cell = x[:, :-n] @ weights[0] + weights[1], x[:, -n:]
        gates = 0.5 + 0.5 * xp.tanh(0.5 * sums[:, : 3 * n])  # the sigmoid
        write, forget, read = gates[:, :n], gates[:, n : 2 * n], gates[:, 2 * n :]
        cell = forget * cell + write * xp.tanh(sums[:, 3 * n :])
        return xp.concatenate([read * xp.tanh(cell), cell], axis=-1)


class RecurrentBody(keras.Model):
    def __init__(self, body: keras.Model, lstm: LSTMStep, actor: keras.Model, critic: keras.Model) -> None:
        super().__init__()
        self.body, self.lstm, self.actor, self.critic = body, lstm, actor, critic
        self.built = True

    def call(self, inputs: tuple[Any, Any, Any], training: bool = False) -> list[Any]:
        """The actor's outputs, the value, and the state after each step.

        `remembers` is [time, sequence], with 0 where an episode begins. `observation` and the results have
        those two axes flattened, and `state` has a row for each sequence.
        """
        observation, state, remembers = inputs
        features = self.body(observation, training=training)
        features = tf.reshape(features, [remembers.shape[0], -1, features.shape[-1]])

        def step(state: tf.Tensor, now: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            return tf.reshape(self.lstm(tf.concat([now[0], state * now[1][:, None]], -1)), tf.shape(state))

        if remembers.shape[0] == 1:
            states = step(state, (features[0], remembers[0]))
        else:
            states = tf.reshape(tf.scan(step, (features, remembers), state), [-1, 2 * self.lstm.units])
        output = states[:, : self.lstm.units]
        return [self.actor(output), self.critic(output), states]
