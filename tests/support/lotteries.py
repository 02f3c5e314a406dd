"""Environments whose return tells which episode was played, whatever the policy does."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv


class Lottery(gymnasium.Env):
    """The prize and the length are drawn at the reset.

    With `from_globals` they come from `numpy.random`, as does noise, of which each episode that this
    copy has played makes it draw more. A file `crash` makes it fail once, in an episode's fourth step.
    """

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, from_globals=False):
        self.from_globals, self.played = from_globals, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize = (np.random if self.from_globals else self.np_random).random()
        self.time, self.length, self.played = 0, 1 + int(6 * self.prize), self.played + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        np.random.random(self.played)
        if self.time == 4 and Path("crash").exists():
            Path("crash").unlink()
            raise ConnectionResetError("the simulator crashed")
        is_over = self.time == self.length
        return np.zeros(1, np.float32), self.prize * is_over, is_over, False, {}


class Lotteries(SyncVectorEnv):
    def __init__(self, num_envs, **settings):
        super().__init__([lambda: Lottery(**settings)] * num_envs)
