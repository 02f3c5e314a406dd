"""Small games with images and lives, and collecting from an environment of any type."""

import contextlib

import gymnasium
import numpy as np
from collecting import play, through_a_file
from gymnasium import spaces

import coachlite
from coachlite.config.sections import (
    Preset,
    TuningParameters,
)
from coachlite.environments.factory import EnvFactory
from coachlite.environments.probe import read_spaces
from coachlite.environments.vector.collector import Collector
from coachlite.environments.vector.copies import Borrowed, LocalCopies
from coachlite.environments.vector.seeded import SeededCopies


class ThreeLives(gymnasium.Env):
    """Each life lasts two steps, and pays 7 as it ends. Observes the time."""

    observation_space = spaces.Box(0, 6, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return [0], {"lives": 3}

    def step(self, action):
        self.time += 1
        return [self.time], 7 * (self.time % 2 == 0), self.time == 6, False, {"lives": 3 - self.time // 2}


class Camera(coachlite.EnvironmentWrapper):
    """An image beside a vector, in arrays that it reuses. No episode can be replayed, since it ages."""

    def __init__(self, tuning_parameters):
        super().__init__(tuning_parameters)
        image, speed = spaces.Box(0, 255, (8, 12, 3), np.uint8), spaces.Box(-1e6, 1e6, (2,))
        self.observation_space = spaces.Dict(image=image, speed=speed)
        self.action_space = spaces.Discrete(5)
        self.arrays = {key: space.low.copy() for key, space in self.observation_space.items()}
        self.age = 0

    def observe(self):
        shape = self.observation_space["image"].shape  # its own, whatever the filters make of it
        self.arrays["image"][:] = np.random.default_rng(self.age).integers(256, size=shape)
        self.arrays["speed"][:] = self.age, self.phase == "test"
        self.measurements = [self.age]
        return self.arrays

    def reset(self, seed=None):
        return self.observe(), {"lives": 100 - self.age // 3}

    def step(self, action):
        self.age += 1
        return self.observe(), 1.0, False, False, {"lives": 100 - self.age // 3}

    def get_state(self):
        return self.age

    def set_state(self, state):
        self.age = state


class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, amount):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount


def parameters_of(level, type="Gym", **env):
    settings = coachlite.EnvTypes().verify(type)[1].Settings(type=type, level=level, **env)
    return TuningParameters(Preset(seed=0, env=settings))


def opened(level, type="Gym", **env):
    return contextlib.closing(coachlite.create_environment(parameters_of(level, type, **env)))


@contextlib.contextmanager
def collecting(level, type="Gym", **env):
    with opened(level, type, **env) as environment:
        parameters = environment.tuning_parameters.replace(spaces=read_spaces(environment, 0))
        collector = Collector(
            SeededCopies(
                LocalCopies(EnvFactory.of(parameters), [0], borrowed=Borrowed(environment)),
                parameters.env,
                parameters.seed,
            )
        )
        collector.actions = parameters.spaces.actions
        collector.set_attribute("phase", "train")
        yield collector


def assert_resumes_exactly(level, type="Gym", *, before, after=30, **env):
    """Returns the episodes that ended before the checkpoint."""
    with collecting(level, type, **env) as first, collecting(level, type, **env) as second:
        _, episodes = play(first, before)
        assert second.set_state(through_a_file(first.get_state())) is None
        expected, resumed = play(first, after), play(second, after)
    np.testing.assert_equal(resumed[0], expected[0])
    assert resumed[1] == expected[1]
    return episodes
