"""Trains Stable-Baselines3's PPO on a task of the suite for a given time, in the peers' environment.

Usage: python in_time.py JSON, with the keys that `main` takes. Prints the mean return as JSON.
"""

import json
import math
import statistics
import sys
import time
import types
from pathlib import Path

STARTED = time.monotonic()

import gymnasium  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from stable_baselines3 import PPO, SAC  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

# The tasks need only Gymnasium, so they are imported without the packages around them.
for package in ("coachlite", "coachlite.environments"):
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(Path(__file__).parents[2] / package.replace(".", "/"))]
sys.modules["coachlite.environments.wrapper"] = types.SimpleNamespace(StepResult=tuple)  # an annotation
from coachlite.environments import tasks  # noqa: E402

LONGEST_EPISODE = 10_000


class Clock(BaseCallback):
    def __init__(self, seconds):
        super().__init__()
        self.deadline = STARTED + seconds

    def _on_step(self):
        return time.monotonic() < self.deadline


def made(task, normalized):
    env = getattr(tasks, task)()
    if normalized and isinstance(env.action_space, gymnasium.spaces.Box):
        return gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return env


def main(task, seed, seconds, normalized, episodes):
    torch.set_num_threads(1)  # the faster choice for networks this small
    vector = DummyVecEnv([lambda: made(task, normalized)])
    has_parts = isinstance(vector.observation_space, gymnasium.spaces.Dict)
    if normalized:  # VecNormalize takes only Boxes, and the suite's other parts are discrete
        vector = VecNormalize(vector, norm_obs=not has_parts)
    policy = "MultiInputPolicy" if has_parts else "MlpPolicy"
    model = PPO(policy, vector, seed=seed).learn(10**9, callback=Clock(seconds))
    env, returns = made(task, normalized), []
    for episode in range(episodes):
        observation, _ = env.reset(seed=episode)
        returns.append(0.0)
        for _ in range(LONGEST_EPISODE):
            seen = vector.normalize_obs(observation) if normalized else observation
            action = model.predict(seen, deterministic=True)[0]
            observation, reward, terminated, truncated, _ = env.step(action[()])
            returns[-1] += float(reward)
            if terminated or truncated:
                break
        else:  # SB3's PPO ignores masks, and can repeat a forbidden action for ever
            returns = [math.nan]
            break
    print(json.dumps({"mean_return": statistics.fmean(returns), "steps": model.num_timesteps}))


if __name__ == "__main__":
    if sys.argv[1] == "clock":  # the time that this takes is the budget of the long tasks
        SAC("MlpPolicy", "HalfCheetah-v5", seed=0).learn(30_000)
        print("{}")
    else:
        main(**json.loads(sys.argv[1]))
