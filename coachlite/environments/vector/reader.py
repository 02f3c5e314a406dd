"""From a Gymnasium `VectorEnv`'s observations and `info` to the arrays that an agent acts on."""

from typing import Any

import numpy as np

from coachlite.config.sections import EnvSettings
from coachlite.environments import batched
from coachlite.environments.spaces.checks import ActionSpaceCheck, ObservationCheck
from coachlite.environments.spaces.description import PolicyInput, Spaces, stack
from coachlite.environments.vector.batch_masks import BatchMasks
from coachlite.errors import UserCodeError


class BatchReader:
    """Encodes and checks for all the copies at once, as `Runner` does for one."""

    def __init__(self, env: Any, spaces: Spaces, settings: EnvSettings, *, needs_final_masks: bool) -> None:
        self.env, self.spaces, self._needs_final_masks = env, spaces, needs_final_masks
        checks = settings.check_spaces
        self._check_observation = ObservationCheck(spaces.observations) if checks else None
        self._check_actions = ActionSpaceCheck(env.single_action_space) if checks else None
        self._masks = BatchMasks(env, spaces, settings)

    def __call__(
        self,
        observation: Any,
        info: dict[str, Any],
        *,
        starts: np.ndarray,
        over: np.ndarray,
    ) -> PolicyInput:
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
        return _finite(PolicyInput(encoded, mask, measurements, starts))

    def finals(
        self, info: dict[str, Any], before: PolicyInput, ended: np.ndarray, *, is_needed: np.ndarray
    ) -> PolicyInput:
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
                    final, is_used = last.observation[position], is_needed[row] and self._needs_final_masks
                    masks.append(self._masks.final(observations, row, final, own, is_needed=is_used))
                if last.measurements is not None and "measurements" in own:
                    last.measurements[position] = np.ravel(own["measurements"])
        return _finite(last._replace(action_mask=np.array(masks)) if masks else last)


def _finite(inputs: PolicyInput) -> PolicyInput:
    for name in ("observation", "measurements"):
        values = getattr(inputs, name)
        if values is not None and values.dtype != np.uint8 and not np.isfinite(values).all():
            row, position = np.argwhere(~np.isfinite(values))[0]
            raise UserCodeError(f"the {name} of a copy holds {values[row, position]} at position {position}")
    return inputs
