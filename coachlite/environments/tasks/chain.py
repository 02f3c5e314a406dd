"""A chain of states, after Osband et al. (2016), "Deep exploration via bootstrapped DQN"."""

from typing import Any

import gymnasium
import numpy as np

from coachlite.environments.wrapper import StepResult


class Chain(gymnasium.Env[int, Any]):
    """Walk along a row of states from the second. Pushing against the far end pays 1, the near end `lure`.

    The time limit allows a return of 10. Which action leads onwards differs from state to state, so no
    liking for one action gets there. `layout` seeds that choice, which holds for every episode.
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
