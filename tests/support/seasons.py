"""A long episode that is walked in order: heat in winter, and cool in summer."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

COOL, HEAT = 0, 1


class Year(gymnasium.Env):
    """It observes the share of the year that has passed, the outside temperature and its last action."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(2)

    def __init__(self, length=35_040, fails_at=None):
        self.length, self.fails_at = length, fails_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(0), {}

    def _observe(self, action):
        self.outside = -np.cos(2 * np.pi * self.time / self.length) + 0.1 * self.np_random.normal()
        return np.array([self.time / self.length, self.outside, action], np.float32)

    def step(self, action):
        if self.time == self.fails_at:
            raise RuntimeError("the boiler burst")
        reward = -float(action != (HEAT if self.outside < 0 else COOL))
        self.time += 1
        return self._observe(action), reward, False, self.time == self.length, {}


class Years(VectorEnv):
    """`Year` on arrays, with one clock for all copies."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = Year.observation_space, Year.action_space

    def __init__(self, num_envs, length=35_040, fails_at=None):
        self.num_envs, self.length, self.fails_at = num_envs, length, fails_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(0), {}

    def _observe(self, actions):
        noise = 0.1 * self.np_random.normal(size=self.num_envs)
        self.outside = -np.cos(2 * np.pi * self.time / self.length) + noise
        return np.column_stack(np.broadcast_arrays(self.time / self.length, self.outside, actions))

    def step(self, actions):
        if self.time == self.fails_at:
            raise RuntimeError("the boilers burst")
        rewards = -1.0 * (actions != np.where(self.outside < 0, HEAT, COOL))
        self.time += 1
        observations, info, is_over = self._observe(actions), {}, self.time == self.length
        if is_over:
            info, (observations, _) = {"final_obs": observations}, self.reset()
        return observations, rewards, np.zeros(self.num_envs, bool), np.full(self.num_envs, is_over), info


class SavedYears(Years):
    def get_state(self):
        return {"time": self.time, "outside": self.outside}

    def set_state(self, state):
        vars(self).update(state)


def looped_years(num_envs, length):
    return SyncVectorEnv([lambda: Year(length)] * num_envs)
