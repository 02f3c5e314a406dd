"""Two tasks in which random play seldom finds the reward."""

from typing import Any

import gymnasium
import numpy as np

from coachlite.environments.wrapper import StepResult


class BitFlip(gymnasium.Env[Any, Any]):
    """Flip one bit at each step until all bits match a random goal. Every step that misses the goal costs 1.

    From Andrychowicz et al. (2017), "Hindsight experience replay".
    """

    def __init__(self, bits: int = 15) -> None:
        if type(bits) is not int or bits < 1:
            raise ValueError(f"bits must be a whole number from 1 up, not {bits!r}")
        self.bits = bits
        self.observation_space = gymnasium.spaces.Dict(
            {
                key: gymnasium.spaces.MultiBinary(bits)
                for key in ("observation", "achieved_goal", "desired_goal")
            }
        )
        self.action_space = gymnasium.spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        self._state = self._goal = self._random_bits()
        while np.array_equal(self._state, self._goal):
            self._goal = self._random_bits()
        return self._observe(), {}

    def step(self, action: Any) -> StepResult:
        self._state[action] ^= 1
        self._steps += 1
        solved = bool(self.compute_terminated(self._state, self._goal, {}))
        return self._observe(), solved - 1.0, solved, self._steps >= self.bits, {"is_success": solved}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def _random_bits(self) -> np.ndarray:
        return self.np_random.integers(2, size=self.bits, dtype=np.int8)

    def _observe(self) -> dict[str, np.ndarray]:
        state, goal = self._state, self._goal
        return {"observation": state.copy(), "achieved_goal": state.copy(), "desired_goal": goal.copy()}


class Chain(gymnasium.Env[int, Any]):
    """Walk along a row of states, starting at the second. The far end pays 1, and the near end `lure`.

    The time limit allows a return of 10. Which action leads onwards differs from state to state, so
    repeating one action does not work. `layout` seeds those directions, which are the same in every episode.

    After Osband et al. (2016), "Deep exploration via bootstrapped DQN".
    """

    def __init__(self, length: int = 20, lure: float = 0.001, layout: int = 0) -> None:
        if type(length) is not int or length < 3:
            raise ValueError(f"length must be a whole number from 3 up, not {length!r}")
        self.length = length
        self.lure = float(lure)
        self.onwards = np.random.default_rng(layout).permutation(np.arange(length) % 2).tolist()
        self.observation_space: Any = gymnasium.spaces.Discrete(length)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._steps = 1, 0
        return self._state, {}

    def step(self, action: Any) -> StepResult:
        aim = self._state + (1 if action == self.onwards[self._state] else -1)
        reward = 1.0 if aim == self.length else self.lure if aim < 0 else 0.0
        self._state = min(max(aim, 0), self.length - 1)
        self._steps += 1
        return self._state, reward, False, self._steps >= self.length + 8, {}
