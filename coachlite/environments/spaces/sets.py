"""Variable-length sets of items, which are stored at the end of a flat observation.

Slot n holds the nth item of every set. For each set, a slot has a marker (1 if the item exists) followed by
the item's values. Slots can therefore be added or removed by changing the array's width, without moving any
other entry.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.nesting import Path, at, nested, subscripts
from coachlite.errors import PresetError, UserCodeError, suggest

MAX_ITEMS = 64  # the default of `env.max_items`


class ItemSet:
    def __init__(self, part: dict[str, Any], items: Any, start: int) -> None:
        """Describes one set. `items` is the encoder for a single item.

        The encoded observation stores item n of every set side by side. `start` is the offset of this set's
        item within that group.
        """
        self.part, self.items = part, items
        self.name = "observation" + subscripts(part["path"])
        self.marker, self.values = start, slice(start + 1, start + 1 + items.shape[0])
        self._paths = [each["path"] for each in items.parts]

    def columns(self, sequence: Any) -> list[np.ndarray]:
        """Returns an array for each part of an item, with a row per item.

        `sequence` may be a sequence of items, or the stacked arrays that a Sequence with `stack=True` gives.
        """
        try:
            if self._paths == [[]]:
                columns = [np.asarray(sequence)]
            elif isinstance(sequence, Mapping) or self.part.get("stacked"):
                columns = [np.asarray(at(sequence, path)) for path in self._paths]
            else:
                columns = [np.array([at(item, path) for item in sequence]) for path in self._paths]
            len(columns[0])
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserCodeError(f"{self.name} is no sequence of its space's items: {error!r}") from None
        return columns

    def encode(self, sequence: Any) -> np.ndarray:
        """Encodes the items as an array with a row for each item."""
        columns = self.columns(sequence)
        if not any(map(len, columns)):
            return np.zeros((0, *self.items.shape), np.float32)
        try:
            return self.items.encode_batch(nested(self._paths, columns), max(map(len, columns)))
        except UserCodeError as error:
            raise UserCodeError(str(error).replace("observation", f"{self.name}[:]", 1)) from None

    def is_one(self, sequence: Any) -> bool:
        """Returns whether `sequence` is a single set of items, and not a batch of sets."""
        try:
            pairs = zip(self.columns(sequence), self.items.parts, strict=True)
        except UserCodeError:
            return False
        return all(not len(column) or list(column.shape[1:]) == part["shape"] for column, part in pairs)


def key_of(path: Path) -> str:
    """Returns the value of `env.action_selects` that names the set at this path."""
    return "/".join(map(str, path)) or "true"


def selected_path(observations: Any, name: Any) -> Path:
    """Returns the path of the set that `name`, the value of `env.action_selects`, refers to."""
    paths = {key_of(each.part["path"]): each.part["path"] for each in observations.sets}
    if not paths:
        raise PresetError(
            f"env.action_selects needs a Sequence in the observation space, but there is {observations}."
        )
    if name is True and len(paths) == 1:
        return next(iter(paths.values()))
    if name is True or str(name) not in paths:
        raise PresetError(
            f"env.action_selects is {str(name).lower() if name is True else name}, which is not the name of "
            f"a set{suggest(str(name), paths)} Give {' or '.join(paths)}."
        )
    return paths[str(name)]


def refuse_stacking(observations: Any) -> None:
    if observations.sets:
        raise PresetError(
            f"filters.frame_stack cannot stack {observations.sets[0].name}, since a set's items have no "
            "fixed places. Put what has changed into the items, or use network.recurrent."
        )


def allowed_items(present: np.ndarray, flags: np.ndarray | None, episode_over: bool) -> np.ndarray:
    """Clears the entries of `present` that the environment's mask `flags` forbids, and returns `present`.

    For an empty set, index 0 is allowed, so that the agent always has an action.
    """
    if not (count := np.count_nonzero(present)):
        present[0] = True
    elif flags is not None:
        if len(flags) >= count and flags[:count].any():
            present[:count] = flags[:count]
        elif not episode_over:
            raise UserCodeError(
                f"action_mask has {len(flags)} entries for {count} items"
                if len(flags) < count
                else f"action_mask allows none of the {count} items, yet the episode goes on"
            )
    return present


def too_many_items(name: str, count: int, max_items: int) -> str:
    return f"{name} has {count:,} items, but env.max_items is {max_items:,}. Raise it."


def widened(rows: np.ndarray, width: int) -> np.ndarray:
    """Pads the last axis with zeros up to `width`.

    In an observation the zeros mean that a set has no item there. In a mask they mean forbidden choices.
    """
    if rows.shape[-1] >= width:
        return rows
    return np.concatenate([rows, np.zeros((*rows.shape[:-1], width - rows.shape[-1]), rows.dtype)], -1)


def equally_wide(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Pads observations or masks to the same width.

    Widths can differ when a policy plays without learning, since a set may then exceed `env.max_items`.
    """
    width = max(array.shape[-1] for array in arrays)
    return [widened(array, width) for array in arrays]
