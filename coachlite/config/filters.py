"""`env.filters` and `env.wrappers`: what stands between a simulator and the agent."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from coachlite.config.settings import (
    Count,
    Keywords,
    NonNegative,
    Number,
    PositiveCount,
    ReferenceOrObject,
    Settings,
)

Side = Annotated[PositiveCount, Field(le=4096)]


class CropSettings(Settings):
    """Pixels to cut from each edge."""

    top: Count = 0
    """Rows cut from the top."""
    bottom: Count = 0
    """Rows cut from the bottom."""
    left: Count = 0
    """Columns cut from the left."""
    right: Count = 0
    """Columns cut from the right."""


class FilterSettings(Settings):
    """Applied in this order. The first three change every image in the observation."""

    crop: CropSettings | None = None
    """Pixels to cut from the edges: `{top, bottom, left, right}`."""
    grey: bool = False
    """Turn colour images grey."""
    resize: Annotated[tuple[Side, ...], Field(min_length=2, max_length=2)] | None = None
    """`[height, width]` to which images are resized."""
    frame_stack: Annotated[PositiveCount, Field(le=1024)] = 1
    """How many of the latest observations the agent sees, along a new first axis."""
    reward_scale: Number = 1
    """For learning, multiply rewards by this."""
    reward_clip: NonNegative | None = None
    """For learning, then clip rewards to between minus this and this."""
    terminal_on_life_loss: bool = False
    """For learning, end the episode when `info["lives"]` falls. The game itself goes on."""

    @property
    def changes_images(self) -> bool:
        return bool(self.crop or self.grey or self.resize)

    @property
    def changes_observations(self) -> bool:
        return self.changes_images or self.frame_stack > 1

    def learned_rewards(self, rewards: np.ndarray) -> np.ndarray:
        scaled, bound = rewards * self.reward_scale, self.reward_clip
        return scaled if bound is None else np.clip(scaled, -bound, bound)


def with_defaults(**defaults: Any) -> BeforeValidator:
    """An environment type's own defaults, of which a preset may override each singly."""
    return BeforeValidator(lambda given: defaults | given if isinstance(given, dict) else given)


class WrapperSettings(Settings):
    """A Gymnasium wrapper. `module:Class` alone stands for `{type: module:Class}`."""

    type: ReferenceOrObject
    """`module:Class`, which is called with the environment."""
    kwargs: Keywords = {}
    """Its further arguments."""

    @model_validator(mode="before")
    @classmethod
    def _from_name_alone(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.kwargs.items())
        return f"{self.type}({arguments})" if arguments else self.type
