"""Taking apart what a vector environment gives for all of its copies at once."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from coachlite.environments.spaces.masks import KEY, holds_mask, mask_row
from coachlite.environments.spaces.nesting import nested
from coachlite.environments.spaces.observations import Observations, part_name, part_of, sequence_of
from coachlite.errors import UserCodeError


def split_observations(observation: Any, layouts: Iterable[Observations], actions: Any) -> list[Any] | None:
    """The rows of a batch, or None for anything else. The first layout that fits decides.

    In a batch, each part has one more axis than its space, and a set is a tuple of sets. A Tuple's rows are
    dicts of its positions.
    """
    for layout in layouts:
        try:
            arrays = [(part, part_of(observation, part)) for part in layout.ordinary]
            sets = [(each, sequence_of(observation, each.part)) for each in layout.sets]
        except UserCodeError:
            continue
        if all(list(array.shape) == part["shape"] for part, array in arrays) and all(
            each.is_one(value) for each, value in sets
        ):
            return None
        if all(array.ndim and list(array.shape[1:]) == part["shape"] for part, array in arrays) and all(
            isinstance(value, tuple | list | np.ndarray) and all(map(each.is_one, value))
            for each, value in sets
        ):
            pairs = arrays + [(each.part, value) for each, value in sets]
            if len({len(values) for _, values in pairs}) > 1 or not (count := len(pairs[0][1])):
                sizes = ", ".join(f"{part_name(part)} has {len(values)}" for part, values in pairs)
                raise ValueError(f"a batch needs one or more rows, and as many in each part, but {sizes}")
            paths = [part["path"] for part, _ in pairs]
            rows = [nested(paths, (values[row] for _, values in pairs)) for row in range(count)]
            if isinstance(observation, Mapping) and not any(map(holds_mask, layout.parts)):
                masks = split_masks(observation.get(KEY), count, f"observation[{KEY!r}]", actions)
                return [row | {KEY: mask} for row, mask in zip(rows, masks, strict=True)]
            return rows
    return None


def split_masks(masks: Any, count: int, name: str, actions: Any) -> list[Any]:
    """For actions with parts, they may also come in the action's structure, with a row in each array."""
    is_structured = isinstance(masks, Mapping) or (
        isinstance(masks, tuple) and any(part is None or getattr(part, "ndim", 0) > 1 for part in masks)
    )
    if not (actions.has_parts and is_structured):
        return split_rows(masks, count, name)
    try:
        return [mask_row(masks, row) for row in range(count)]
    except IndexError:
        raise ValueError(f"{name} has too few rows for {count} observations") from None


def split_rows(values: Any, count: int, name: str) -> list[Any]:
    """A row for each of `count` observations. One flat array is taken for the rows joined."""
    if values is None:
        return [None] * count
    if len(values) and np.isscalar(values[0]) and len(values) % count == 0:
        return list(np.reshape(values, (count, -1)))
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} rows for {count} observations")
    return list(values)
