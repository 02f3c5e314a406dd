"""Per-step checks for violations of the declared spaces that would otherwise spoil learning silently."""

from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.masks import KEY
from coachlite.environments.spaces.nesting import leaves
from coachlite.environments.spaces.observations import (
    Observations,
    part_name,
    part_of,
    require_numbers,
    sequence_of,
)
from coachlite.errors import UserCodeError

# The pixels of an image that was divided by 255, or standardised, stay below this value.
_MAX_SCALED_PIXEL = 16
# Inputs that are declared as 0 or 1 are not normalised, so a value above this would dominate the others.
_LARGEST_FLAG = 10

_OPT_OUT = "To skip this check, set env.check_spaces to false."


def require_observation(observation: Any) -> Any:
    if observation is None:
        raise UserCodeError(
            "the observation is None, which only a step that terminates the episode may give. "
            "After a truncation, the agent needs the observation to estimate the remaining return."
        )
    return observation


def require_finite(
    name: str, values: np.ndarray, layout: Observations | None = None, *, copies: Any = None
) -> np.ndarray:
    """Returns `values`, which are one row or a batch, or raises if any of them is NaN or infinite.

    The other arguments improve the error message. `layout` names an observation's entries, and `copies` says
    which copy of the environment each row came from.
    """
    if values.dtype != np.uint8 and not np.isfinite(values).all():
        *row, position = index = np.argwhere(~np.isfinite(values))[0].tolist()
        whose = f" of copy {row[0] if copies is None else copies[row[0]]}" if row else ""
        entry = f" ({layout.entry_name(position)})" if layout else ""
        value = values[tuple(index)]
        raise UserCodeError(
            f"the {name}{whose} holds {value} at position {position}{entry}, which is not finite"
        )
    return values


def require_no_dates(observations: Observations, observation: Any) -> None:
    """Raises if the observation holds a date.

    NumPy would cast the date to the time since 1970, which is so large that float32 hides small changes.
    """
    for part in observations.ordinary:
        if part_of(observation, part).dtype.kind in "MO":
            require_numbers(part, sequence_of(observation, part))


class ObservationCheck:
    """Checks that images and 0/1 flags are within their declared range.

    Only these parts are checked, because only their scaling depends on the declared space.
    """

    def __init__(self, observations: Observations) -> None:
        self._images = [part for part in observations.parts if part["kind"] == "image"]
        self._flags = [
            part
            for part in observations.parts
            if part["kind"] == "numbers" and part["path"] in observations.flags and part["path"] != [KEY]
        ]

    @property
    def has_work(self) -> bool:
        return bool(self._images or self._flags)

    def __call__(self, observation: Any) -> Any:
        """Checks the observation, and returns it."""
        require_observation(observation)
        for part in self._images:
            if (image := part_of(observation, part)).dtype.kind == "f":
                self._check_scale(part, image)
        for part in self._flags:
            flags = part_of(observation, part)
            if flags.dtype.kind in "iuf" and (largest := np.abs(flags).max(initial=0)) > _LARGEST_FLAG:
                raise _outside_space(
                    f"{part_name(part)} reaches {largest:g}, but its space holds only 0 and 1. "
                    "Declare a Box with the bounds that it really has."
                )
        return observation

    def _check_scale(self, part: dict[str, Any], image: np.ndarray) -> None:
        largest = np.abs(image).max(initial=0)
        if largest == 0:  # an all-black image says nothing about the scale
            return
        # A black and white image that was divided by 255 has no fractions, but its largest value is 1.
        if largest <= 1 or (largest < _MAX_SCALED_PIXEL and (image != np.rint(image)).any()):
            raise _outside_space(
                f"{part_name(part)} holds {image.dtype} from {image.min():.3g} to {image.max():.3g}, but its "
                "space says uint8, up to 255. coachlite divides bytes by 255 itself: give it the bytes, or "
                "declare a Box of float32."
            )
        # The image is in the range 0 to 255. Stop checking it, since a later dark frame would look scaled.
        self._images = [other for other in self._images if other is not part]


def _outside_space(fault: str) -> UserCodeError:
    return UserCodeError(f"the observations do not fit their declared space: {fault} {_OPT_OUT}")


class ActionSpaceCheck:
    """Raises if the action space changes during a run, because the network's outputs are fixed."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._known: tuple[Any, ...] | None = None  # `_extent` of the last space that passed the check

    def __call__(self, space: Any) -> None:
        if type(space) is spaces.Discrete and (space.n, space.start) == self._known:
            return
        if (extent := _extent(space)) == self._known:
            return
        if extent and _is_same(Actions.of(space), self._actions):
            self._known = extent
            return
        remedy = (
            "Declare every action once, and forbid some with a mask: info['action_mask'] or action_masks()."
            if self._actions.discrete
            else "Masks serve only discrete actions: declare the widest bounds once, and clip in step."
        )
        raise UserCodeError(
            f"the action space has changed to {space!r:.80}, but the agent's actions are {self._actions}. "
            f"{remedy} {_OPT_OUT}"
        )


def _extent(space: Any) -> tuple[Any, ...]:
    """Returns the space's bounds or sizes, which are far quicker to compare than the space itself."""
    if isinstance(space, spaces.Box):
        return space.low.tobytes(), space.high.tobytes()
    if isinstance(space, spaces.Discrete):
        return space.n, space.start
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.tobytes(), space.start.tobytes()
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return tuple((path, _extent(leaf)) for path, leaf in leaves(space))
    return (space.shape,) if isinstance(space, spaces.MultiBinary) else ()


def _is_same(first: Actions, second: Actions) -> bool:
    """Returns whether two action spaces are equal, ignoring their dtypes."""
    forms = [
        [(path, leaf.kind, np.shape(leaf.low)) for path, leaf in each.leaves] for each in (first, second)
    ]
    return forms[0] == forms[1] and np.allclose(
        [first.low, first.high], [second.low, second.high], rtol=1e-6, atol=0
    )
