"""The spaces of a log that comes with no environment."""

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.log import Log
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import holds_mask
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError

# More whole numbers than this may as well be a quantity, such as a motor's speed.
MAX_GUESSED_CHOICES = 32
MAX_CHOICES = 10_000


def spaces_of(log: Log, settings: DatasetSettings) -> Spaces:
    fields = log.fields
    observations = log.observations or Observations.of(Box(-np.inf, np.inf, fields["observation"].shape[1:]))
    actions = _actions(log, settings)
    masked = "action_mask" in fields and bool(actions.discrete)
    is_observed = (
        settings.strict
        and settings.check_masks
        and not masked
        and bool(actions.discrete)
        and actions.selects is None
        and any(map(holds_mask, observations.ordinary))
    )
    measurements = fields["measurements"].shape[1] if "measurements" in fields else 0
    needs_no_input = is_observed and not actions.has_parts  # as for an environment
    return Spaces(
        observations, actions, masked or is_observed, measurements, mask_in_observation=needs_no_input
    )


def _actions(log: Log, settings: DatasetSettings) -> Actions:
    declared = log.actions and log.actions.kind.removeprefix("multi-")
    if log.actions and settings.action_low is None and settings.actions in (None, declared):
        return log.actions
    if log.actions and (log.actions.has_parts or log.actions.selects is not None):
        raise PresetError(
            f"{log.name} declares its actions, {log.actions}. Leave out dataset.actions, action_low and "
            "action_high."
        )
    taken = log.fields["action"][log.is_step]
    low, high = _bounds(taken, settings)
    choices = high.astype(np.float64) - low + 1
    is_whole = all(np.array_equal(values, np.rint(values)) for values in (taken, low, high))
    kind = settings.actions or declared
    if kind is None and is_whole and choices.max() > MAX_GUESSED_CHOICES:
        raise PresetError(
            f"The actions of {log.name} are whole numbers from {low.min():g} to {high.max():g}, which may be "
            "choices or a quantity. Set dataset.actions to discrete or continuous."
        )
    if kind == "continuous" or (kind is None and not is_whole):
        return Actions.of(Box(low, high))
    if choices.sum() > MAX_CHOICES:
        raise PresetError(
            f"The actions of {log.name} go from {low.min():g} to {high.max():g}, "
            f"which is over {MAX_CHOICES:,} "
            "choices. Number them from 0, or set dataset.actions to continuous."
        )
    starts = np.floor(low).astype(int)
    sizes = np.ceil(high).astype(int) - starts + 1
    return Actions.of(
        Discrete(sizes[0], start=starts[0]) if len(sizes) == 1 else MultiDiscrete(sizes, start=starts)
    )


def _bounds(taken: np.ndarray, settings: DatasetSettings) -> tuple[np.ndarray, np.ndarray]:
    if settings.action_low is None or settings.action_high is None:
        return taken.min(0), taken.max(0)
    size = taken.shape[1]
    if {len(settings.action_low), len(settings.action_high)} - {1, size}:
        raise PresetError(
            f"dataset.action_low and action_high must each be one number, "
            f"or one for each of the action's {size} dimensions."
        )
    low, high = (np.full(size, bound, np.float32) for bound in (settings.action_low, settings.action_high))
    if (low > high).any():
        raise PresetError("dataset.action_low must not be above action_high.")
    return low, high
