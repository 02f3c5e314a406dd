"""From a log's values to what agents see, for all rows at once. What does not fit the spaces is refused."""

import dataclasses
import math
from typing import Any

import numpy as np

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.log import Log, value_count
from coachlite.datasets.masks import choice_masks, item_masks
from coachlite.environments.spaces.actions import ContinuousActions, DiscreteActions, HybridActions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import too_many_items
from coachlite.errors import PresetError
from coachlite.memories.minibatches import Columns

# How far rounding may have put a continuous action beyond its bounds, in agents' units.
ROUNDING = 1e-3


def encode(log: Log, spaces: Spaces, settings: DatasetSettings, *, bounded: bool) -> Columns:
    """The log's fields, with a row for each of its rows."""
    fields = log.fields
    columns = {name: fields[name] for name in ("reward", "terminated")}
    columns["observation"] = _observations(log, spaces.observations)
    if discrete := isinstance(spaces.actions, DiscreteActions):
        columns["action"] = _choices(log, spaces.actions)
    elif isinstance(spaces.actions, HybridActions):
        columns["action"] = _hybrid(log, spaces.actions, bounded)
    else:
        columns["action"] = _quantities(log, spaces.actions, bounded)
    if spaces.actions.selects is not None:
        columns["action_mask"] = item_masks(log, spaces, columns, settings)
    elif spaces.masked:
        columns["action_mask"] = choice_masks(log, spaces, columns["action"], settings)
    if spaces.measurements_size:
        columns["measurements"] = _of_width(log, "measurements", spaces.measurements_size)
    if (chances := fields.get("action_probability")) is not None:
        log.require(
            "action_probability",
            (chances > 0) & (chances <= (1 + 1e-5 if discrete else np.inf)),
            lambda _: "a probability above 0 and at most 1" if discrete else "a density above 0",
        )
        columns["action_probability"] = chances
    return columns


def _of_width(log: Log, field: str, width: int) -> np.ndarray:
    if (found := log.fields[field].shape[1] if field in log.fields else 0) != width:
        raise PresetError(
            f"{log.name} does not fit the spaces: it has {found} values for a step's {field}, "
            f"where {width} are needed."
        )
    return log.fields[field]


def _require_whole(
    log: Log, field: str, low: np.ndarray, high: np.ndarray, checked: np.ndarray | bool
) -> None:
    values = log.fields[field]
    valid = ((values >= low) & (values <= high) & (values == np.rint(values))) | np.logical_not(checked)
    log.require(field, valid, lambda index: f"a whole number from {low[index]:g} to {high[index]:g}")


def _with_columns(log: Log, field: str, columns: Any) -> Log:
    """With a copy of only these components of the field."""
    values = log.fields[field][:, columns]
    return dataclasses.replace(
        log,
        fields=log.fields | {field: values},
        place=lambda row, name, index: log.place(row, name, columns[index]),
    )


def _observations(log: Log, observations: Observations) -> np.ndarray:
    return _with_sets(log, observations) if observations.sets else _ordinary(log, observations)


