"""Turns an environment's observations and masks into the arrays that an agent acts on.

Single environments, batched environments, each agent of a game and loaded policies all use a `Reader`.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from coachlite.environments.spaces import masks
from coachlite.environments.spaces.checks import (
    ActionSpaceCheck,
    ObservationCheck,
    require_finite,
    require_observation,
)
from coachlite.environments.spaces.description import Spaces, stack
from coachlite.environments.spaces.masks import KEY
from coachlite.environments.spaces.nesting import nested
from coachlite.environments.spaces.observations import Observations, part_name, part_of, sequence_of
from coachlite.environments.spaces.sets import allowed_items
from coachlite.errors import PresetError, UserCodeError

log = logging.getLogger(__name__)


class Reader:
    """Encodes observations and masks, and raises `UserCodeError` for those that do not fit the spaces."""

    def __init__(
        self,
        spaces: Spaces,
        *,
        declared: Observations | None = None,
        action_space: Callable[[], Any] | None = None,
    ) -> None:
        """Sets up the reader. The optional arguments turn on the checks of `env.check_spaces`.

        `declared` describes the environment's own observation space. `action_space` is a function that
        returns the environment's current action space.
        """
        self.spaces, self._observations, self._actions = spaces, spaces.observations, spaces.actions
        self._selects = spaces.actions.selects
        self.has_masks = spaces.has_mask
        check = ObservationCheck(declared) if declared else None
        self._check_observation = check if check and check.has_work else None
        self._action_space, self._check_actions = action_space, ActionSpaceCheck(spaces.actions)

    def expect_masks(self) -> None:
        """Turns on reading masks, so that a policy that was trained without masks still obeys them."""
        self.has_masks = bool(self._actions.discrete)

    def read(self, observation: Any, info: dict[str, Any], episode_over: bool) -> tuple[np.ndarray, Any]:
        """Returns the encoded observation, and the encoded mask from `info` or None if masks are not used."""
        encoded = self._observations.encode(observation)
        # For a few values, Python's sum is several times quicker than two calls into NumPy.
        if not (len(encoded) < 64 and math.isfinite(sum(encoded.tolist()))):
            require_finite("observation", encoded, self._observations)
        if self._check_observation:
            self._check_observation(observation)
        if self.has_masks:  # masks say which actions are allowed, so the action space is not checked
            return encoded, self.mask(info.get(KEY), encoded, episode_over)
        if self._action_space and not episode_over:
            self._check_actions(self._action_space())
        if info.get(KEY) is not None:
            self.refuse_late_mask()
        return encoded, None

    def read_batch(
        self, observations: Any, info: dict[str, Any], episode_over: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        """Like `read`, but for a vector environment. `episode_over` has an entry for each sub-environment."""
        count, given = len(episode_over), info.get(KEY)
        encoded = self._observations.encode_batch(require_observation(observations), count)
        require_finite("observation", encoded, self._observations)
        if self._check_observation:
            self._check_observation(observations)
        if not self.has_masks:
            if self._action_space:
                self._check_actions(self._action_space())
            if given is not None:
                self.refuse_late_mask()
            return encoded, None
        # Under this key, Gymnasium records which copies of the environment gave a mask.
        is_given = info.get(f"_{KEY}", True)
        if self._selects is None and masks.is_regular(given):
            return encoded, masks.encode_mask(self._actions, given, episode_over | np.logical_not(is_given))
        rows = [
            self.mask(masks.mask_row(given, row) if has_own else None, encoded[row], episode_over[row])
            for row, has_own in enumerate(np.broadcast_to(is_given, count))
        ]
        return encoded, np.array(rows)

    def observation(self, observation: Any) -> np.ndarray:
        return require_finite("observation", self._observations.encode(observation), self._observations)

    def mask(self, given: Any, encoded: np.ndarray, episode_over: bool = False) -> np.ndarray:
        """Encodes the environment's mask `given` as a flag for each choice.

        If the action selects an item of a set, there is a flag for each position in the padded set. None
        allows every action. A mask that forbids every action is an error unless the episode is over.
        """
        if self._selects is None:
            return masks.encode_mask(self._actions, given, episode_over)
        present = self._observations.present(encoded, self._selects)
        return allowed_items(present, masks.item_flags(self._actions, given), episode_over)

    def masks_if_any(self, given: list[Any], encoded: Any, episode_over: bool) -> np.ndarray | None:
        """Returns a mask for each row of `encoded`, or None if no row needs a mask."""
        if not self._actions.discrete or (self._selects is None and all(each is None for each in given)):
            return None
        return stack([self.mask(*row, episode_over) for row in zip(given, encoded, strict=True)])

    def refuse_late_mask(self) -> None:
        """Raises because the environment gave a mask now but none at its first reset.

        Does nothing for continuous actions, which have no masks.
        """
        if self._actions.discrete:
            raise PresetError(
                "The environment gives info['action_mask'] now, but did not at the first reset of training. "
                "Give it from every reset."
            )

    def observed_mask(self, observation: Any, frames: int = 1) -> Any:
        """Returns the action mask inside an observation of `frames` stacked frames, or None."""
        if not self._actions.is_one_array:
            return masks.given_mask(observation, frames)
        if (mask := masks.given_mask(observation)) is None:
            return None
        arrays, choices = masks.flat_arrays(mask), self._actions.size
        if self.spaces.mask_in_observation:
            return np.concatenate(masks.newest_frame(arrays, choices))
        # Training did not use the observation's mask, so use it only if its length fits the actions.
        return mask if not isinstance(mask, Mapping) and sum(map(len, arrays)) == choices else None


def warn_of_choices_beyond_the_set(spaces: Spaces, encoded: np.ndarray, given: Any) -> None:
    """Warns if the mask allows an index beyond the last item of the set that the action selects from."""
    if spaces.actions.selects is None or (flags := masks.item_flags(spaces.actions, given)) is None:
        return
    count = np.count_nonzero(spaces.observations.present(encoded, spaces.actions.selects))
    if count and flags[count:].any():
        log.warning(
            "action_mask allows more choices than the set's %d items, and the extra ones are never chosen. "
            "If one stands for waiting, add an item for it.",
            count,
        )


def split_observations(observation: Any, layouts: Iterable[Observations], actions: Any) -> list[Any] | None:
    """Splits a batch into single observations. Returns None if `observation` is not a batch.

    The first of `layouts` that fits is used. In a batch, each part has one more axis than its space, and each
    set is a tuple of sets. A Tuple observation is returned as a dict keyed by position.
    """
    for layout in layouts:
        try:
            arrays = [(part, part_of(observation, part)) for part in layout.ordinary]
            sets = [(each, sequence_of(observation, each.part)) for each in layout.sets]
        except UserCodeError:
            continue
        if all(list(array.shape) == part["shape"] for part, array in arrays) and all(
            each.is_one(value) for each, value in sets
        ):
            return None
        if all(array.ndim and list(array.shape[1:]) == part["shape"] for part, array in arrays) and all(
            isinstance(value, tuple | list | np.ndarray) and all(map(each.is_one, value))
            for each, value in sets
        ):
            pairs = arrays + [(each.part, value) for each, value in sets]
            if len({len(values) for _, values in pairs}) > 1 or not (count := len(pairs[0][1])):
                sizes = ", ".join(f"{part_name(part)} has {len(values)}" for part, values in pairs)
                raise ValueError(f"a batch needs one or more rows, and as many in each part, but {sizes}")
            paths = [part["path"] for part, _ in pairs]
            rows = [nested(paths, (values[row] for _, values in pairs)) for row in range(count)]
            if isinstance(observation, Mapping) and not any(map(masks.holds_mask, layout.parts)):
                own = split_masks(observation.get(KEY), count, f"observation[{KEY!r}]", actions)
                return [row | {KEY: mask} for row, mask in zip(rows, own, strict=True)]
            return rows
    return None


def split_masks(batch: Any, count: int, name: str, actions: Any) -> list[Any]:
    """Splits a batch of masks into `count` masks. The batch may be nested like a Dict or Tuple action."""
    is_structured = isinstance(batch, Mapping) or (
        isinstance(batch, tuple) and any(part is None or getattr(part, "ndim", 0) > 1 for part in batch)
    )
    if not (actions.has_parts and is_structured):
        return split_rows(batch, count, name)
    try:
        return [masks.mask_row(batch, row) for row in range(count)]
    except IndexError:
        raise ValueError(f"{name} has too few rows for {count} observations") from None


def split_rows(values: Any, count: int, name: str) -> list[Any]:
    """Splits `values` into `count` rows. A flat array is read as the rows laid end to end."""
    if values is None:
        return [None] * count
    if len(values) and np.isscalar(values[0]) and len(values) % count == 0:
        return list(np.reshape(values, (count, -1)))
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} rows for {count} observations")
    return list(values)
