"""Environments with KPIs, and policies that need no training, for judging."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stopping import environment_only

import coachlite
from coachlite.evaluation.evaluable import Evaluable
from coachlite.loading.policies import open_run
from coachlite.policy.baselines import RandomPolicy
from coachlite.policy.policy import Policy

RULES = {"total": "sum", "usual": "mean", "least": "min", "most": "max", "final": "last"}


class Meter(gymnasium.Env):
    """Each key of `RULES` has the next of `readings`, and is left out where that is "absent"."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, readings=(3, 9, 1, 4, 8), ends=True):
        self.readings, self.ends = readings, ends

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), dict.fromkeys(RULES, 1000)

    def step(self, action):
        reading = self.readings[self.time % len(self.readings)]
        self.time += 1
        info = {} if isinstance(reading, str) and reading == "absent" else dict.fromkeys(RULES, reading)
        return np.float32([self.time]), 1.0, self.ends and self.time == len(self.readings), False, info


class SavedMeter(Meter):
    def get_state(self):
        return self.time

    def set_state(self, state):
        self.time = state


class SavedMeters(SyncVectorEnv):
    """Odd copies have the shorter episodes."""

    def __init__(self, num_envs, mode="SameStep"):
        readings = [(3, 9, 1, 4, 8), ("absent", 2, 6)]
        makers = [lambda copy=copy: Meter(readings[copy % 2]) for copy in range(num_envs)]
        super().__init__(makers, autoreset_mode=mode)

    def get_state(self):
        return [env.time for env in self.envs]

    def set_state(self, state):
        for env, time in zip(self.envs, state, strict=True):
            env.time = time


def meters(num_envs, readings):
    return SyncVectorEnv([lambda: Meter(readings)] * num_envs, autoreset_mode="SameStep")


class InTens(gymnasium.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"total": 10 * info["total"], "added": 1}


class Room(gymnasium.Env):
    """The best action is the level that is observed. `chance` says what its random draws follow."""

    observation_space, action_space = spaces.Box(-1, 2, (1,)), spaces.Box(-1, 2, (1,))
    made, seeds, taken = [], [], []

    def __init__(self, length=4, chance="seed", layout=None):
        self.length, self.chance, self.episodes = length, chance, 0
        self.made.append({"length": length, "layout": layout})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.episodes += 1
        self.draw = {"global": np.random.random, "nothing": np.random.default_rng().random}.get(
            self.chance, self.np_random.random
        )
        level = self.episodes / 100 if self.chance == "counter" else self.draw()
        self.level, self.time = np.float32([(options or {}).pop("level", level)]), 0
        if self.chance == "start only":
            self.draw = np.random.default_rng().random
        return self.level, {}

    def step(self, action):
        self.taken.append(action.copy())
        self.time += 1
        reward = 0.1 * self.draw() - abs(float(action[0] - self.level[0]))
        info = {"energy": float(action[0])} | ({"alarms": 1} if action[0] > 1.9 else {})
        return self.level, reward, False, self.time == self.length, info


def rooms(num_envs, mode="NextStep"):
    makers = [lambda copy=copy: Room(length=2 + copy % 3) for copy in range(num_envs)]
    return SyncVectorEnv(makers, autoreset_mode=mode)


def track(observation):
    return observation


class _Chosen(Policy):
    def __init__(self, spaces, function):
        super().__init__(spaces)
        self.function = function

    def choose(self, inputs, exploration):
        return self.function(inputs.observation), {}


class Scripted(Evaluable):
    """`choose` takes encoded observations and gives agents' actions. Without it, play is random."""

    def __init__(self, level, choose=None, seed=0, **env):
        parameters = environment_only(level if ":" in level else f"judged:{level}", **env)
        parameters = parameters.replace(seed=seed, open_run=open_run)
        super().__init__(coachlite.create_environment(parameters), parameters)
        self.env._is_as_preset, self.choose = True, choose

    def current_policies(self):
        return {"agent": _Chosen(self.spaces, self.choose) if self.choose else RandomPolicy(self.spaces)}

    def _load_policy(self, policy):
        raise NotImplementedError


def steady(level="Room", **env):
    """It always takes the middle of the range, which in a room is 0.5."""
    return Scripted(level, lambda seen: np.zeros((len(seen), 1), np.float32), **env)
