"""Finds an environment's action masks, and encodes them as one flag for each discrete choice.

A mask may be a flat array, a tuple with an array for each dimension, or a dict or tuple that is nested like
the action. In a batch of masks, the first axis of every array counts the copies of the environment.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.environments.layers import accepts
from coachlite.environments.spaces import nesting
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError, UserCodeError

KEY = "action_mask"  # the mask's key in `info` or in a Dict observation
METHOD = "action_masks"  # the method that returns a mask, as in sb3-contrib


class MaskFinder:
    """Finds out at the first reset where the environment gives its masks.

    `source` is "info", "method", "observation" or None. A mask that does not fit the action space is skipped,
    and the next source is tried, because a wrapper may have changed the actions.
    """

    def __init__(
        self,
        settings: Any,
        action_space: Any,
        method: Any,
        observation: Any,
        info: dict[str, Any],
        frames: int = 1,
    ) -> None:
        """Looks for a mask in `info`, then from `method`, and then in the observation.

        `settings` is the `env` section, and `frames` is the number of stacked frames. `method` is the
        environment's attribute `action_masks`, or None if there is none.
        """
        self.source: str | None = None
        self._faults: list[str] = []
        self._method, self._frames = method, frames
        self._any_length = settings.action_selects is not None  # a mask over a set's items has no fixed size
        if info.get(KEY) is not None:
            self.source = "info"
        elif actions := _with_choices(action_space):
            self._actions = actions
            observed = given_mask(observation, frames)
            if method is not None and self._method_fits():
                self.source = "method"
            elif observed is not None and self._fits(f"observation[{KEY!r}]", observed):
                self.source = "observation"

    def refuse_unread(self, *, strict: bool, whose: str = "") -> None:
        """Raises if the environment has masks but none fits the actions. Without `strict`, only warns."""
        if self._faults and not self.source:
            refuse_if_strict(
                f"The action mask cannot be used, so forbidden actions would be played: {whose}"
                f"{self._faults[0]}. Give a flag for each choice. If it is not meant as an action mask, set "
                "env.action_mask to info.",
                strict=strict,
            )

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
        return self._fits(f"{METHOD}()", mask)

    def _fits(self, name: str, mask: Any) -> bool:
        try:
            encode_mask(self._actions, None if self._any_length else mask, episode_over=True, name=name)
        except UserCodeError as error:
            self._faults.append(str(error))
            return False
        return True

    def read(self, observation: Any, info: dict[str, Any], *, episode_over: bool = False) -> Any:
        """Returns the current mask as the environment gives it, or None."""
        if self.source == "observation":
            mask = given_mask(observation, self._frames)
            return mask if mask is None or self._actions.has_parts else flattened(mask)
        if self.source != "method":
            return info.get(KEY)
        if not episode_over:
            return self._method()
        # sb3-contrib never calls the method after an episode's last step, so users' methods may fail there.
        with contextlib.suppress(Exception):
            return self._method()
        return None


def _with_choices(action_space: Any) -> Actions | None:
    """Returns the space's `Actions`, or None if the space is unsupported or has no discrete part."""
    try:
        actions = Actions.of(action_space)
    except PresetError:
        return None
    return actions if actions.discrete else None


def given_mask(observation: Any, frames: int = 1) -> Any:
    """Returns the mask in a Dict observation, or None. With stacked `frames`, returns the newest mask."""
    mask = observation.get(KEY) if isinstance(observation, Mapping) else None
    return mask if frames == 1 else mask_row(mask, -1)


def holds_mask(part: dict[str, Any]) -> bool:
    """Returns whether this part of an observation lies under the key `action_mask`."""
    return bool(part["path"][:1] == [KEY])


