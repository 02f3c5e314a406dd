"""Small tasks for diagnose.py, and for each kind of finding a preset in which that fault is planted."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Target(gymnasium.Env):
    """Move a point along a line to its target. With no arguments it is sound, and quickly learned."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, fault=None, steps=20, continuous=False):
        self.fault, self.steps, self.continuous = fault, steps, continuous
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.fault == "ignores seed" else seed)
        self.time, (self.position, self.target) = 0, self.np_random.uniform(-1, 1, 2).tolist()
        return self._observation(), {}

    def _observation(self):
        if self.fault == "sees noise":
            return self.np_random.random(3, np.float32)
        seen = np.array([self.position, self.target, self.time / self.steps], np.float32)
        return 1000 * (seen + 3) if self.fault == "large units" else seen

    def step(self, action):
        push = float(action[0]) if self.continuous else action - 1
        self.position = min(max(self.position + (-0.2 if self.fault == "mirrored" else 0.2) * push, -2), 2)
        self.time += 1
        distance, is_last = abs(self.position - self.target), self.time == self.steps
        reward = {
            "pays nothing": 0.0,
            "pays for a hit": float(is_last and distance < 0.005),
            "pays at the end": -distance * is_last,
        }.get(self.fault, -distance)
        return self._observation(), reward, is_last and self.fault != "never ends", False, {}


class Cellar(gymnasium.Env):
    """Sell a cask at the day's price, below 1, or pay 1 a day to keep it. On day 12 it fetches 30."""

    observation_space, action_space = spaces.Box(0, 12, (2,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return self._observation(), {}

    def _observation(self):
        self.price = 30.0 if self.day == 12 else self.np_random.random()
        return np.array([self.day, min(self.price, 1)], np.float32)

    def step(self, action):
        if action or self.day == 12:
            return np.zeros(2, np.float32), self.price, True, False, {}
        self.day += 1
        return self._observation(), -1.0, False, False, {}


_SOUND = {
    "env": {"level": "benchmarks.scores.planted:Target", "num_envs": 8},
    "network": {"hidden": [32]},
    "schedule": {"total_steps": 16_000, "evaluate_every": 4000, "checkpoint_every": 0},
    "compute": {"compile": "graph"},  # XLA would take longer to compile than these take to train
}
_PPO = _SOUND | {"agent": {"type": "PPO", "learning_rate": 3e-3, "rollout_steps_per_env": 32, "epochs": 4}}
_RAW = {"env.normalize_observation": False, "env.normalize_reward": False}


def _target(fault, **kwargs):
    return {"env.kwargs": {"fault": fault, **kwargs}}


# Each is a preset, and the overrides that plant the fault.
FAULTS = {
    "constant_reward": (_PPO, _target("pays nothing")),
    "rare_reward": (_PPO, _target("pays for a hit", steps=10, continuous=True)),
    "endless_episodes": (
        _PPO,
        _target("never ends") | {"schedule.evaluate_every": 0, "schedule.evaluation_step_limit": 1000},
    ),
    "diverging": (
        _SOUND | {"agent": {"type": "DQN", "updates_per_train": 4}},
        {"agent.learning_rate": 0.3, "agent.updates_per_target_copy": 1, "agent.discount": 1.0},
    ),
    "uninformative_observation": (_PPO, _target("sees noise")),
    "short_horizon": (_PPO, _target("pays at the end", steps=100) | {"agent.discount": 0.8}),
    "actions_at_bounds": (
        _SOUND | {"agent": {"type": "TD3", "train_every": 64, "updates_per_train": 4, "batch_size": 64}},
        _target("large units", continuous=True) | _RAW,
    ),
    "exploration_collapsed": (
        _PPO,
        {
            "env.level": "benchmarks.scores.planted:Cellar",
            "agent.entropy_weight": 0,
            "agent.learning_rate": 0.01,
        },
    ),
    "forgetting": (_PPO, {"agent.learning_rate": {"from": 1e-3, "to": 10, "shape": "exponential"}}),
    "evaluation_gap": (_PPO, {"env.evaluation_kwargs": {"fault": "mirrored"}}),
    "no_progress": (_PPO, {"agent.learning_rate": 1e-7}),
    "unseeded": (_PPO, _target("ignores seed")),
    "still_improving": (_PPO, {"agent.learning_rate": 2.5e-4}),
}
