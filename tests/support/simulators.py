"""Environments and callbacks with the habits of real ones. Nothing here imports TensorFlow."""

import os
import random
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import coachlite


class Counter(gymnasium.Env):
    """Observes (copy, episode, time) and pays 1 a step. Copy i plays episodes of `lengths[i]` steps."""

    observation_space = spaces.Box(0, 1e6, (3,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, index=0, lengths=(3, 5), reuse=False):
        self.index, self.length, self.reuse = index, lengths[index % len(lengths)], reuse
        self.episode = self.time = self.calls = 0
        self.array = np.zeros(3, np.float32)

    def observe(self):
        self.array[:] = self.index, self.episode, self.time
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time, self.calls = self.time + 1, self.calls + 1
        info = {"calls": self.calls, "is_success": self.episode % 2 == 0}
        return self.observe(), 1.0, self.time == self.length, False, info


class Walk(gymnasium.Env):
    """A noisy walk that depends only on its seed and actions. The lock keeps it from being pickled."""

    observation_space = spaces.Box(-100, 100, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=13, wind=0.0):
        self.length, self.wind, self.lock = length, wind, threading.Lock()

    def noise(self):
        return self.np_random.normal()

    def observe(self):
        return np.array([self.position, self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.noise(), 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.position += action - 0.5 + self.wind + 0.1 * self.noise()
        return self.observe(), -abs(self.position), False, self.time >= self.length, {}


class Worn(Walk):
    """Carries wear from one episode into the next, so no episode can be replayed alone."""

    wear = 0.0

    def step(self, action):
        self.wear += 0.001 + 0.001 * action
        self.position += self.wear
        return super().step(action)


class WornWithState(Worn):
    def get_state(self):
        return {"position": self.position, "time": self.time, "wear": self.wear, "wind": self.wind}

    def set_state(self, state):
        vars(self).update(state)


class GloballyRandom(WornWithState):
    def __init__(self, **settings):
        super().__init__(wind=np.random.rand(), **settings)

    def noise(self):
        return np.random.normal() + random.gauss(0, 1)


class Gusty(Walk):
    """Changes the attribute that a curriculum sets."""

    def step(self, action):
        self.wind *= 0.9
        return super().step(action)


class GustyWithState(Gusty, WornWithState):
    pass


class Unsavable(WornWithState):
    def get_state(self):
        return vars(self)


class Unsettable(Walk):
    def get_state(self):
        return 1

    def set_state(self, state):
        raise KeyError("an older layout")


gymnasium.register("simulators/LimitedWorn-v0", WornWithState, max_episode_steps=7, kwargs={"length": 1000})


@coachlite.EnvTypes.register("WornTank")
class WornTank(coachlite.EnvironmentWrapper):
    """Has its own random stream, and relies on the base class for the latest observation."""

    observation_space = spaces.Box(-100, 100, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, tuning_parameters):
        super().__init__(tuning_parameters)
        self.rng = np.random.default_rng(5)

    def reset(self, seed=None):
        return self.rng.normal(size=1), {}

    def step(self, action):
        level = self.observation + action - self.rng.random()
        return level, -abs(level[0]), False, False, {}

    def get_state(self):
        return self.rng.bit_generator.state

    def set_state(self, state):
        self.rng.bit_generator.state = state


class Faulty(Walk):
    """Copy `culprit` goes wrong at its step number `at`, unless there is a file named `repaired`."""

    def __init__(self, fault, at=50, index=0, culprit=0):
        super().__init__()
        self.fault, self.at, self.calls = fault, at if index == culprit else None, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.calls += 1
        if self.calls == self.at and not Path("repaired").exists():
            match self.fault:
                case "raises":
                    raise ConnectionResetError("the simulator's socket closed")
                case "exits":
                    sys.exit("the window was closed")
                case "dies":
                    os._exit(7)
                case "reward":
                    reward = np.nan
                case "no reward":
                    reward = None
                case "observation":
                    observation[1] = np.nan
                case "four values":
                    return observation, reward, False, {}
        return observation, reward, *rest

    def close(self):
        if self.fault == "close" and self.calls:
            raise OSError("the licence server is gone")


class Seat(Walk):
    """Holds a file for its index as a simulator holds a port, and notes each use in `seats.log`."""

    def __init__(self, port=0, mode="train"):
        super().__init__()
        self.seat, self.note, self.is_used = Path(f"seat-{port}"), f"{port} {mode}\n", False
        self.seat.touch(exist_ok=False)

    def step(self, action):
        assert self.seat.exists(), "stepped after closing"
        if not self.is_used:
            self.is_used = True
            with Path("seats.log").open("a") as file:
                file.write(self.note)
        return super().step(action)

    def close(self):
        self.seat.unlink()


class Spy(Walk):
    """Reports whether TensorFlow is loaded where it runs."""

    def step(self, action):
        return *super().step(action)[:3], True, {"is_success": "tensorflow" in sys.modules}


class Curriculum:
    """Raises the wind at every third episode and at each evaluation."""

    def __init__(self):
        self.events = 0

    def on_episode_end(self, run, episode):
        self.events += 1
        if self.events % 3 == 0:
            run.set_attribute("wind", 0.01 * self.events + 0.01 * random.random())
        run.log("events", self.events)

    def on_evaluation(self, run, evaluation):
        run.set_attribute("wind", 0.02 * self.events)

    def get_state(self):
        return {"events": self.events}

    def set_state(self, state):
        self.events = state["events"]


class StopAt:
    def __init__(self, step):
        self.step = step

    def on_episode_end(self, run, episode):
        if episode.step - episode.episode_length < self.step <= episode.step:
            run.stop()


class FailAt:
    def __init__(self, step):
        self.step = step

    def on_episode_end(self, run, episode):
        if episode.step >= self.step and not Path("repaired").exists():
            raise TimeoutError("the dashboard did not answer")
