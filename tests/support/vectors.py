"""Vector environments, and the single ones that some are made of."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

POISON = 1e6
MODES = [mode.value for mode in AutoresetMode]


class Countdown(VectorEnv):
    """Copy i's episodes take i + 2 steps. Odd copies are truncated, and even ones terminate.

    An observation is the copy, its episode, its step and some noise. Action `step % 3` is forbidden.
    """

    single_observation_space, single_action_space = spaces.Box(0, np.inf, (4,)), spaces.Discrete(3)
    made, bonus = [], 0.0

    def __init__(self, num_envs, mode="NextStep", masks=None, fault=None):
        self.num_envs, self.masks, self.fault = num_envs, masks, fault
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.mode, self.copies = mode, np.arange(num_envs)
        self.made.append(num_envs)
        if masks == "method":
            self.action_masks = self._allowed

    def _allowed(self):
        return np.arange(3) != self.steps[:, None] % 3

    def _observe(self):
        info = {"action_mask": self._allowed()} if self.masks == "info" else {}
        observations = np.column_stack([self.copies, self.episodes, self.steps, self.noise])
        return observations, info | {"steps": self.steps.copy()}

    def _begin(self, which):
        self.steps[which], self.over[which] = 0, False
        self.episodes += which

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options and self.fault != "resets all":
            self._begin(options["reset_mask"])
        else:
            self.steps, self.episodes = np.zeros((2, self.num_envs), int)
            self.over, self.noise = np.zeros(self.num_envs, bool), self.np_random.random(self.num_envs)
        return self._observe()

    def step(self, actions):
        idle = self.over.copy()
        assert self.mode == "NextStep" or not idle.any()
        assert not self.masks or self._allowed()[self.copies, actions][~idle].all()
        self.steps += 1
        self.noise = self.np_random.random(self.num_envs)
        self._begin(idle)
        over = self.steps == self.copies + 2
        self.over, rewards = over.copy(), np.where(idle, POISON, 1.0 + self.bonus)
        observations, info = self._observe()
        if self.mode == "SameStep" and over.any():
            self._begin(over)
            final = {"final_obs": observations, "final_info": info} if self.fault != "no final" else {}
            observations, info = self._observe()
            info |= final | ({"final_obs": observations} if self.fault == "overwrites" else {})
        if self.fault == "undeclared":
            info["final_obs"] = observations
        rewards = {"nan": rewards * np.nan, "one reward": 1.0}.get(self.fault, rewards)
        return observations, rewards, over & (self.copies % 2 == 0), over & (self.copies % 2 == 1), info


class SavedCountdown(Countdown):
    def get_state(self):
        return {name: getattr(self, name) for name in ("steps", "episodes", "over", "noise")}

    def set_state(self, state):
        vars(self).update(state)


class Shelf(gymnasium.Env):
    """Every kind of part in an observation, with a mask among them."""

    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(4),
        image=spaces.Box(0, 255, (2, 2), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]),
        time=spaces.Box(0, 9, ()),
    )
    action_space = spaces.MultiDiscrete([2, 2])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._observe(), {}

    def _observe(self):
        time = self.time
        return {
            "action_mask": np.array([time % 2, 1 - time % 2, 1, 1], np.int8),
            "image": np.full((2, 2), 50 * time, np.uint8),
            "pair": (time % 3 - 1, np.array([time % 2, time % 3])),
            "time": np.array(time, np.float32),
        }

    def step(self, action):
        assert self._observe()["action_mask"][action[0]]
        self.time += 1
        return self._observe(), 1.0, False, self.time == 3, {"is_success": True}


def shelves(num_envs, mode):
    return SyncVectorEnv([Shelf] * num_envs, autoreset_mode=mode)


def in_processes(num_envs):
    return AsyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * num_envs, context="spawn")


class Endless(gymnasium.Env):
    """Its episodes are long. It counts its copies, and the steps of those that evaluate."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    made, evaluated = [], []

    def __init__(self, length=1000, evaluates=False):
        self.length, self.evaluates = length, evaluates
        self.made.append(evaluates)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length + self.np_random.integers(3)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        if self.evaluates:
            self.evaluated.append(self)
        return np.zeros(1, np.float32), self.np_random.random(), False, self.left == 0, {}
