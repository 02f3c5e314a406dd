"""Environments whose observations are images, or hide something."""

import gymnasium
import keras
import numpy as np
from gymnasium import spaces


class Lamp(gymnasium.Env):
    """A lamp is lit on the left or the right, and its side pays. With `mixed`, a switch may swap them."""

    def __init__(self, shape=(36, 36), continuous=False, mixed=False):
        self.shape, self.continuous, self.mixed = tuple(shape), continuous, mixed
        image = spaces.Box(0, 255, self.shape, np.uint8)
        self.observation_space = spaces.Dict(camera=image, switch=spaces.Discrete(2)) if mixed else image
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def _observe(self):
        self.side, switch = self.np_random.integers(2, size=2)
        image = self.np_random.integers(0, 20, self.shape, np.uint8)
        image[:, 18:] += np.uint8(200 * self.side)
        image[:, :18] += np.uint8(200 * (1 - self.side))
        if not self.mixed:
            return image
        self.side ^= switch
        return {"camera": image, "switch": switch}

    def step(self, action):
        reward = float((action[0] > 0 if self.continuous else action) == self.side)
        self.steps += 1
        return self._observe(), reward, False, self.steps == 10, {}


class Recall(gymnasium.Env):
    """The first observation says which action pays three steps later."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.integers(2), 0
        self.length = self.np_random.integers(3, 5)
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == self.length
        is_asked = self.steps == self.length - 1
        return np.array([0, is_asked], np.float32), float(is_over and action == self.cue), is_over, False, {}


def pooled():
    return keras.Sequential([keras.layers.AveragePooling2D(9), keras.layers.Conv2D(2, 2, activation="tanh")])


class Fused(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.pool, self.mix = keras.layers.AveragePooling2D(18), keras.layers.Dense(8, activation="tanh")

    def build(self, shapes):
        self.mix.build((None, 6))

    def call(self, parts):
        camera = keras.ops.reshape(self.pool(parts["camera"]), (-1, 4))
        return self.mix(keras.ops.concatenate([camera, parts["switch"]], -1))
