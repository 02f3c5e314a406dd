"""The documented attributes of an `EnvironmentWrapper` that follow from its spaces."""

import math
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.nesting import leaves


class SpaceDescriptions:
    """Each attribute is computed at its first use. A subclass may assign its own instead."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]

    @cached_property
    def discrete_controls(self) -> bool:
        return not any(isinstance(leaf, gymnasium.spaces.Box) for _, leaf in leaves(self.action_space))

    @cached_property
    def action_space_size(self) -> int:
        """The number of choices of a Discrete space, and otherwise the number of dimensions."""
        if isinstance(self.action_space, gymnasium.spaces.Discrete):
            return int(self.action_space.n)
        return sum(math.prod(leaf.shape or ()) for _, leaf in leaves(self.action_space))

    @cached_property
    def action_space_low(self) -> Any:
        return Actions.of(self.action_space).low

    @cached_property
    def action_space_high(self) -> Any:
        return Actions.of(self.action_space).high

    @cached_property
    def action_space_abs_range(self) -> Any:
        return np.maximum(np.abs(self.action_space_low), np.abs(self.action_space_high))

    @cached_property
    def default_action(self) -> Any:
        """The first choice, or the action nearest to zero."""
        if isinstance(self.action_space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
            actions = Actions.of(self.action_space)
            values = [
                leaf.low if leaf.discrete else np.clip(0, leaf.low, leaf.high) for _, leaf in actions.leaves
            ]
            return actions.for_each(np.concatenate(values, None)[None])[0]
        low, high = self.action_space_low, self.action_space_high
        return low if self.discrete_controls else np.clip(np.zeros_like(low), low, high)

    @cached_property
    def is_state_type_image(self) -> bool:
        space = self.observation_space
        return (
            isinstance(space, gymnasium.spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)
        )

    @cached_property
    def width(self) -> int:
        """An image's width, and otherwise the length of the flattened observation."""
        space: Any = self.observation_space
        return space.shape[1] if self.is_state_type_image else gymnasium.spaces.flatdim(space)

    @cached_property
    def height(self) -> int:
        """An image's height, and otherwise 1."""
        space: Any = self.observation_space
        return space.shape[0] if self.is_state_type_image else 1

    @cached_property
    def actions_description(self) -> dict[int, str]:
        """A name for each choice of a Discrete space, and otherwise for each dimension."""
        first = (
            int(self.action_space.start) if isinstance(self.action_space, gymnasium.spaces.Discrete) else 0
        )
        return {action: str(action) for action in range(first, first + self.action_space_size)}

    @cached_property
    def key_to_action(self) -> dict[tuple[Any, ...], Any]:
        """Maps a tuple of key codes, held together, to an action. By default the digits choose actions."""
        if not isinstance(self.action_space, gymnasium.spaces.Discrete):
            return {}
        return {
            (ord(digit),): action
            for digit, action in zip("0123456789", self.actions_description, strict=False)
        }
