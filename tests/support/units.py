"""One task, in any units."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class InUnits(gymnasium.Env):
    """Bring the first entry to the second. Every action that any copy is given goes into `actions`."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    actions: ClassVar[list] = []

    def __init__(self, continuous=False, factors=1.0, shift=0.0, reward_factor=1.0):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3, start=-1)
        self.factors, self.shift, self.reward_factor = np.array(factors), np.array(shift), reward_factor

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(-2, 2, 3), 0
        return self._observation(), {}

    def _observation(self):
        return np.float32(self.state * self.factors + self.shift)

    def step(self, action):
        self.actions.append(np.ravel(action).item())
        self.state[0] += 0.5 * self.actions[-1]
        self.steps += 1
        distance = abs(self.state[0] - self.state[1])
        return self._observation(), -distance * self.reward_factor, distance > 6, self.steps == 10, {}


def unchanged(batch, rng):
    return batch
