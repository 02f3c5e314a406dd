"""Taking apart what a vector environment gives for all of its copies at once."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from coachlite.environments.spaces.masks import KEY, holds_mask
from coachlite.environments.spaces.observations import Observations, part_name, part_of
from coachlite.errors import UserCodeError


def split_observations(observation: Any, layouts: Iterable[Observations]) -> list[Any] | None:
    """The rows of a batch, or None for anything else. The first layout that fits decides.

    In a batch, each part has one more axis than its space. A Tuple's rows are dicts of its positions.
    """
    for layout in layouts:
        try:
            arrays = [part_of(observation, part) for part in layout.parts]
        except UserCodeError:
            continue
        pairs = list(zip(layout.parts, arrays, strict=True))
        if all(list(array.shape) == part["shape"] for part, array in pairs):
            return None
        if all(array.ndim and list(array.shape[1:]) == part["shape"] for part, array in pairs):
            if len({len(array) for array in arrays}) > 1 or not len(arrays[0]):
                sizes = ", ".join(f"{part_name(part)} has {len(array)}" for part, array in pairs)
                raise ValueError(f"a batch needs one or more rows, and as many in each part, but {sizes}")
            rows = [_row(pairs, index) for index in range(len(arrays[0]))]
            if isinstance(observation, Mapping) and not any(map(holds_mask, layout.parts)):
                masks = split_rows(observation.get(KEY), len(rows), f"observation[{KEY!r}]")
                return [row | {KEY: mask} for row, mask in zip(rows, masks, strict=True)]
            return rows
    return None


def _row(pairs: list[tuple[dict[str, Any], np.ndarray]], index: int) -> Any:
    root: dict[Any, Any] = {}
    for part, array in pairs:
        node, path = root, [None, *part["path"]]
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = array[index]
    return root[None]


def split_rows(values: Any, count: int, name: str) -> list[Any]:
    """A row for each of `count` observations. One flat array is taken for the rows joined."""
    if values is None:
        return [None] * count
    if len(values) and np.isscalar(values[0]) and len(values) % count == 0:
        return list(np.reshape(values, (count, -1)))
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} rows for {count} observations")
    return list(values)
