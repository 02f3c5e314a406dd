"""Checks, at every step, for breaches of the declared spaces that would spoil learning unnoticed."""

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

# An image that was divided by 255, or standardised, stays below this.
_DARK = 16
# Flags are not normalised, so one beyond this would outweigh every other input.
_LARGEST_FLAG = 10

_OPT_OUT = "To go on regardless, set env.check_spaces to false."


def require_observation(observation: Any) -> Any:
    if observation is None:
        raise UserCodeError(
            "the observation is None, which only a step that terminates the episode may give. "
            "After a truncation too, the agent needs it to judge what would have followed."
        )
    return observation


def require_finite(
    name: str, values: np.ndarray, layout: Observations | None = None, *, copies: Any = None
) -> np.ndarray:
    """Returns the values, which are one row or a batch with a row for each of `copies`, by default all.

    With an observation's `layout`, an error names the entry.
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
    """NumPy casts its dates to the time since 1970, which is too large for float32 to show changes."""
    for part in observations.ordinary:
        if part_of(observation, part).dtype.kind in "MO":
            require_numbers(part, sequence_of(observation, part))


class ObservationCheck:
    """Checks the range of images and flags, the only parts whose scaling relies on the declared space."""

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
        """Returns the observation."""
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
        if largest == 0:  # black on any scale
            return
        # A black and white image that was divided by 255 has no fractions, but its largest value is 1.
        if largest <= 1 or (largest < _DARK and (image != np.rint(image)).any()):
            raise _outside_space(
                f"{part_name(part)} holds {image.dtype} from {image.min():.3g} to {image.max():.3g}, but its "
                "space says uint8, up to 255. coachlite divides bytes by 255 itself: give it the bytes, or "
                "declare a Box of float32."
            )
        # The image is on the scale of bytes. It is not checked again, since a later frame may be dark.
        self._images = [other for other in self._images if other is not part]


def _outside_space(fault: str) -> UserCodeError:
    return UserCodeError(f"the observations do not fit their declared space: {fault} {_OPT_OUT}")


class ActionSpaceCheck:
    """The network's outputs are fixed, so the action space must neither be replaced nor changed in place."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._known: tuple[Any, ...] | None = None  # the extent of the last space that passed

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
    """The space's bounds or sizes, which are far quicker to compare than the space."""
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
    """Compares all but the dtypes."""
    forms = [
        [(path, leaf.kind, np.shape(leaf.low)) for path, leaf in each.leaves] for each in (first, second)
    ]
    return forms[0] == forms[1] and np.allclose(
        [first.low, first.high], [second.low, second.high], rtol=1e-6, atol=0
    )