def _with_sets(log: Log, observations: Observations) -> np.ndarray:
    """A log has any number of slots. In each, every set has a 1 or a 0, and then an item or any filling."""
    first, places = value_count(observations), [1 + value_count(each.items) for each in observations.sets]
    given = log.fields["observation"]
    slots, rest = divmod(given.shape[1] - first, sum(places))
    if rest or slots < 1:
        raise PresetError(
            f"{log.name} does not fit the spaces: it has {given.shape[1]} values for a step's observation, "
            f"where {first} are needed, and then {sum(places)} for each slot: a 1 if it holds an item, and "
            "the item."
        )
    encoded = np.zeros((len(given), observations.shape[0]), np.float32)
    if first:
        encoded[:, : observations.ordinary_size] = _ordinary(
            _with_columns(log, "observation", range(first)), observations
        )
    for number, each in enumerate(observations.sets):
        markers = first + sum(places[:number]) + sum(places) * np.arange(slots)
        present = given[:, markers]
        is_valid = ((present == 0) | (present == 1)) & (present <= np.minimum.accumulate(present, 1))
        _with_columns(log, "observation", markers).require(
            "observation", is_valid, lambda _: "a 1 for an item, or 0 once there are no more"
        )
        if (count := int(present.any(0).sum())) > observations.max_items:
            raise PresetError(f"In {log.name}, {too_many_items(each.name, count, observations.max_items)}")
        for slot, marker in enumerate(markers[:count]):
            rows, target = present[:, slot] == 1, observations.slots(encoded)[:, slot]
            own = _with_columns(log, "observation", range(marker + 1, marker + places[number]))
            values = own.fields["observation"]
            values[~rows] = values[rows.argmax()]  # so that only items are checked
            target[rows, each.marker], target[rows, each.values] = 1, _ordinary(own, each.items)[rows]
    return encoded


def _ordinary(log: Log, observations: Observations) -> np.ndarray:
    edges = np.cumsum([0, *(math.prod(part["shape"]) for part in observations.ordinary)])
    values = _of_width(log, "observation", edges[-1])
    spans = [
        (part, slice(start, stop))
        for part, start, stop in zip(observations.ordinary, edges, edges[1:], strict=False)
    ]
    low, high, checked = np.zeros(edges[-1]), np.full(edges[-1], 255), np.zeros(edges[-1], bool)
    for part, span in spans:
        checked[span] = part["kind"] == "choices" or (part["kind"] == "image" and log.observations is None)
        if part["kind"] == "choices":
            low[span], high[span] = part["starts"], np.add(part["starts"], part["sizes"]) - 1
    if checked.any():
        _require_whole(log, "observation", low, high, checked)

    dtype = observations.dtype
    encoded = []
    for part, span in spans:
        if part["kind"] == "choices":
            encoded.append(_one_hot((values[:, span] - low[span]).astype(int), part["sizes"]).astype(dtype))
        elif part["kind"] == "image" and dtype != np.uint8:
            encoded.append(values[:, span].astype(dtype) / 255)
        else:
            encoded.append(values[:, span].astype(dtype, copy=False))
    return encoded[0] if len(encoded) == 1 else np.concatenate(encoded, 1)


def _one_hot(indices: np.ndarray, sizes: list[int]) -> np.ndarray:
    flags = np.zeros((len(indices), sum(sizes)), bool)
    np.put_along_axis(flags, indices.reshape(len(indices), -1) + np.cumsum([0, *sizes[:-1]]), True, 1)
    return flags


def _choices(log: Log, actions: DiscreteActions) -> np.ndarray:
    values, low = _of_width(log, "action", len(actions.sizes)), np.ravel(actions.low)
    _require_whole(log, "action", low, np.ravel(actions.high), True)
    indices = np.where(log.is_step[:, None], values - low, 0).astype(np.int64)
    return indices[:, 0] if actions.kind == "discrete" else indices


def _quantities(log: Log, actions: ContinuousActions, bounded: bool) -> np.ndarray:
    values, low, high = _of_width(log, "action", actions.size), actions.low.ravel(), actions.high.ravel()
    encoded, inside = actions.encode(values), actions.encode(np.clip(values, low, high))
    if not bounded:
        return encoded
    log.require(
        "action",
        np.abs(encoded - inside) <= ROUNDING,
        lambda index: f"an action from {low[index]:g} to {high[index]:g}",
    )
    return inside


def _hybrid(log: Log, actions: HybridActions, bounded: bool) -> np.ndarray:
    _of_width(log, "action", len(actions.is_choice))
    choices, values = (
        _with_columns(log, "action", np.flatnonzero(each)) for each in (actions.is_choice, ~actions.is_choice)
    )
    return actions.join(_choices(choices, actions.discrete), _quantities(values, actions.continuous, bounded))
