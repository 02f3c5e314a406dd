"""Converts observations and action masks, as an environment returns them, to a policy's inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from coachlite.environments.spaces.checks import require_finite
from coachlite.environments.spaces.description import PolicyInput, Spaces, stack
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.reader import Reader, split_masks, split_observations, split_rows
from coachlite.errors import UserCodeError

Frames = tuple[Any, ...]  # the latest observations of one episode, for `env.filters.frame_stack`
Row = tuple[Any, Any, Any]  # the observation, action mask and measurements that the caller passed


class RawInputs:
    """Applies the filters that a policy was trained with, and then encodes the result as training does."""

    def __init__(self, spaces: Spaces, settings: Any) -> None:
        """`settings` is a `PolicySettings`."""
        self.spaces, self.settings = spaces.growing(), settings
        self._reader, self._unfiltered, self._filters = Reader(self.spaces), None, None
        if spaces.unfiltered:
            from coachlite.config.env import FilterSettings  # pydantic is slow to import
            from coachlite.environments.wrappers.filters import DetachedFilters

            self._unfiltered = Observations(spaces.unfiltered, framed=True, grows=True)
            self._filters = DetachedFilters(spaces.unfiltered, FilterSettings(**settings.filters or {}))

    def row(self, observation: Any, mask: Any, measurements: Any) -> Row:
        # A ViZDoom observation contains the measurements.
        if self.settings.is_doom and isinstance(observation, Mapping):
            from coachlite.environments.simulators.doom import split_observation

            observation, variables = split_observation(observation)
            return observation, mask, variables if measurements is None else measurements
        return observation, mask, measurements

    def split(self, observation: Any, masks: Any, measurements: Any) -> list[Row] | None:
        """Returns a `Row` for each observation of a batch, or None if `observation` is not a batch."""
        layouts, actions = filter(None, [self._unfiltered, self.spaces.observations]), self.spaces.actions
        if (observations := split_observations(observation, layouts, actions)) is None:
            return None
        masks = split_masks(masks, len(observations), "action_masks", actions)
        measurements = split_rows(measurements, len(observations), "measurements")
        return list(zip(observations, masks, measurements, strict=True))

    def read(
        self, rows: list[Row], frames: list[Frames], starts: np.ndarray, may_be_over: bool
    ) -> tuple[PolicyInput, list[Frames]]:
        """Returns the policy's inputs, and each row's updated stack of frames.

        With `may_be_over`, an episode may have ended, so a mask is allowed to forbid every action.
        """
        observations, masks, measurements = zip(*rows, strict=True)
        reader, observes = self._reader, self.settings.reads_masks
        try:
            encoded, stacks, depths = zip(*map(self.encode, observations, frames, starts), strict=True)
            given = [
                reader.observed_mask(observation, depth) if mask is None and observes else mask
                for observation, depth, mask in zip(observations, depths, masks, strict=True)
            ]
            allowed = reader.masks_if_any(given, encoded, may_be_over)
        except UserCodeError as error:
            raise ValueError(str(error)) from None
        measured = stack(tuple(map(self._measured, measurements)))
        return PolicyInput(stack(encoded), allowed, measured, starts), list(stacks)

    def _measured(self, measurements: Any) -> np.ndarray | None:
        if measurements is None:
            return None
        values, size = np.array(measurements, np.float32).ravel(), self.spaces.measurements_size
        if values.size != size or not np.isfinite(values).all():
            raise ValueError(f"measurements must be {size} finite numbers, as in training, not {values}")
        return values

    def encode(self, observation: Any, frames: Frames, episode_start: bool) -> tuple[np.ndarray, Frames, int]:
        """Returns the encoded observation, the updated `frames`, and the number of frames in `observation`.

        That number is 1, unless the caller's environment has already stacked the frames.
        """
        filtered = self.spaces.observations
        try:
            encoded = (self._unfiltered or filtered).encode(observation)
        except UserCodeError as error:
            # The observation may be filtered already, if its environment came from `create_environment`.
            try:
                encoded = filtered.encode(observation)
            except UserCodeError:
                advice = f". {wrapper_advice(self.settings.wrappers)}" if self.settings.wrappers else ""
                raise UserCodeError(f"{error}{advice}") from None
            depth = (self.settings.filters or {}).get("frame_stack", 1)
            return require_finite("observation", encoded, filtered), frames, depth
        require_finite("observation", encoded, self._unfiltered or filtered)
        if not self._filters:
            return encoded, frames, 1
        self._filters.frames = frames
        stacked = self._filters(observation, episode_start=episode_start or not frames)
        return filtered.encode(stacked), self._filters.frames, 1


def wrapper_advice(wrappers: tuple[str, ...]) -> str:
    return (
        "This policy was trained behind wrappers, which it does not apply itself. Put these around the "
        f"environment, the innermost first: {', '.join(wrappers)}."
    )
