"""From a Gymnasium `VectorEnv`'s observations and `info` to the arrays that an agent acts on."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from coachlite.config.sections import EnvSettings
from coachlite.environments import batched
from coachlite.environments.spaces.checks import ActionSpaceCheck, ObservationCheck
from coachlite.environments.spaces.description import Situation, Spaces, stack
from coachlite.environments.spaces.masks import (
    KEY,
    LATE_MASK,
    given_mask,
    mask_in,
    mask_row,
    with_lists_of_rows,
)
from coachlite.environments.spaces.selection import item_mask
from coachlite.environments.spaces.sets import equally_wide
from coachlite.errors import PresetError, UserCodeError

log = logging.getLogger(__name__)

_SUSPICIOUS_FINALS = 4


class BatchReader:
    """Encodes and checks for all the copies at once, as `Runner` does for one."""

    def __init__(self, env: Any, spaces: Spaces, settings: EnvSettings) -> None:
        self.env, self.spaces = env, spaces
        checks, self._selects = settings.check_spaces, spaces.actions.selects is not None
        self._check_observation = ObservationCheck(spaces.observations) if checks else None
        self._check_actions = ActionSpaceCheck(env.single_action_space) if checks else None
        finds_masks = spaces.masked and settings.action_mask == "auto"
        self._mask_method = batched.mask_method(env) if finds_masks else None
        self._reads_observation = finds_masks
        self._warnings: set[str] = set()
        self._finals_like_resets: int | None = 0  # until one has been unlike
        self._gave_masks: bool | None = None  # in `info`, at the first reset

    def __call__(
        self,
        observation: Any,
        info: dict[str, Any],
        *,
        starts: np.ndarray,
        over: np.ndarray,
    ) -> Situation:
        """`over` marks the copies whose episode has ended."""
        spaces, count = self.spaces, self.env.num_envs
        if self._check_observation:
            self._check_observation(observation)
        if self._check_actions and not (spaces.masked or self._selects):
            self._check_actions(self.env.single_action_space)
        encoded = spaces.observations.encode_batch(observation, count)
        mask = self._masks(observation, encoded, info, over)
        measurements = None
        if spaces.measurements_size:
            measurements = np.array(info["measurements"], np.float32).reshape(count, -1)
        return _finite(Situation(encoded, mask, measurements, starts))

    def after_masked_reset(
        self, observation: Any, info: dict[str, Any], before: Situation, ended: np.ndarray
    ) -> Situation:
        """The rows of the copies that were reset."""
        now = self(observation, info, starts=ended, over=~ended)
        after, earlier = equally_wide([now.observation[~ended], before.observation[~ended]])
        if not np.array_equal(after, earlier):
            self._warn(
                "The vector environment's reset changed the observations of copies that are not in "
                "options['reset_mask']. If it resets those too, learning will be wrong."
            )
        return now.rows(ended)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message)

    def _masks(
        self, observation: Any, encoded: np.ndarray, info: dict[str, Any], is_idle: np.ndarray
    ) -> np.ndarray | None:
        actions = self.spaces.actions
        given: Any = info.get(KEY)
        if self._gave_masks is None:
            self._gave_masks = given is not None
        if not (self.spaces.masked or self._selects):
            if given is not None and not self._gave_masks and actions.discrete:
                raise PresetError(LATE_MASK)
            return None
        if not self._gave_masks and self._mask_method and not self.spaces.mask_in_observation:
            given = self._mask_method()
        elif not self._gave_masks and self._reads_observation and isinstance(observation, Mapping):
            given = self._observed_masks(observation)
        if self._selects or (isinstance(given, Mapping) and not _has_plain_arrays(given)):
            is_given = np.broadcast_to(info.get(f"_{KEY}", True), len(encoded))
            given = [mask_row(given, row) if is_given[row] else None for row in range(len(encoded))]
        if self._selects:
            rows: Any = zip(encoded, given, is_idle, strict=True)
            return np.array([item_mask(self.spaces, row, own, episode_over=idle) for row, own, idle in rows])
        if given is None:
            return np.ones((len(is_idle), actions.size), bool)
        if batched.is_list_of_rows(given):
            rows = zip(given, is_idle, strict=True)
            return np.array([actions.encode_mask(row, episode_over=idle) for row, idle in rows])
        return actions.encode_masks(given, may_be_empty=is_idle | ~np.asarray(info.get(f"_{KEY}", True)))

    def _observed_masks(self, observations: Any) -> Any:
        return with_lists_of_rows(given_mask(observations), self.env.single_action_space)

    def finals(
        self, info: dict[str, Any], before: Situation, ended: np.ndarray, *, is_needed: np.ndarray
    ) -> Situation:
        """The true last rows of the episodes that ended, from a step that also reset them.

        Nothing is learned from what follows a termination, so if that is not given, `before` will do.
        """
        spaces, last = self.spaces, before.rows(ended)
        observations, infos = batched.final_observations(info, is_needed), info.get("final_info")
        if batched.is_list_of_rows(observations):
            encoded = [
                spaces.observations.encode(observations[row])
                if observations[row] is not None or is_needed[row]
                else earlier
                for earlier, row in zip(last.observation, ended.tolist(), strict=True)
            ]
            last = last._replace(observation=stack(encoded))
        elif observations is not None:
            last = last._replace(
                observation=spaces.observations.encode_batch(observations, self.env.num_envs, ended)
            )
        masks = []
        if last.action_mask is not None or last.measurements is not None:
            for position, row in enumerate(ended.tolist()):
                own = {} if infos is None else batched.row_of(infos, row)
                if last.action_mask is not None:
                    mask = own.get(KEY, self._final_mask(observations, row))
                    if mask is None and is_needed[row] and spaces.masked:
                        self._warn(
                            "A truncated episode's last mask is unknown, so every action counts as allowed "
                            "there. Give it in info['final_info']['action_mask']."
                        )
                    masks.append(
                        item_mask(spaces, last.observation[position], mask, episode_over=True)
                        if self._selects
                        else spaces.actions.encode_mask(mask, episode_over=True)
                    )
                if last.measurements is not None and "measurements" in own:
                    last.measurements[position] = np.ravel(own["measurements"])
        return _finite(last._replace(action_mask=np.array(masks)) if masks else last)

    def check_finals(self, before: np.ndarray, final: np.ndarray, first: np.ndarray) -> None:
        """The observations around the last step of truncated episodes, and the first of the next ones."""
        if self._finals_like_resets is None or not np.array_equal(final, first):
            self._finals_like_resets = None
            return
        self._finals_like_resets += int((before != final).any(1).sum())
        if self._finals_like_resets >= _SUSPICIOUS_FINALS:
            self._warn(
                "info['final_obs'] has so far always been the next episode's first observation. If the reset "
                "overwrites that array, copy it first, or learning will be wrong."
            )

    def _final_mask(self, observations: Any, row: int) -> Any:
        actions = self.spaces.actions
        is_as_given = (
            (self._selects or actions.has_parts) and self._reads_observation and not self._gave_masks
        )
        if observations is None or not (self.spaces.mask_in_observation or is_as_given):
            return None
        is_rows = batched.is_list_of_rows(observations)
        if is_as_given and is_rows:
            return given_mask(observations[row])
        if is_as_given:
            return mask_row(self._observed_masks(observations), row)
        return mask_in(observations[row] if is_rows else batched.row_of(observations, row), actions.size)


def _has_plain_arrays(masks: Any) -> bool:
    """Gymnasium's vectors keep a copy's tuple or None as an object, and mark under `_key` who has `key`."""
    if isinstance(masks, Mapping):
        return all(
            np.all(part) if str(key).startswith("_") else _has_plain_arrays(part)
            for key, part in masks.items()
        )
    return not batched.is_list_of_rows(masks)


def _finite(situation: Situation) -> Situation:
    for name in ("observation", "measurements"):
        values = getattr(situation, name)
        if values is not None and values.dtype != np.uint8 and not np.isfinite(values).all():
            row, position = np.argwhere(~np.isfinite(values))[0]
            raise UserCodeError(f"the {name} of a copy holds {values[row, position]} at position {position}")
    return situation
