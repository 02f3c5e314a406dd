"""Encodes all rows of a log for an agent, and refuses values that do not fit the spaces."""

from typing import Any

import numpy as np

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.log import Log
from coachlite.datasets.sets import encoded_observations, existing_choices, mask_fits
from coachlite.environments.spaces import nesting
from coachlite.environments.spaces.actions import ContinuousActions, DiscreteActions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import encode_mask, holds_mask, newest_frame
from coachlite.environments.spaces.sets import widened
from coachlite.errors import PresetError, UserCodeError
from coachlite.memories.minibatches import Columns

UNMASKED = "If every action was allowed in this data, set dataset.check_masks to false."
# How far a logged continuous action may exceed its bounds through rounding, on the encoded scale [-1, 1].
ROUNDING = 1e-3


def encode(log: Log, spaces: Spaces, settings: DatasetSettings, *, bounded: bool) -> Columns:
    """Returns the log's fields in encoded form, with a row for each row of the log."""
    fields = log.fields
    columns = {name: fields[name] for name in ("reward", "terminated")}
    columns["observation"] = encoded_observations(log, spaces.observations)
    columns["action"] = _actions(log, spaces.actions, bounded)
    if spaces.has_mask:
        columns["action_mask"] = _masks(log, spaces, columns, settings)
    if spaces.measurements_size:
        columns["measurements"] = log.of_width("measurements", spaces.measurements_size)
    if (chances := fields.get("action_probability")) is not None:
        is_density = bool(spaces.actions.continuous)
        log.require(
            "action_probability",
            (chances > 0) & (chances <= (np.inf if is_density else 1 + 1e-5)),
            lambda _: "a density above 0" if is_density else "a probability above 0 and at most 1",
        )
        columns["action_probability"] = chances
    return columns


def _actions(log: Log, actions: Any, bounded: bool) -> np.ndarray:
    if not actions.continuous:
        return _choices(log, actions)
    if not actions.discrete:
        return _quantities(log, actions, bounded)
    log.of_width("action", len(actions.is_choice))
    choices = _choices(log.with_components("action", np.flatnonzero(actions.is_choice)), actions.discrete)
    others = log.with_components("action", np.flatnonzero(~actions.is_choice))
    return actions.join(choices, _quantities(others, actions.continuous, bounded))


def _choices(log: Log, actions: DiscreteActions) -> np.ndarray:
    values, low = log.of_width("action", len(actions.sizes)), np.ravel(actions.low)
    log.require_whole("action", low, np.ravel(actions.high))
    indices = np.where(log.is_step[:, None], values - low, 0).astype(np.int64)
    return indices[:, 0] if actions.kind == "discrete" else indices


def _quantities(log: Log, actions: ContinuousActions, bounded: bool) -> np.ndarray:
    values, low, high = log.of_width("action", actions.size), actions.low.ravel(), actions.high.ravel()
    encoded, inside = actions.encode(values), actions.encode(np.clip(values, low, high))
    if not bounded:
        return encoded
    log.require(
        "action",
        np.abs(encoded - inside) <= ROUNDING,
        lambda index: f"an action from {low[index]:g} to {high[index]:g}",
    )
    return inside


def _masks(log: Log, spaces: Spaces, columns: Columns, settings: DatasetSettings) -> np.ndarray:
    """Returns the action mask of each row.

    A choice is allowed if the log allows it and, where the action selects an item of a set, that item exists.
    """
    actions, taken = spaces.actions, columns["action"]
    offsets = actions.discrete.offsets
    taken = taken.reshape(len(taken), -1)[:, : len(offsets)].astype(int) + offsets
    exists = existing_choices(log, spaces, columns["observation"], taken)
    is_observed = settings.strict and any(map(holds_mask, spaces.observations.ordinary))
    if "action_mask" in log.fields:
        masks = log.fields["action_mask"]
    elif spaces.mask_in_observation or is_observed:
        masks = _observed_masks(log, spaces)
    elif spaces.masked and settings.check_masks:
        raise PresetError(
            f"{log.name} has no action masks, but the environment has, so the agent would learn to count "
            "on forbidden actions. Record the masks as the columns action_mask_0, action_mask_1, ..., or in "
            f"Minari's infos. {UNMASKED}"
        )
    else:
        return exists
    found, needed = masks.shape[1], int(exists.any(0).sum())
    if not mask_fits(actions, found, needed, is_checked=settings.check_masks):
        raise PresetError(
            f"{log.name} does not fit the spaces: it has {found} values for a step's action_mask, where "
            f"{needed} are needed, one for each choice. Without env, dataset.action_low and action_high give "
            "the choices."
        )
    allowed = exists & widened(masks, actions.size)[:, : actions.size]
    _allow_taken(log, allowed, taken, settings)
    # The mask of a final observation may forbid every action. As in online training, such a mask is replaced
    # by one that allows all the actions in `exists`.
    return np.where(np.logical_or.reduceat(allowed, offsets, 1).all(1, keepdims=True), allowed, exists)


def _allow_taken(log: Log, masks: np.ndarray, taken: np.ndarray, settings: DatasetSettings) -> None:
    """Raises if a logged action is forbidden by its row's mask.

    If `check_masks` is off, changes `masks` to allow that action instead.
    """
    is_allowed = np.take_along_axis(masks, taken, 1)
    if len(rows := np.flatnonzero(~is_allowed.all(1) & log.is_step)) and settings.check_masks:
        raise PresetError(
            f"{log.place(rows[0], 'action', 0)}: the mask forbids this action, as in {len(rows):,} of the "
            f"{log.is_step.sum():,} steps. A row's mask belongs to its observation, before the action, and "
            "has 1 for an allowed choice. If the logged policy ignored the masks, set dataset.check_masks "
            "to false, and its actions count as allowed."
        )
    np.put_along_axis(masks, taken, is_allowed | log.is_step[:, None], 1)


def _observed_masks(log: Log, spaces: Spaces) -> np.ndarray:
    """Returns the masks that are inside the observations. With stacked frames, uses the newest frame."""
    actions, values = spaces.actions, log.fields["observation"]
    own = [(part, values[:, span]) for part, span in spaces.observations.value_spans if holds_mask(part)]
    paths = [part["path"][1:] for part, _ in own]
    if not (actions.has_parts and all(paths)):
        return np.hstack(newest_frame([flags for _, flags in own], actions.size)) != 0
    masks = nesting.nested(paths, [_newest_of_part(part, flags, actions) for part, flags in own])
    try:
        return encode_mask(actions, masks, episode_over=np.ones(len(values), bool))
    except UserCodeError as error:
        raise PresetError(f"{log.name} does not fit the spaces: in its observation, {error}.") from None


def _newest_of_part(part: dict[str, Any], values: np.ndarray, actions: Any) -> np.ndarray:
    """Returns the mask for one part of the action, keeping only the newest frame if it is stacked."""
    path = part["path"][1:]
    leaf = next((leaf for own, leaf in actions.leaves if own == path and leaf.discrete), None)
    is_one_frame = leaf is not None and values.shape[1] in (leaf.size, len(leaf.sizes))
    if is_one_frame or len(part["shape"]) < 2:
        return values
    return values.reshape(len(values), part["shape"][0], -1)[:, -1]
