"""Finding the masks and final observations in what a Gymnasium `VectorEnv` returns, for a `Reader`."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from coachlite.config.sections import EnvSettings
from coachlite.environments import batched
from coachlite.environments.spaces.checks import require_finite
from coachlite.environments.spaces.description import PolicyInput, Spaces, stack
from coachlite.environments.spaces.masks import KEY, MaskFinder, given_mask, mask_row, with_lists_of_rows
from coachlite.environments.spaces.reader import Reader
from coachlite.environments.strictness import refuse_if_strict

_UNKNOWN_FINAL = (
    "A truncated episode's last action mask is unknown, since the vector environment resets in the same "
    "step, and this agent bootstraps from the best action that is allowed there. Give that mask in "
    "info['final_info']['action_mask'], or reset as AutoresetMode.NEXT_STEP says."
)


class BatchReader:
    def __init__(self, env: Any, spaces: Spaces, settings: EnvSettings, *, needs_final_masks: bool) -> None:
        self.env, self.spaces, self._settings = env, spaces, settings
        self._needs_final_masks = needs_final_masks
        self._reader = (
            Reader(spaces, declared=spaces.observations, action_space=lambda: env.single_action_space)
            if settings.check_spaces
            else Reader(spaces)
        )
        self._method: Any = batched.mask_method(env) if settings.action_mask == "auto" else None
        self._source: str | None = None  # of the masks, as `MaskFinder` names it
        self._has_searched = not spaces.actions.discrete

    def __call__(
        self, observation: Any, info: dict[str, Any], *, starts: np.ndarray, over: np.ndarray
    ) -> PolicyInput:
        """`over` marks the copies whose episode has ended."""
        if not self._has_searched:
            self._find_masks(observation, info)
        if self._source == "method":
            info = info | {KEY: self._method()}
        elif self._source == "observation":
            info = info | {KEY: self._observed_masks(observation)}
        encoded, masks = self._reader.read_batch(observation, info, over)
        measurements = None
        if self.spaces.measurements_size:
            measurements = np.array(info["measurements"], np.float32).reshape(len(over), -1)
            require_finite("measurements", measurements)
        return PolicyInput(encoded, masks, measurements, starts)

    def _find_masks(self, observations: Any, info: dict[str, Any]) -> None:
        """The first copy decides where the masks of all copies are."""
        method, searches = self._method, self._settings.action_mask == "auto"
        finder = MaskFinder(
            self._settings,
            self.env.single_action_space,
            method and (lambda: mask_row(method(), 0)),
            {KEY: mask_row(self._observed_masks(observations), 0)} if searches else None,
            info,
        )
        if self.spaces.masked:  # the mask fitted at loading, when there was one copy
            finder.refuse_unread(strict=True)
        if finder.source:
            self._reader.expect_masks()
        self._source, self._has_searched = finder.source, True

    def _observed_masks(self, observations: Any) -> Any:
        return with_lists_of_rows(given_mask(observations), self.env.single_action_space)

    def finals(
        self, info: dict[str, Any], before: PolicyInput, ended: np.ndarray, *, is_needed: np.ndarray
    ) -> PolicyInput:
        """The true last rows of the episodes that `ended`, from a step that also reset them.

        Nothing is learned from the observation after a termination. So if the environment leaves that out,
        the row from `before` the step is used.
        """
        layout, last = self.spaces.observations, before.rows(ended)
        observations, infos = batched.final_observations(info, is_needed), info.get("final_info")
        encoded = last.observation
        if batched.is_list_of_rows(observations):
            rows = [
                earlier
                if observations[row] is None and not is_needed[row]
                else layout.encode(observations[row])
                for earlier, row in zip(encoded, ended.tolist(), strict=True)
            ]
            encoded = stack(rows)
        elif observations is not None:
            encoded = layout.encode_batch(observations, self.env.num_envs, ended)
        masks = []
        if last.action_mask is not None or last.measurements is not None:
            for position, row in enumerate(ended.tolist()):
                own = {} if infos is None else batched.row_of(infos, row)
                if last.action_mask is not None:
                    given = self._final_mask(observations, row, own, is_needed=is_needed[row])
                    masks.append(self._reader.mask(given, encoded[position], episode_over=True))
                if last.measurements is not None and "measurements" in own:
                    last.measurements[position] = np.ravel(own["measurements"])
                    require_finite("final measurements", last.measurements[position])
        require_finite("final observation", encoded, layout, copies=ended)
        return last._replace(observation=encoded, action_mask=np.array(masks) if masks else None)

    def _final_mask(self, observations: Any, row: int, info: dict[str, Any], *, is_needed: bool) -> Any:
        """The last mask of a copy that was reset in the same step, from its final `info` or observation."""
        mask = info.get(KEY)
        is_observed = self._source == "observation" or self.spaces.mask_in_observation
        if mask is None and observations is not None and is_observed:
            if batched.is_list_of_rows(observations):
                mask = given_mask(observations[row])
            else:
                mask = mask_row(self._observed_masks(observations), row)
        # Gymnasium's own vectors pass on the whole last `info`, in which no mask means that all is allowed.
        is_passed_on = self._source == "info" and isinstance(
            self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv
        )
        if mask is None and is_needed and self._needs_final_masks and self.spaces.masked and not is_passed_on:
            refuse_if_strict(_UNKNOWN_FINAL, strict=self._settings.strict)
        return mask
