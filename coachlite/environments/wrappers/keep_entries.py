"""A wrapper that hides part of the observation, so that a task needs memory."""

from typing import Any

import gymnasium


class KeepEntries(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Shows only the entries at `indices` of a vector observation."""

    def __init__(self, env: gymnasium.Env[Any, Any], indices: list[int]) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self.indices = indices
        self.observation_space = gymnasium.spaces.Box(
            space.low[indices], space.high[indices], dtype=space.dtype
        )

    def observation(self, observation: Any) -> Any:
        return observation[self.indices]
