"""Environments that draw in different ways, or fail to."""

import gymnasium
import numpy as np

import coachlite


class Blind(gymnasium.Env):
    """Five steps, with the action as the reward. The observation is random, and reuses its array."""

    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self):
        self.array = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.array[:] = self.np_random.random(2)
        return self.array

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action), self.steps == 5, False, {}


class NoMode(Blind):
    """Its image gets brighter by 40 at each step, and has odd sides. Drawing uses up random numbers."""

    def render(self):
        self.np_random.random(), np.random.random()
        return np.full((401, 15, 3), 40 * self.steps, np.uint8)


class WithMode(NoMode):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, render_mode=None, fails_at=None, failure="the lamp blew"):
        super().__init__()
        self.render_mode, self.fails_at, self.failure = render_mode, fails_at, failure

    def render(self):
        if self.steps == self.fails_at:
            raise RuntimeError(self.failure)
        return super().render() if self.render_mode == "rgb_array" else None


class Masked(WithMode):
    """Action 0 is never allowed."""

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        assert action != 0
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"action_mask": np.array([0, 1, 1]), "measurements": [self.steps]}


class Keyed(WithMode):
    def get_keys_to_action(self):
        return {("a",): 1, ("a", "left"): 2}


class Pixels(coachlite.EnvironmentWrapper):
    observation_space = gymnasium.spaces.Box(0, 255, (40, 40), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, seed=None):
        self.steps = 0
        return np.zeros((40, 40), np.uint8), {}

    def step(self, action):
        self.steps += 1
        return np.full((40, 40), 40 * self.steps, np.uint8), 0.0, self.steps == 5, False, {}


class Drawn(Pixels):
    """Its observations are black."""

    def step(self, action):
        observation, *rest = super().step(action)
        return 0 * observation, *rest

    def render(self):
        return np.full((8, 8, 4), 40 * self.steps, np.uint8)
