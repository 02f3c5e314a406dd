"""Reading a mask that has the structure of a Dict or Tuple action."""

from typing import Any

import numpy as np

from coachlite.environments.spaces import nesting
from coachlite.errors import UserCodeError


class PartMasks:
    def __init__(self, structure: dict[str, Any], leaves: list[tuple[nesting.Path, Any]]) -> None:
        """`leaves` has the `Actions` of each part, after its path."""
        self._structure, self._leaves = structure, leaves
        self._with_choices = list(dict.fromkeys(path[0] for path, leaf in leaves if leaf.discrete))

    def by_leaf(self, mask: Any) -> list[tuple[nesting.Path, Any, Any]]:
        """Each discrete leaf, between its path and its mask."""
        is_tuple = isinstance(mask, tuple | list) and "keys" not in self._structure
        if is_tuple and len(mask) == len(self._with_choices):  # any Boxes are left out
            mask = dict(zip(self._with_choices, mask, strict=True))
        try:
            given = nesting.taken_apart(self._structure, mask)
        except ValueError as error:
            raise UserCodeError(f"action_mask must have the action's structure, but {error}") from None
        return [(*leaf, own) for leaf, own in zip(self._leaves, given, strict=True) if leaf[1].discrete]

    def flags(self, mask: Any, copies: tuple[int, ...] = ()) -> np.ndarray:
        """One for each choice. `copies` is the shape of any first axis."""
        return np.concatenate([_flags_of_leaf(*each, copies) for each in self.by_leaf(mask)], -1)

    def structured(self, flags: np.ndarray) -> Any:
        edges = np.cumsum([leaf.size for _, leaf in self._leaves if leaf.discrete])[:-1]
        parts = iter(np.split(flags.copy(), edges))
        return nesting.assembled(self._structure, (leaf.discrete and next(parts) for _, leaf in self._leaves))


def is_flat(mask: Any) -> bool:
    """Whether it is one array of all the flags."""
    if isinstance(mask, tuple | list):
        return all(map(np.isscalar, mask))
    return isinstance(mask, np.ndarray)


def flattened(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([flattened(part) for part in mask])
    return np.ravel(mask)


def _flags_of_leaf(path: nesting.Path, leaf: Any, mask: Any, copies: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones((*copies, leaf.size), bool)
    name = f"action_mask{nesting.subscripts(path)}"
    if not copies:
        values = flattened(mask)
    elif isinstance(mask, tuple):  # an array for each dimension
        values = np.concatenate([_rows(name, each, copies) for each in mask], 1)
    else:
        values = _rows(name, mask, copies)
    if set(leaf.sizes) == {2} and leaf.kind == "multi-discrete" and values.shape[-1] == len(leaf.sizes):
        if values.dtype == bool:
            raise UserCodeError(
                f"{name} has a truth value for each switch, which is ambiguous. As for Gymnasium's sample, "
                "give integers: 0 or 1 forces that value, and 2 allows both"
            )
        values = np.stack([values != 1, values != 0], -1).reshape(*copies, -1)
    if values.shape[-1] != leaf.size:
        raise UserCodeError(f"{name} has {values.shape[-1]} entries for {leaf.size} choices")
    return values.astype(bool)


def _rows(name: str, masks: Any, copies: tuple[int, ...]) -> np.ndarray:
    if np.shape(masks)[:1] != copies:
        raise UserCodeError(f"{name} has shape {np.shape(masks)}, for {copies[0]} copies")
    return np.reshape(masks, (*copies, -1))
