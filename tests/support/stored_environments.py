"""The environments of the runs in stored_runs/. They must never change."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Dose(gymnasium.Env):
    """Concentrations near 1e-7, a flag, and now and then a large loss."""

    observation_space = spaces.Dict(level=spaces.Box(-1, 1, (2,)), alarm=spaces.MultiBinary(1))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.steps = self.np_random.normal(size=2), 0
        return self.look(), {}

    def look(self):
        return {"level": np.float32(1e-7 * self.level), "alarm": np.int8([abs(self.level[0]) > 1])}

    def step(self, action):
        self.level = 0.9 * self.level + 0.3 * self.np_random.normal(size=2) + [0.2 * action[0], 0]
        self.steps += 1
        reward = -1e-6 * abs(self.level[0]) - 1e-2 * (self.np_random.random() < 0.005)
        return self.look(), reward, False, self.steps == 20, {}


class Spot(gymnasium.Env):
    """Which half of an image is the brighter?"""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def look(self):
        self.side, image = self.np_random.integers(2), np.zeros((36, 36, 1), np.uint8)
        image[:, 18 * self.side : 18 * self.side + 18] = self.np_random.integers(100, 256)
        return image

    def step(self, action):
        reward = 5.0 * (action == self.side)
        self.steps += 1
        return self.look(), reward, False, self.steps == 8, {}


class Queue(gymnasium.Env):
    """Serve a set of jobs in the order that costs least."""

    observation_space = spaces.Dict(jobs=spaces.Sequence(spaces.Box(1, 60, (2,)), stack=True))
    action_space = spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = np.float32(self.np_random.uniform(1, 60, (self.np_random.integers(3, 7), 2)))
        return {"jobs": self.jobs}, {}

    def step(self, action):
        cost = float(self.jobs[action, 0] * self.jobs[:, 1].sum())
        self.jobs = np.delete(self.jobs, action, 0)
        return {"jobs": self.jobs}, -cost, len(self.jobs) == 0, False, {}


class Machines(gymnasium.Env):
    """Choose an allowed machine, and run it at its best speed."""

    observation_space = spaces.Box(0, 50, (3,))
    action_space = spaces.Dict(machine=spaces.Discrete(3), speed=spaces.Box(0, 50, ()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def look(self):
        self.best = np.float32(self.np_random.uniform(0, 50, 3))
        return self.best, {"action_mask": {"machine": self.best >= np.median(self.best)}}

    def step(self, action):
        reward = -abs(float(action["speed"] - self.best[action["machine"]]))
        self.steps += 1
        observation, info = self.look()
        return observation, reward, self.steps == 7, False, info


class Boiler(gymnasium.Env):
    """Gymnasium sorts these keys, so `flow` comes first, while the stored log has `temp` first."""

    observation_space = spaces.Dict({"temp": spaces.Box(0, 100, (1,)), "flow": spaces.Box(0, 100, (1,))})
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def look(self):
        self.temp, self.flow = self.np_random.uniform([40, 0], [80, 10])
        return {"temp": np.float32([self.temp]), "flow": np.float32([self.flow])}

    def step(self, action):
        reward = -abs(float(action[0]) - (60 - self.temp) / 20)
        self.steps += 1
        return self.look(), reward, False, self.steps == 10, {}
