"""Sets of items, which a flat observation holds at its end.

Slot n holds the nth item of every set: for each set, a 1 if it has such an item, and then the item's values.
So slots can be added and removed by changing the array's width, and no other entry moves.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.nesting import Path, at, nested, subscripts
from coachlite.errors import PresetError, UserCodeError, suggest

MAX_ITEMS = 64  # by default


class ItemSet:
    def __init__(self, part: dict[str, Any], items: Any, start: int) -> None:
        """`items` is the `Observations` of one item, and `start` is where its place begins in a slot."""
        self.part, self.items = part, items
        self.name = "observation" + subscripts(part["path"])
        self.marker, self.values = start, slice(start + 1, start + 1 + items.shape[0])
        self._paths = [each["path"] for each in items.parts]

    def columns(self, sequence: Any) -> list[np.ndarray]:
        """An array for each part of the items, with a row for each item, whether or not they came stacked."""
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
        """A row for each item."""
        columns = self.columns(sequence)
        if not any(map(len, columns)):
            return np.zeros((0, *self.items.shape), np.float32)
        try:
            return self.items.encode_batch(nested(self._paths, columns), max(map(len, columns)))
        except UserCodeError as error:
            raise UserCodeError(str(error).replace("observation", f"{self.name}[:]", 1)) from None

    def is_one(self, sequence: Any) -> bool:
        """Whether this is one sequence of items, and not a batch of sequences."""
        try:
            pairs = zip(self.columns(sequence), self.items.parts, strict=True)
        except UserCodeError:
            return False
        return all(not len(column) or list(column.shape[1:]) == part["shape"] for column, part in pairs)


def key_of(path: Path) -> str:
    """The value of `env.action_selects` that names the set at this path."""
    return "/".join(map(str, path)) or "true"


def selected_path(observations: Any, name: Any) -> Path:
    """The path of the set that `env.action_selects` names."""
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
    """Clears in `present` the items that the environment's `flags` forbid, and returns it.

    An empty set allows the first index, so that there is always an action.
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
    """With empty slots added to observations, or forbidden choices to masks."""
    if rows.shape[-1] >= width:
        return rows
    return np.concatenate([rows, np.zeros((*rows.shape[:-1], width - rows.shape[-1]), rows.dtype)], -1)


def equally_wide(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Outside training, a set may outgrow `env.max_items`, and then its observation and mask are wider."""
    width = max(array.shape[-1] for array in arrays)
    return [widened(array, width) for array in arrays]