def newest_frame(arrays: Sequence[Any], choices: int) -> list[Any]:
    """Keeps only the newest frame in each flat array or tensor of a frame-stacked mask.

    If the arrays' total length is not a multiple of `choices`, they are returned whole, and `encode_mask`
    refuses them later.
    """
    frames, rest = divmod(sum(each.shape[-1] for each in arrays), choices)
    return [each if rest or not frames else each[..., -each.shape[-1] // frames :] for each in arrays]


def encode_mask(actions: Any, mask: Any, episode_over: Any = False, *, name: str = KEY) -> np.ndarray:
    """Returns one flag for each discrete choice. A mask of None allows every choice.

    A mask that forbids every action is an error while the episode runs, and is replaced by all true once the
    episode is over. For a batch, `episode_over` is an array with an entry for each environment. `name` is the
    mask's name in error messages.
    """
    copies = getattr(episode_over, "shape", ())
    if mask is None:
        return np.ones((*copies, actions.size), bool)
    if actions.has_parts and not _is_flat(mask):
        by_leaf = [_leaf_flags(*each, copies) for each in _by_leaf(actions, mask, name)]
        allowed = np.concatenate(by_leaf, -1).astype(bool)
    else:
        allowed = _flags(name, mask, copies).astype(bool)
    if allowed.shape[-1] != actions.size:
        raise UserCodeError(f"{name} has {allowed.shape[-1]} entries for {actions.size} choices")
    has_choice = np.logical_or.reduceat(allowed, actions.discrete.offsets, -1)
    if not has_choice.all():
        is_empty = ~has_choice.all(-1)
        if (is_stuck := is_empty & np.logical_not(episode_over)).any():
            whom = f"copy {is_stuck.argmax()} " if copies else ""
            raise UserCodeError(f"{name} allows {whom}no action, yet the episode goes on")
        allowed[is_empty] = True
    return allowed


def item_flags(actions: Actions, mask: Any, copies: tuple[int, ...] = ()) -> np.ndarray | None:
    """Returns the environment's mask over a set's items as flags of any length, or None without a mask."""
    if mask is not None and actions.has_parts and not _is_flat(mask):
        _, _, mask = _by_leaf(actions, mask, KEY)[0]
    return None if mask is None else _flags(KEY, mask, copies).astype(bool)


def _is_flat(mask: Any) -> bool:
    """Returns whether the mask is one flat array of flags, and not nested like the action."""
    if isinstance(mask, tuple | list):
        return all(map(np.isscalar, mask))
    return isinstance(mask, np.ndarray)


def _by_leaf(actions: Actions, mask: Any, name: str) -> list[tuple[str, Any, Any]]:
    """Returns (name for errors, `Actions`, mask) for each discrete part of a Dict or Tuple action."""
    structure = actions.description["structure"]
    with_choices = list(dict.fromkeys(path[0] for path, leaf in actions.leaves if leaf.discrete))
    if isinstance(mask, tuple | list) and "keys" not in structure and len(mask) == len(with_choices):
        # The mask lists only the Tuple's discrete parts, so key each entry by its position in the Tuple.
        mask = dict(zip(with_choices, mask, strict=True))
    try:
        given = nesting.taken_apart(structure, mask)
    except ValueError as error:
        raise UserCodeError(f"{name} must have the action's structure, but {error}") from None
    return [
        (name + nesting.subscripts(path), leaf, own)
        for (path, leaf), own in zip(actions.leaves, given, strict=True)
        if leaf.discrete
    ]


def _leaf_flags(name: str, leaf: Any, mask: Any, copies: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones((*copies, leaf.size), bool)
    values = _flags(name, mask, copies)
    if set(leaf.sizes) == {2} and leaf.kind == "multi-discrete" and values.shape[-1] == len(leaf.sizes):
        if values.dtype == bool:
            raise UserCodeError(
                f"{name} has a truth value for each switch, which is ambiguous. As for Gymnasium's sample, "
                "give integers: 0 or 1 forces that value, and 2 allows both"
            )
        values = np.stack([values != 1, values != 0], -1).reshape(*copies, -1)
    if values.shape[-1] != leaf.size:
        raise UserCodeError(f"{name} has {values.shape[-1]} entries for {leaf.size} choices")
    return values


def _flags(name: str, mask: Any, copies: tuple[int, ...]) -> np.ndarray:
    """Flattens a mask, or a tuple with a mask for each dimension, along the last axis."""
    if type(mask) is not np.ndarray and isinstance(mask, Mapping):
        raise UserCodeError(f"{name} is a dict, but the action is not")
    if not copies:
        return flattened(mask)
    if isinstance(mask, tuple):
        return np.concatenate([_flags(name, each, copies) for each in mask], 1)
    if np.shape(mask)[:1] != copies:
        raise UserCodeError(f"{name} has shape {np.shape(mask)}, for {copies[0]} copies")
    return np.reshape(mask, (*copies, -1))


def flattened(mask: Any) -> np.ndarray:
    return mask.flatten() if type(mask) is np.ndarray else np.concatenate(flat_arrays(mask))


def flat_arrays(mask: Any) -> list[np.ndarray]:
    """Returns the arrays in one environment's mask, each flattened.

    A dict is read like a tuple, because `nesting.nested` turns a Tuple into a dict.
    """
    if isinstance(mask, Mapping):
        mask = list(mask.values())
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return [array for part in mask for array in flat_arrays(part)]
    return [np.ravel(mask)]


def with_lists_of_rows(masks: Any, action_space: Any) -> Any:
    """In a batch of masks, replaces each tuple that has one mask per environment with a list.

    Any tuple that remains then has one array for each part or dimension of the action.
    """
    if isinstance(action_space, spaces.Dict) and isinstance(masks, Mapping):
        return {key: with_lists_of_rows(each, action_space.get(key)) for key, each in masks.items()}
    if isinstance(masks, tuple) and masks:
        if isinstance(action_space, spaces.Tuple) and len(masks) == len(action_space):
            return tuple(map(with_lists_of_rows, masks, action_space))
        if isinstance(action_space, spaces.Dict | spaces.Discrete) and getattr(masks[0], "ndim", 1) < 2:
            return list(masks)
    return masks


def mask_row(masks: Any, row: int) -> Any:
    """Returns one environment's mask from a batch of masks.

    In a batched dict, Gymnasium adds a key `_x` that says which environments have the key `x`.
    """
    if isinstance(masks, Mapping):
        has_own = [key for key in masks if f"_{key}" not in masks or masks[f"_{key}"][row]]
        return {key: mask_row(masks[key], row) for key in has_own if not str(key).startswith("_")}
    if isinstance(masks, tuple):
        return tuple(mask_row(part, row) for part in masks)
    return None if masks is None else masks[row]


def is_regular(masks: Any) -> bool:
    """Returns whether a batch of masks is numeric and has every environment's mask.

    Such a batch can be encoded in one call.
    """
    if isinstance(masks, Mapping):
        return all(
            np.all(part) if str(key).startswith("_") else is_regular(part) for key, part in masks.items()
        )
    return not (isinstance(masks, list) or (isinstance(masks, np.ndarray) and masks.dtype == object))
