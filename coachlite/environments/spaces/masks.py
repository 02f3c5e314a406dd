"""Finding and reading action masks, for a single environment, a batched one and each agent of a game."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.environments.methods import accepts
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError, UserCodeError

KEY = "action_mask"  # in `info`, and in a Dict observation
METHOD = "action_masks"  # sb3-contrib's name
LATE_MASK = (
    "The environment gives info['action_mask'] now, but did not at the first reset of training. "
    "Give it from every reset."
)


class MaskReader:
    """Decides at the first reset where the masks are: `source` is "info", "method", "observation" or None.

    A mask that does not fit the actions may be meant for others, as under a wrapper that changes them, so
    the next place is tried. `method` is whatever the environment has under the name `action_masks`.
    """

    def __init__(
        self,
        action_space: Any,
        method: Any,
        observation: Any,
        info: dict[str, Any],
        *,
        frames: int = 1,
        selects: bool = False,
    ) -> None:
        self.source: str | None = None
        self._faults: list[str] = []
        self._method = method
        self._frames = frames
        self._selects = selects  # so that a mask may be of any length
        if info.get(KEY) is not None:
            self.source = "info"
        elif actions := _with_choices(action_space):
            self._actions, self._size = actions, actions.size
            if method is not None and self._method_fits():
                self.source = "method"
            elif self._observation_fits(observation):
                self.source = "observation"

    @property
    def fault(self) -> str | None:
        """Why no mask is read, although the environment has one."""
        return self._faults[0] if self._faults and not self.source else None

    def _method_fits(self) -> bool:
        if not accepts(self._method):
            self._faults.append(f"{METHOD} is not a method without arguments")
            return False
        try:
            mask = self._method()
        except NotImplementedError:
            return False
        except UserCodeError as error:
            self._faults.append(str(error))
            return False
        return mask is None or self._fits(f"{METHOD}()", mask)

    def _observation_fits(self, observation: Any) -> bool:
        is_as_given = self._selects or self._actions.has_parts
        mask = given_mask(observation, self._frames if is_as_given else 1)
        return mask is not None and self._fits(f"observation[{KEY!r}]", mask, self._frames)

    def _fits(self, name: str, mask: Any, frames: int = 1) -> bool:
        fault = None if self._selects else self._fault_of(name, mask, frames)
        self._faults += [fault] if fault else []
        return not fault

    def _fault_of(self, name: str, mask: Any, frames: int) -> str | None:
        if self._actions.has_parts:
            try:
                self._actions.encode_mask(mask, episode_over=True)
            except UserCodeError as error:
                return f"{name} does not fit the actions: {error}"
        elif isinstance(mask, Mapping):
            return f"{name} is a dict, but the action is not"
        elif (entries := sum(map(len, _arrays(mask)))) != frames * self._size:
            return f"{name} has {entries // frames} entries for {self._size} choices"
        return None

    def read(self, observation: Any, info: dict[str, Any], *, episode_over: bool = False) -> Any:
        if self.source == "observation":
            is_as_given = self._selects or self._actions.has_parts
            return given_mask(observation, self._frames) if is_as_given else mask_in(observation, self._size)
        if self.source != "method":
            return info.get(KEY)
        if not episode_over:
            return self._method()
        # sb3-contrib never asks after an episode's last step, so the method need not work there.
        with contextlib.suppress(Exception):
            return self._method()
        return None


def refuse_unread_mask(fault: str | None, *, strict: bool) -> None:
    """`fault` is a `MaskReader`'s, and `strict` is `env.strict`."""
    if fault:
        refuse_if_strict(
            f"The action mask cannot be used, so forbidden actions would be played: {fault}. Give a flag for "
            "each choice. If this is no mask for these actions, set env.action_mask to info.",
            strict=strict,
        )


def _with_choices(action_space: Any) -> Any:
    """None for continuous actions, and for a space that only a wrapper makes usable."""
    try:
        actions = Actions.of(action_space)
    except PresetError:
        return None
    return actions if actions.discrete else None


def given_mask(observation: Any, frames: int = 1) -> Any:
    """As the observation's newest frame holds it, for actions that have parts or select an item."""
    mask = observation.get(KEY) if isinstance(observation, Mapping) else None
    return mask if frames == 1 else mask_row(mask, -1)


def with_lists_of_rows(masks: Any, action_space: Any) -> Any:
    """A vector's tuple has an array for each part or dimension. If the action has none, it has the rows."""
    if isinstance(action_space, spaces.Dict) and isinstance(masks, Mapping):
        return {key: with_lists_of_rows(each, action_space.get(key)) for key, each in masks.items()}
    if isinstance(masks, tuple) and masks:
        if isinstance(action_space, spaces.Tuple) and len(masks) == len(action_space):
            return tuple(map(with_lists_of_rows, masks, action_space))
        if isinstance(action_space, spaces.Dict | spaces.Discrete) and getattr(masks[0], "ndim", 1) < 2:
            return list(masks)
    return masks


def mask_row(masks: Any, row: int) -> Any:
    """One copy's, from arrays with a first axis for the copies, which may stand in dicts and tuples."""
    if isinstance(masks, Mapping):
        has_own = [key for key in masks if f"_{key}" not in masks or masks[f"_{key}"][row]]
        return {key: mask_row(masks[key], row) for key in has_own if not str(key).startswith("_")}
    if isinstance(masks, tuple):
        return tuple(mask_row(part, row) for part in masks)
    return None if masks is None else masks[row]


def holds_mask(part: dict[str, Any]) -> bool:
    """Whether this part of an observation space lies under the mask's key."""
    return bool(part["path"][:1] == [KEY])


def mask_entries(observation: Any) -> int:
    """How many values the observation has under the mask's key. Those of a Dict have no agreed order."""
    mask = given_mask(observation)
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
