"""The bit-flipping task of Andrychowicz et al. (2017), "Hindsight experience replay"."""

from typing import Any

import gymnasium
import numpy as np

from coachlite.environments.wrapper import StepResult


class BitFlip(gymnasium.Env[Any, Any]):
    """Flip one bit a step until all match a random goal. Each step that does not get there costs 1."""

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
