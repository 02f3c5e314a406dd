"""Environments whose copies share something, harmfully or not."""

import functools
import itertools
import os
import random
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv

WORLD = CartPoleEnv()


class OneWorld(gymnasium.Env):
    observation_space, action_space = WORLD.observation_space, WORLD.action_space

    def __init__(self, seeded=True):
        self.seeded = seeded

    def reset(self, *, seed=None, options=None):
        return WORLD.reset(seed=seed if self.seeded else None)

    def step(self, action):
        return WORLD.step(action)


class Walk(gymnasium.Env):
    """Independent copies. It observes its position and its step, and pays 1 a step for 30 steps."""

    observation_space, action_space = Box(-1e6, 1e6, (2,)), Discrete(2)
    length = 30

    def __init__(self, index=0):
        self.index = index

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.t = self.noise(), 0
        return self.observe(), {}

    def step(self, action):
        self.position += action - 0.5 + self.noise()
        self.t += 1
        return self.observe(), 1.0, False, self.t >= self.length, {}

    def noise(self):
        return self.np_random.normal()

    def observe(self):
        return np.array([self.position, self.t], np.float32)


def _stored_in(place):
    return property(lambda _: place[0], lambda _, value: place.__setitem__(0, value))


class ClassClock(Walk):
    t = _stored_in([0])


class HiddenClock(ClassClock):
    """Nothing shows until an episode ends at the wrong step."""

    length = 200

    def observe(self):
        return np.array([self.position, 0], np.float32)


class SharedOnReset(Walk):
    wind = _stored_in([0.0])

    def reset(self, *, seed=None, options=None):
        self.wind = np.random.default_rng(seed).normal()
        return super().reset(seed=seed)

    def noise(self):
        return self.wind


class SharedKpi(Walk):
    cost = _stored_in([0])

    def reset(self, *, seed=None, options=None):
        self.cost = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.cost += 1
        return *super().step(action)[:4], {"cost": self.cost}


class SharedSetting(Walk):
    length = _stored_in([30])

    def __init__(self, length=30):
        self.length = length


class InFile(Walk):
    """Its step count is in a file, which only `own_file` names by the copy's index."""

    def __init__(self, index=0, own_file=False):
        self.path = Path(f"state-{index if own_file else 0}.txt")

    t = property(lambda self: int(self.path.read_text()), lambda self, t: self.path.write_text(str(t)))


class InFileOfProcess(InFile):
    def __init__(self):
        self.path = Path(f"state-{os.getpid()}.txt")


@functools.cache
def same_object():
    return Walk()


def shared_batch(num_envs):
    return SyncVectorEnv([ClassClock] * num_envs)


class OneArray(gymnasium.vector.VectorEnv):
    """Its rows are independent, but all its instances keep them in one array."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = Box(-1e6, 1e6, (1,)), Discrete(2)
    positions = np.zeros((1000, 1), np.float32)

    def __init__(self, num_envs):
        self.num_envs, self.rows = num_envs, self.positions[:num_envs]

    def reset(self, *, seed=None, options=None):
        self.rows[:] = 0
        return self.rows.copy(), {}

    def step(self, actions):
        self.rows[:, 0] += actions + 1
        never = np.zeros(self.num_envs, bool)
        return self.rows.copy(), np.ones(self.num_envs), never, never, {}


class LoopOverOneWorld(OneArray):
    def step(self, actions):
        self.rows[:] = self.rows + actions.sum()
        return super().step(actions)


class Game(ParallelEnv):
    possible_agents = ("a", "b")
    metadata = {}

    def __init__(self, shared=True):
        self.walk = ClassClock() if shared else Walk()

    def observation_space(self, agent):
        return Walk.observation_space

    def action_space(self, agent):
        return Walk.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict.fromkeys(self.agents, each) for each in self.walk.reset(seed=seed))

    def step(self, actions):
        result = self.walk.step(actions["a"])
        self.agents = [] if result[3] else self.agents
        return tuple(dict.fromkeys(self.possible_agents, each) for each in result)


class IgnoresSeed(Walk):
    def noise(self):
        return random.SystemRandom().gauss()


class RarelySlips(Walk):
    def noise(self):
        return float(random.SystemRandom().random() < 0.03)


class DrawsFromNumpy(Walk):
    def noise(self):
        return np.random.normal()


class SeedsRandom(Walk):
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return super().reset(seed=seed)

    def noise(self):
        return random.gauss()


GENERATOR = np.random.default_rng(0)


class DrawsFromModule(Walk):
    def noise(self):
        return GENERATOR.normal()


class SeedsClassGenerator(Walk):
    generator = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        SeedsClassGenerator.generator = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def noise(self):
        return self.generator.normal()


class Counts(Walk):
    calls = 0

    def step(self, action):
        Counts.calls += 1
        return *super().step(action)[:4], {"calls": Counts.calls}


class CyclesThroughDays(Walk):
    days = itertools.cycle([0.0, 1.0])

    def reset(self, *, seed=None, options=None):
        self.day = next(self.days)
        return super().reset(seed=seed)

    def noise(self):
        return self.day if getattr(self, "t", 0) else 0.0


class CarriesOver(Walk):
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def noise(self):
        return self.episodes


class RealTime(Walk):
    def reset(self, *, seed=None, options=None):
        self.began = time.perf_counter()
        return super().reset(seed=seed)

    def observe(self):
        return np.array([time.perf_counter() - self.began, self.t], np.float32)


class Licensed(Walk):
    in_use = 0

    def __init__(self, seats=2):
        if Licensed.in_use >= seats:
            raise RuntimeError("no licence is free")
        Licensed.in_use += 1

    def close(self):
        Licensed.in_use -= 1
