"""Simulators that go down, crash now and then, or hang. Nothing here imports TensorFlow."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from simulators import Counter, Walk

from coachlite.environments.tasks import BitFlip


class Late(Walk):
    """From its 70th step on it drifts, which no replay shows. It raises wherever a file `down-<place>` says.

    The file holds the number of steps from which on it does.
    """

    steps = 0

    def check(self, place):
        if (file := Path(f"down-{place}")).exists() and self.steps >= int(file.read_text()):
            raise ConnectionRefusedError(f"the simulator is down in {place}")

    def reset(self, *, seed=None, options=None):
        self.check("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        self.position += self.steps >= 70
        self.check("step")
        return super().step(action)


class Unlucky(Late):
    def step(self, action):
        self.position += np.random.rand() < 1e-6
        return super().step(action)


class LateWithState(Late):
    def get_state(self):
        self.check("get_state")
        return {"position": self.position, "time": self.time, "steps": self.steps}

    def set_state(self, state):
        vars(self).update(state)


class ShortLived(LateWithState):
    """Each one lives for 30 steps."""

    age = 0

    def step(self, action):
        self.age += 1
        if self.age > 30 and Path("mortal").exists():
            raise MemoryError("the simulator leaks")
        return super().step(action)


class Strict(Walk):
    """Every episode is another, whatever the seed, and a new one refuses what the old one took."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)[0] + self.resets, {}

    def step(self, action):
        if self.resets == 1 and self.time == 3 and Path("strict").exists():
            raise ValueError("that move is illegal")
        return super().step(action)


class Counting(gymnasium.Wrapper):
    def step(self, action):
        self.calls = getattr(self, "calls", 0) + 1
        return super().step(action)


class Passing(gymnasium.Wrapper):
    pass


class Crashing(Counter):
    """Copy `culprit` fails at its own call number `life` of `place`. With `engine` it runs a process."""

    bonus = 0.0

    def __init__(self, how="raises", life=8, place="step", culprit=None, index=0, engine=False, **settings):
        super().__init__(index, **settings)
        self.how, self.place, self.left = how, place, life if culprit in (None, index) else -1
        self.engine = subprocess.Popen(["sleep", "600"]) if engine else None
        with Path("made.log").open("a") as file:
            print(os.getpid(), self.engine.pid if self.engine else os.getpid(), file=file)

    def reach(self, place):
        self.left -= place == self.place
        if self.left == 0:
            Path("reached").touch()
            match self.how:
                case "raises":
                    raise ConnectionResetError("the simulator crashed")
                case "dies":
                    os._exit(7)
                case "is slow":
                    time.sleep(1)
                case "hangs":
                    time.sleep(600)
                case "hangs in C":
                    while True:
                        ctypes.PyDLL(None).system(b"while kill -0 $PPID 2>/dev/null; do sleep 0.1; done")
                case "hangs stubbornly":
                    while True:
                        with contextlib.suppress(BaseException):
                            time.sleep(600)

    def reset(self, *, seed=None, options=None):
        self.reach("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.reach("step")
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus, *rest

    def close(self):
        if self.engine:
            self.engine.kill()
            self.engine.wait()


class BadSeed(Counter):
    def reset(self, *, seed=None, options=None):
        if not (bad := Path("bad-seed")).exists():
            bad.write_text(str(seed))
        if bad.read_text() == str(seed):
            raise ValueError("no such scenario")
        return super().reset(seed=seed)


def bad_seed_if(evaluates=False):
    return BadSeed() if evaluates else Counter()


class CrashingGoals(BitFlip):
    """It can judge goals only once it has been reset."""

    steps = 0

    def reset(self, **arguments):
        self.is_reset = True
        return super().reset(**arguments)

    def step(self, action):
        self.steps += 1
        assert self.steps < 12
        return super().step(action)

    def compute_reward(self, *arguments):
        return self.is_reset * super().compute_reward(*arguments)


class Talking(Walk):
    def step(self, action):
        Path("reached").touch()
        time.sleep(0.02)
        print("a step", file=sys.stderr, flush=True)
        return super().step(action)


class CrashingVector(gymnasium.vector.SyncVectorEnv):
    def __init__(self, num_envs, life=8):
        super().__init__([lambda: Crashing(life=life, lengths=[5])] * num_envs)


def is_step(columns):
    return ~columns.get("autoreset", np.zeros_like(columns["terminated"]))
