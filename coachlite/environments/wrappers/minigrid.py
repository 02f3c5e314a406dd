"""Adapting MiniGrid's observations: the mission is text, and the "image" is a grid of category codes."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

MISSION_NOTICE = (
    "MiniGrid's mission is text, and the agent does not see it. If it differs between episodes, add "
    "minigrid.wrappers:DictObservationSpaceWrapper to env.wrappers, which numbers its words."
)
# MiniGrid's default view shape, and its numbers of objects, colours and states. A dataset needs these when
# MiniGrid is not installed.
VIEW, CHOICES = (7, 7, 3), (11, 6, 3)


def has_mission(space: Any) -> bool:
    return isinstance(space, spaces.Dict) and type(space.get("mission")).__name__ == "MissionSpace"


def grid_of_codes(shape: tuple[int, ...], choices: Sequence[int]) -> Any:
    return spaces.MultiDiscrete(np.broadcast_to(choices, shape), np.uint8)


def without_mission(env: Any) -> gymnasium.Env[Any, Any]:
    from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX

    kept = {key: space for key, space in env.observation_space.items() if key != "mission"}
    if kept.get("image") is env.unwrapped.observation_space["image"]:  # no wrapper replaced the grid
        choices = [len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX)]
        kept["image"] = grid_of_codes(kept["image"].shape, choices)
    return TransformObservation(env, lambda seen: {key: seen[key] for key in kept}, spaces.Dict(kept))
