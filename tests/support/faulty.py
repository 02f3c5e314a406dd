"""Environments, wrappers and a callback that fail on cue, for random_faults.py and its workers."""

import json
import os
import random
import signal
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

CUE = "COACHLITE_FAULT"  # a variable, since workers inherit those
calls: dict[str, int] = {}


def reach(place: str) -> None:
    """Fails if this is the call that the cue names, and no other process has failed yet."""
    cue = json.loads(os.environ.get(CUE, "{}"))
    calls[place] = calls.get(place, 0) + 1
    if cue.get("place") != place or calls[place] != cue["call"] or Path(cue["mark"]).exists():
        return
    summary = Path(cue["mark"]).with_name("broken") / "summary.json"
    Path(cue["mark"]).write_text(str(json.loads(summary.read_text())["steps"] if summary.exists() else 0))
    if cue["kind"].startswith("SIG") or place == "get_state":  # a save without the state ends nothing
        os.kill(cue["trainer"], getattr(signal, cue["kind"], signal.SIGTERM))
    if cue["kind"] == "exit" and os.getpid() != cue["trainer"]:
        os._exit(9)
    if not cue["kind"].startswith("SIG"):
        raise ConnectionError(f"the {place} failed on cue")


class Tank(gymnasium.Env[Any, Any]):
    """Depends on its seed and actions alone. It fails only after it has changed and drawn, which is worst."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, continuous: bool = False) -> None:
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)
        self.level, self.left, self.steps = 0.0, 0, 0

    def noise(self) -> float:
        return self.np_random.normal()

    def leak(self) -> float:
        return 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.level, self.left = self.noise(), int(self.np_random.integers(3, 9))
        reach("reset")
        return np.array([self.level, self.left], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.level += float(np.sum(action)) - 0.5 + 0.1 * self.noise() - self.leak() + self.inflow
        self.left, self.steps = self.left - 1, self.steps + 1
        reach("step")
        observation = np.array([self.level, self.left], np.float32)
        return observation, -abs(self.level), abs(self.level) > 3, self.left == 0, {}

    inflow = 0.0  # set by the callback


class SeedsNumpy(Tank):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        np.random.seed(seed)
        return super().reset(seed=seed)

    def noise(self) -> float:
        return np.random.normal()


class Wears(Tank):
    """No episode can be replayed without all those before it."""

    def leak(self) -> float:
        return 1e-3 * self.steps


class WithState(Tank):
    """Its wear shows only late, so that a replay matches and still goes otherwise."""

    def leak(self) -> float:
        return 0.3 * (self.steps > 45)

    def get_state(self) -> dict[str, Any]:
        reach("get_state")
        return {name: getattr(self, name) for name in ("level", "left", "steps", "inflow")}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class GloballyRandom(WithState):
    def noise(self) -> float:
        return np.random.normal() + random.gauss(0, 1)


class Batched(gymnasium.vector.VectorEnv[Any, Any, Any]):
    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
    inflow = 0.0

    def __init__(self, num_envs: int, continuous: bool = False) -> None:
        self.num_envs, self.single_observation_space = num_envs, Tank.observation_space
        self.single_action_space = Tank(continuous).action_space
        self.rows = np.zeros((num_envs, 2), np.float32)  # the level, and the steps that are left

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.rows = self.np_random.integers(3, 9, self.rows.shape).astype(np.float32)
        reach("reset")
        return self.rows.copy(), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        over, fresh = self.rows[:, 1] == 0, self.np_random.integers(3, 9, self.rows.shape)
        self.rows += np.stack([actions.ravel() - 0.5 + self.inflow, -np.ones(self.num_envs)], 1)
        self.rows[over] = fresh[over]
        reach("step")
        return self.rows.copy(), -np.abs(self.rows[:, 0]), np.zeros_like(over), self.rows[:, 1] == 0, {}

    def get_state(self) -> np.ndarray:
        reach("get_state")
        return self.rows

    def set_state(self, state: np.ndarray) -> None:
        self.rows = state.copy()


class Halved(gymnasium.RewardWrapper[Any, Any]):
    def reward(self, reward: Any) -> float:
        return reward / 2


class Smoothed(gymnasium.RewardWrapper[Any, Any]):
    """Holds state within an episode, and offers none."""

    def reset(self, **arguments: Any) -> Any:
        self.mean = 0.0
        return super().reset(**arguments)

    def reward(self, reward: Any) -> float:
        self.mean += (reward - self.mean) / 2
        return self.mean


class Watcher:
    def on_episode_end(self, run: Any, episode: Any) -> None:
        reach("callback")

    on_evaluation = on_episode_end


class Curriculum:
    episodes = 0

    def on_episode_end(self, run: Any, episode: Any) -> None:
        self.episodes += 1
        run.set_attribute("inflow", 0.01 * self.episodes * random.random())
        run.log("episodes", self.episodes)
        reach("callback")

    def get_state(self) -> int:
        reach("get_state")
        return self.episodes

    def set_state(self, state: int) -> None:
        self.episodes = state
