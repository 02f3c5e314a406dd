"""Small environments whose right answers are known."""

import gymnasium
import numpy as np
from gymnasium import spaces


def box(*shape):
    return spaces.Box(-1, 1, shape, np.float32)


class Constant(gymnasium.Env):
    """One state and a reward of 1, whatever is done."""

    observation_space = box(1)

    def __init__(self, continuous=False, terminates=False, truncates_after=5):
        self.action_space = box(1) if continuous else spaces.Discrete(2)
        self.terminates, self.truncates_after = terminates, truncates_after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.ones(1, np.float32), 1.0, self.terminates, self.steps >= self.truncates_after, {}


class StayOrQuit(Constant):
    """Quitting pays 3 and terminates. Staying pays 1, and meets the time limit.

    With a discount of 0.9, staying is worth 10. An agent that takes the limit for an end values it
    at 1 and quits, and so does one that bootstraps after quitting, which it then values at 30.
    """

    def __init__(self, continuous=False):
        super().__init__(continuous, truncates_after=1)

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        chance = (np.ravel(action)[0] + 1) / 2 if isinstance(self.action_space, spaces.Box) else action
        quits = self.np_random.random() < chance
        return observation, 3.0 if quits else 1.0, quits, truncated, info


class Wander(gymnasium.Env):
    """Episodes of varying length far from the origin. It raises on any action that it does not allow."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def __init__(self, continuous=False):
        bounds = np.float32([0, -5]), np.float32([1, 20])
        self.action_space = spaces.Box(*bounds) if continuous else spaces.Discrete(4, start=-1)
        self.continuous = continuous

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = 1000 + self.np_random.normal(size=3), 0
        return self._look()

    def _look(self):
        self.mask = self.np_random.permutation([True, True, False, False])
        return self.position.astype(np.float32), {} if self.continuous else {"action_mask": self.mask}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.continuous or self.mask[action + 1], (action, self.mask)
        self.position = self.position + self.np_random.normal(size=3) + 0.1 * np.sum(action)
        self.steps += 1
        observation, info = self._look()
        return observation, self.position[0] - 1000, self.np_random.random() < 0.05, self.steps >= 23, info


SPACES = {
    "box": lambda: box(2),
    "matrix": lambda: spaces.Box(-3, 7, (2, 3), np.float64),
    "scalar": lambda: spaces.Box(-2, 5, ()),
    "whole": lambda: spaces.Box(-2, 3, (2,), np.int32),
    "image": lambda: spaces.Box(0, 255, (4, 4, 3), np.uint8),
    "unbounded": lambda: spaces.Box(-np.inf, np.inf, (2,)),
    "float32-max": lambda: spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,)),
    "half-bounded": lambda: spaces.Box(5, np.inf, (1,)),
    "discrete": lambda: spaces.Discrete(3, start=-1),
    "multi-discrete": lambda: spaces.MultiDiscrete([2, 5], start=[1, -2]),
    "multi-binary": lambda: spaces.MultiBinary([2, 2]),
    "nested": lambda: spaces.Dict(
        {
            "pair": spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiBinary(2)]),
            "inner": spaces.Dict({"image": SPACES["image"](), "choices": SPACES["multi-discrete"]()}),
        }
    ),
    "text": lambda: spaces.Text(5),
    "sequence": lambda: spaces.Sequence(spaces.Discrete(2)),
}


class Spaced(gymnasium.Env):
    """Any pair of `SPACES`. It raises on an action outside its space."""

    def __init__(self, observations="box", actions="discrete"):
        self.observation_space, self.action_space = SPACES[observations](), SPACES[actions]()

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action) > 0), False, self.steps >= 7, {}
