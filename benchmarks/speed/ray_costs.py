"""What a step costs in this process, in workers and in Ray actors, and when each is worth using.

Usage: python -m benchmarks.speed.ray_costs. Run it on a quiet machine.
"""

import contextlib
import statistics
import time

import gymnasium
import numpy as np
from loopback import enter_namespace

import coachlite
from coachlite.config.sections import (
    Command,
    Preset,
    TuningParameters,
)
from coachlite.environments.factory import EnvFactory
from coachlite.environments.gym import GymSettings
from coachlite.environments.probe import read_spaces
from coachlite.environments.vector.workers import open_copies
from coachlite.environments.wrapper import RunPhase
from coachlite.system.cluster import connected

SHAPES = {"8 numbers": (8,), "28,224 numbers": (84 * 84 * 4,)}
COPIES, STEPS = 2, 500


class Instant(gymnasium.Env):
    """Its step takes no time, so all that is measured is overhead."""

    def __init__(self, shape):
        self.observation_space = gymnasium.spaces.Box(0, 1, tuple(shape))
        self.action_space = gymnasium.spaces.Discrete(2)
        self.observation = np.zeros(shape, np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


def milliseconds(shape, workers, cluster=None):
    """The median for one step of all copies."""
    env = GymSettings(level="Instant-v0", kwargs={"shape": shape}, num_envs=COPIES, num_workers=workers)
    parameters = TuningParameters(Preset(seed=0, env=env), Command(cluster=cluster))
    parameters = parameters.replace(spaces=read_spaces(coachlite.create_environment(parameters), 0))
    times = []
    copies, zeros = np.arange(COPIES), np.zeros(COPIES, int)
    batch = open_copies(EnvFactory.of(parameters), range(COPIES), RunPhase.TRAIN, workers)
    with contextlib.closing(batch):
        batch.reset(copies, zeros)
        for _ in range(STEPS):
            started = time.perf_counter()
            batch.step(copies, zeros)
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def main():
    enter_namespace()
    gymnasium.register("Instant-v0", Instant, disable_env_checker=True)
    local = {name: (milliseconds(shape, 0), milliseconds(shape, COPIES)) for name, shape in SHAPES.items()}
    started = time.monotonic()
    with connected("local"):
        print(f"Starting a private cluster took {time.monotonic() - started:.1f} s.\n")
        print(
            "| Observation | In process, ms | Workers, ms | Ray actors, ms | Actors pay from a step of, ms |"
        )
        print("|---|---|---|---|---|")
        for name, shape in SHAPES.items():
            (here, workers), actors = local[name], milliseconds(shape, COPIES, "local")
            pays_from = (actors - here) / (COPIES - 1)
            print(f"| {name} | {here:.2f} | {workers:.2f} | {actors:.2f} | {pays_from:.1f} |")


if __name__ == "__main__":
    main()
