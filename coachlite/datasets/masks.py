"""Which actions were allowed in each row of a log."""

import math
from typing import Any

import numpy as np

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.log import Log
from coachlite.environments.spaces import nesting
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.masks import encode_mask, holds_mask, item_flags
from coachlite.environments.spaces.sets import widened
from coachlite.errors import PresetError, UserCodeError
from coachlite.memories.minibatches import Columns

UNMASKED = "If every action was allowed in this data, set dataset.check_masks to false."


def choice_masks(log: Log, spaces: Spaces, taken: np.ndarray, settings: DatasetSettings) -> np.ndarray:
    """A flag for each choice."""
    actions = spaces.actions
    if "action_mask" in log.fields:
        masks = log.fields["action_mask"]
    elif spaces.mask_in_observation or (
        settings.strict and any(map(holds_mask, spaces.observations.ordinary))
    ):
        masks = _observed_masks(log, spaces, settings)
    elif settings.check_masks:
        raise _no_masks(log)
    else:
        return np.ones((len(taken), actions.size), bool)
    if masks.shape[1] != actions.size:
        raise _wrong_size(log, masks.shape[1], actions.size)
    starts = np.cumsum([0, *actions.sizes[:-1]])
    choices = (actions.split(taken)[0] if actions.continuous else taken).reshape(len(taken), -1) + starts
    masks = _allowing(log, masks, choices, settings)
    # As in training, a final observation that allows nothing allows everything.
    masks[~np.logical_or.reduceat(masks, starts, 1).all(1)] = True
    return masks


def item_masks(log: Log, spaces: Spaces, columns: Columns, settings: DatasetSettings) -> np.ndarray:
    """The items that there are, less those that any mask of the log's forbids."""
    present = spaces.observations.present(columns["observation"], spaces.actions.selects)
    present[:, 0] = True
    taken = columns["action"].reshape(len(present), -1)[:, :1].astype(int)
    is_choice = getattr(spaces.actions, "is_choice", np.ones(1, bool))
    is_valid = np.take_along_axis(present, taken, 1) | ~is_choice
    log.require("action", is_valid, lambda _: "the index of one of this step's items")
    if "action_mask" not in log.fields:
        if spaces.masked and settings.check_masks:
            raise _no_masks(log)
        return present
    masks, items = log.fields["action_mask"], int(present.any(0).sum())
    if masks.shape[1] < items and settings.check_masks:
        raise _wrong_size(log, masks.shape[1], items)
    own = _allowing(log, present & widened(masks, present.shape[1])[:, : present.shape[1]], taken, settings)
    return np.where(own.any(1, keepdims=True), own, present)


def flat_masks(masks: Any, actions: Any, rows: int) -> Any:
    """From masks in any form that a vector environment may give. Raises `ValueError` if they do not fit."""
    try:
        if actions.selects is not None:  # such a mask may have any length
            return item_flags(actions, masks, (rows,))
        return encode_mask(actions, masks, episode_over=np.ones(rows, bool))
    except UserCodeError as error:
        raise ValueError(str(error).replace("copies", "observations")) from None


def _allowing(log: Log, masks: np.ndarray, taken: np.ndarray, settings: DatasetSettings) -> np.ndarray:
    """A copy of the masks that allows what was taken, whose flags' positions are [row, dimension]."""
    is_allowed = np.take_along_axis(masks, taken, 1)
    if len(rows := np.flatnonzero(~is_allowed.all(1) & log.is_step)) and settings.check_masks:
        raise PresetError(
            f"{log.place(rows[0], 'action', 0)}: the mask forbids this action, as in {len(rows):,} of the "
            f"{log.is_step.sum():,} steps. A row's mask belongs to its observation, before the action, and "
            "has 1 for an allowed choice. If the logged policy ignored the masks, set dataset.check_masks "
            "to false, and its actions count as allowed."
        )
    masks = masks.copy()
    np.put_along_axis(masks, taken, is_allowed | log.is_step[:, None], 1)
    return masks


def _observed_masks(log: Log, spaces: Spaces, settings: DatasetSettings) -> np.ndarray:
    """Of stacked frames, the newest."""
    parts, actions = spaces.observations.ordinary, spaces.actions
    edges = np.cumsum([math.prod(part["shape"]) for part in parts])
    values = np.split(log.fields["observation"], edges, 1)[:-1]
    own = [(part, each) for part, each in zip(parts, values, strict=True) if holds_mask(part)]
    paths, flags = [part["path"][1:] for part, _ in own], [each for _, each in own]
    if settings.strict and actions.has_parts and all(paths):
        try:
            newest = [_newest_frame(part, each, actions) for part, each in own]
            return flat_masks(nesting.nested(paths, newest), actions, len(log.is_step))
        except ValueError as error:
            raise PresetError(f"{log.name} does not fit the spaces: in its observation, {error}.") from None
    frames, rest = divmod(width := sum(each.shape[1] for each in flags), actions.size)
    if not frames or (rest and settings.strict):
        raise _wrong_size(log, width, actions.size)
    return np.hstack([each[:, -each.shape[1] // frames :] for each in flags]) != 0


def _newest_frame(part: dict[str, Any], values: np.ndarray, actions: Any) -> np.ndarray:
    """A stack of frames has a first axis for them, after which comes one whole mask of the action's part."""
    path = part["path"][1:]
    leaf = next((leaf for own, leaf in actions.leaves if own == path and leaf.discrete), None)
    is_one_frame = leaf is not None and values.shape[1] in (leaf.size, len(leaf.sizes))
    if is_one_frame or len(part["shape"]) < 2:
        return values
    return values.reshape(len(values), part["shape"][0], -1)[:, -1]


def _no_masks(log: Log) -> PresetError:
    return PresetError(
        f"{log.name} has no action masks, but the environment has, so forbidden actions would count in what "
        f"is learned. Record them as the columns action_mask_0, action_mask_1, ..., or in Minari's infos. "
        f"{UNMASKED}"
    )


def _wrong_size(log: Log, found: int, needed: int) -> PresetError:
    return PresetError(
        f"{log.name} does not fit the spaces: it has {found} values for a step's action_mask, where {needed} "
        "are needed, one for each choice. Without env, dataset.action_low and action_high give the choices."
    )
