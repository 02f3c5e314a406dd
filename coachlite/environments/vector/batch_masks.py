"""A Gymnasium `VectorEnv`'s action masks, as an array with a row for each copy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from coachlite.config.sections import EnvSettings
from coachlite.environments import batched
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import (
    KEY,
    LATE_MASK,
    MaskReader,
    given_mask,
    mask_row,
    refuse_unread_mask,
    with_lists_of_rows,
)
from coachlite.environments.spaces.selection import item_mask
from coachlite.environments.strictness import refuse_if_strict
from coachlite.errors import PresetError

_UNKNOWN_FINAL = (
    "A truncated episode's last action mask is unknown, since the vector environment resets in the same "
    "step, and this agent bootstraps from the best action that is allowed there. Give that mask in "
    "info['final_info']['action_mask'], or reset as AutoresetMode.NEXT_STEP says."
)


class BatchMasks:
    """At the first reset, a `MaskReader` of the first copy decides where all the copies' masks are."""

    def __init__(self, env: Any, spaces: Spaces, settings: EnvSettings) -> None:
        self._env, self._spaces, self._strict = env, spaces, settings.strict
        self._selects = spaces.actions.selects is not None
        self._searches = settings.action_mask == "auto"
        self._method = batched.mask_method(env) if self._searches else None
        self._source: str | None = None
        self._has_searched = False

    def __call__(
        self, observation: Any, encoded: np.ndarray, info: dict[str, Any], is_idle: np.ndarray
    ) -> np.ndarray | None:
        """The masks of the copies that `is_idle` marks may allow nothing."""
        actions = self._spaces.actions
        if not actions.discrete:
            return None
        if not self._has_searched:
            self._source, self._has_searched = self._find_source(observation, info), True
        given: Any = info.get(KEY)
        if not (self._source or self._spaces.masked or self._selects):
            if given is not None:
                raise PresetError(LATE_MASK)
            return None
        if self._source == "method":
            given = self._method()  # type: ignore[misc]
        elif self._source == "observation":
            given = self._observed(observation)
        if self._selects or (isinstance(given, Mapping) and not _has_plain_arrays(given)):
            is_given = np.broadcast_to(info.get(f"_{KEY}", True), len(encoded))
            given = [mask_row(given, row) if is_given[row] else None for row in range(len(encoded))]
        if self._selects:
            rows: Any = zip(encoded, given, is_idle, strict=True)
            return np.array([item_mask(self._spaces, row, own, episode_over=idle) for row, own, idle in rows])
        if given is None:
            return np.ones((len(is_idle), actions.size), bool)
        if batched.is_list_of_rows(given):
            rows = zip(given, is_idle, strict=True)
            return np.array([actions.encode_mask(row, episode_over=idle) for row, idle in rows])
        return actions.encode_masks(given, may_be_empty=is_idle | ~np.asarray(info.get(f"_{KEY}", True)))

    def _find_source(self, observations: Any, info: dict[str, Any]) -> str | None:
        method = self._method
        reader = MaskReader(
            self._env.single_action_space,
            method and (lambda: mask_row(method(), 0)),
            {KEY: mask_row(self._observed(observations), 0)} if self._searches else None,
            info,
            selects=self._selects,
        )
        if self._spaces.masked:  # the mask fitted when there was one copy
            refuse_unread_mask(reader.fault, strict=True)
        return reader.source

    def _observed(self, observations: Any) -> Any:
        return with_lists_of_rows(given_mask(observations), self._env.single_action_space)

    def final(
        self, observations: Any, row: int, encoded: np.ndarray, info: dict[str, Any], *, is_needed: bool
    ) -> np.ndarray:
        """The last mask of a copy that was reset in the same step, from `final_obs` or its `final_info`."""
        mask = info.get(KEY)
        is_observed = self._source == "observation" or self._spaces.mask_in_observation
        if mask is None and observations is not None and is_observed:
            is_rows = batched.is_list_of_rows(observations)
            mask = given_mask(observations[row]) if is_rows else mask_row(self._observed(observations), row)
        # Gymnasium's own vectors pass on the whole last `info`, in which no mask means that all is allowed.
        is_passed_on = self._source == "info" and isinstance(
            self._env.unwrapped, SyncVectorEnv | AsyncVectorEnv
        )
        if mask is None and is_needed and self._spaces.masked and not is_passed_on:
            refuse_if_strict(_UNKNOWN_FINAL, strict=self._strict)
        if self._selects:
            return item_mask(self._spaces, encoded, mask, episode_over=True)
        return self._spaces.actions.encode_mask(mask, episode_over=True)


def _has_plain_arrays(masks: Any) -> bool:
    """Gymnasium's vectors keep a copy's tuple or None as an object, and mark under `_key` who has `key`."""
    if isinstance(masks, Mapping):
        return all(
            np.all(part) if str(key).startswith("_") else _has_plain_arrays(part)
            for key, part in masks.items()
        )
    return not batched.is_list_of_rows(masks)
