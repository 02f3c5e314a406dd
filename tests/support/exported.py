"""A user's environment, agents and layers that put an export to the test."""

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from probes import Spaced, box

import coachlite


class OddKeys(Spaced):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict({"Arm angle": box(1), "arm/angle": box(2), "höhe": box(3)})


class Curious(coachlite.DQNAgent):
    def choose_action(self, inputs, exploration):
        action, action_info = super().choose_action(inputs, exploration)
        return action, action_info | {"action_intrinsic_reward": np.ones(len(action))}


class Patient(coachlite.DQNAgent):
    def next_value(self, batch):
        return 1.01 * super().next_value(batch)


class Contrary(coachlite.DQNAgent):
    def choose_action(self, inputs, exploration):
        action, action_info = super().choose_action(inputs, exploration)
        return np.where(inputs.observation[:, 0] > 2, 1 - action, action), action_info


class OwnPrediction(coachlite.DQNAgent):
    def predict(self, inputs):
        return super().predict(inputs._replace(observation=-inputs.observation))


class CallsNumPy(keras.layers.Layer):
    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape)


class BeyondONNX(keras.layers.Layer):
    def call(self, x):
        return tf.math.bessel_i0e(x)
