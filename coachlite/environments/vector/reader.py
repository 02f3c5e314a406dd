"""From a Gymnasium `VectorEnv`'s observations and `info` to the arrays that an agent acts on."""

import logging
from typing import Any

import numpy as np

from coachlite.config.sections import EnvSettings
from coachlite.environments import batched
from coachlite.environments.spaces.checks import ActionSpaceCheck, ObservationCheck
from coachlite.environments.spaces.description import Situation, Spaces, stack
from coachlite.environments.spaces.sets import equally_wide
from coachlite.environments.vector.batch_masks import BatchMasks
from coachlite.errors import UserCodeError

log = logging.getLogger(__name__)

_SUSPICIOUS_FINALS = 4


class BatchReader:
    """Encodes and checks for all the copies at once, as `Runner` does for one."""

    def __init__(self, env: Any, spaces: Spaces, settings: EnvSettings) -> None:
        self.env, self.spaces = env, spaces
        checks = settings.check_spaces
        self._check_observation = ObservationCheck(spaces.observations) if checks else None
        self._check_actions = ActionSpaceCheck(env.single_action_space) if checks else None
        self._masks = BatchMasks(env, spaces, settings)
        self._warnings: set[str] = set()
        self._finals_like_resets: int | None = 0  # until one has been unlike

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
        encoded = spaces.observations.encode_batch(observation, count)
        mask = self._masks(observation, encoded, info, over)
        if self._check_actions and mask is None:
            self._check_actions(self.env.single_action_space)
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
                    final = last.observation[position]
                    masks.append(self._masks.final(observations, row, final, own, is_needed=is_needed[row]))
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


def _finite(situation: Situation) -> Situation:
    for name in ("observation", "measurements"):
        values = getattr(situation, name)
        if values is not None and values.dtype != np.uint8 and not np.isfinite(values).all():
            row, position = np.argwhere(~np.isfinite(values))[0]
            raise UserCodeError(f"the {name} of a copy holds {values[row, position]} at position {position}")
    return situation
