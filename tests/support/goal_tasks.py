"""Environments with goals or measurements, whose every transition can be checked."""

import gymnasium
import numpy as np
from gymnasium import spaces


def goal_space(achieved, desired=None):
    observation = spaces.Box(-np.inf, np.inf, (1,))
    return spaces.Dict(observation=observation, achieved_goal=achieved, desired_goal=desired or achieved)


class Counting(gymnasium.Env):
    """Achieves (copy, episode, step), and never its goal. Its copies' episodes last 3, 5, ... steps."""

    observation_space = goal_space(spaces.Box(-np.inf, np.inf, (3,)))
    action_space = spaces.Discrete(2)

    def __init__(self, index=0, falls=False):
        self.index, self.falls, self.episode = index, falls, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        return self.look(), {}

    def look(self):
        achieved = [self.index, self.episode, self.steps]
        return {"observation": [7], "achieved_goal": achieved, "desired_goal": [-1, -1, -1]}

    def step(self, action):
        self.steps += 1
        over = self.steps == 3 + 2 * self.index
        return self.look(), -1.0, over and self.falls, over and not self.falls, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class CountingToAnEnd(Counting):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)  # for one pair only


class ScaledInStep(Counting):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 100 * reward, *rest


class InOtherUnits(Counting):
    """`step` gives `excess` times the reward that `compute_reward` does."""

    def __init__(self, unit, excess, index=0):
        super().__init__(index)
        self.unit, self.excess = unit, excess

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.excess * self.unit * reward, *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.unit * super().compute_reward(achieved_goal, desired_goal, info)


class EndsUnannounced(Counting):
    """Reaches its goal at the third step, which ends the episode."""

    def look(self):
        return super().look() | {"desired_goal": [self.index, self.episode, 3]}

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, (self.steps == 3) - 1.0, self.steps == 3, False, {}

    def get_state(self):
        return self.episode, self.steps

    def set_state(self, state):
        self.episode, self.steps = state


class StaysAtItsGoal(EndsUnannounced):
    """Reaches its goal at the third step and goes on. Its time limit is reported as a termination."""

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, self.steps == 3 + 2 * self.index, False, {}


class NoReward(Counting):
    compute_reward = None


class RewardFromInfo(Counting):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["effort"]


class NotANumber(Counting):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.nan


class UnlikeGoals(Counting):
    observation_space = goal_space(spaces.Box(-9, 9, (3,)), spaces.MultiDiscrete([2, 2, 2], start=[-1] * 3))


class Shop(gymnasium.Env):
    """Action 0 gains a unit of the first measurement, and action 1 ten of the second. No reward tells."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.stock, self.steps = np.array([100.0, 0]), 0
        return np.zeros(1, np.float32), {"measurements": self.stock}

    def step(self, action):
        self.stock, self.steps = self.stock + [[1, 0], [0, 10]][action], self.steps + 1
        return np.zeros(1, np.float32), 0.0, False, self.steps == 6, {"measurements": self.stock}
