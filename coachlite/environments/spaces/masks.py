"""Action masks that an environment gives by a method or in its observation, and not in `info`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.environments.spaces.actions import Actions

KEY = "action_mask"  # in `info`, and in a Dict observation
METHOD = "action_masks"  # sb3-contrib's name
LATE_MASK = (
    "The environment gives info['action_mask'] now, but did not at the first reset of training. "
    "Give it from every reset."
)


class MaskReader:
    """Decides at the first reset where the masks are: `source` is "info", "method", "observation" or None.

    A mask that does not fit the actions may be meant for others, as under a wrapper that changes them.
    It is passed over, and `warnings` says so.
    """

    def __init__(
        self,
        action_space: Any,
        method: Callable[[], Any] | None,
        observation: Any,
        info: dict[str, Any],
        *,
        frames: int,
    ) -> None:
        self.source: str | None = None
        self.warnings: list[str] = []
        self._method: Any = method
        if info.get(KEY) is not None:
            self.source = "info"
        elif isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            self._size = Actions.of(action_space).size
            if method and self._method_fits():
                self.source = "method"
            elif found := mask_entries(observation):
                self.source = "observation" if self._fits(f"observation[{KEY!r}]", found, frames) else None

    def _method_fits(self) -> bool:
        try:
            mask = self._method()
        except NotImplementedError:
            return False
        return mask is None or self._fits(f"{METHOD}()", sum(map(len, _arrays(mask))))

    def _fits(self, name: str, entries: int, frames: int = 1) -> bool:
        if entries != frames * self._size:
            self.warnings.append(
                f"{name} has {entries // frames} entries for {self._size} choices, so it is not used as a "
                "mask. Give a flag for each choice, or set env.action_mask to info."
            )
        return entries == frames * self._size

    def read(self, observation: Any, info: dict[str, Any], *, episode_over: bool = False) -> Any:
        if self.source == "observation":
            return mask_in(observation, self._size)
        if self.source != "method":
            return info.get(KEY)
        if not episode_over:
            return self._method()
        # sb3-contrib never asks after an episode's last step, so the method need not work there.
        with contextlib.suppress(Exception):
            return self._method()
        return None


def holds_mask(part: dict[str, Any]) -> bool:
    """Whether this part of an observation space lies under the mask's key."""
    return bool(part["path"][:1] == [KEY])


def mask_entries(observation: Any) -> int:
    """How many values the observation has under the mask's key. Those of a Dict have no agreed order."""
    mask = observation.get(KEY) if isinstance(observation, Mapping) else None
    return 0 if mask is None or isinstance(mask, Mapping) else sum(map(len, _arrays(mask)))


def mask_in(observation: Any, choices: int) -> np.ndarray | None:
    """The observation's flat mask, which in a stack of frames is the newest."""
    if not (isinstance(observation, Mapping) and observation.get(KEY) is not None):
        return None
    arrays = list(_arrays(observation[KEY]))
    frames, rest = divmod(sum(map(len, arrays)), choices)
    return np.concatenate(
        arrays if rest or not frames else [array[-len(array) // frames :] for array in arrays]
    )


def _arrays(mask: Any) -> Iterator[np.ndarray]:
    """Gymnasium writes a mask for several dimensions as a tuple, with an array for each."""
    if isinstance(mask, Mapping):  # a Tuple that was rebuilt from its parts' paths
        mask = list(mask.values())
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        for part in mask:
            yield from _arrays(part)
    else:
        yield np.ravel(mask)
