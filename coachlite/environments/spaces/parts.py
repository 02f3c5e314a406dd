"""What the `Actions` of a Dict or a Tuple have in common: going between one row and the parts."""

import itertools
from typing import Any

import numpy as np

from coachlite.environments.spaces import nesting
from coachlite.errors import UserCodeError


class Parts:
    """A Dict or a Tuple. An agent writes all its choices, and then all its continuous values.

    A decoded row is of float64, and has the values of one leaf after those of another.
    """

    has_parts = True

    def _hold(self, description: dict[str, Any], leaves: list[Any]) -> None:
        self.description, self._structure = description, description["structure"]
        self.leaves = list(zip(nesting.paths_of(self._structure), leaves, strict=True))
        widths = [np.size(leaf.low) for leaf in leaves]
        self._in_decoded = _spans(widths)
        order = sorted(range(len(leaves)), key=lambda number: not leaves[number].discrete)
        in_agents = dict(zip(order, _spans([widths[number] for number in order]), strict=True))
        self._in_agents = [in_agents[number] for number in range(len(leaves))]
        # The columns of a decoded row that hold choices.
        self.is_choice = np.repeat([bool(leaf.discrete) for leaf in leaves], widths)

    def decode(self, action: np.ndarray) -> Any:
        return self.decode_each(np.asarray(action)[None])[0]

    def decode_each(self, actions: np.ndarray) -> list[Any]:
        return self._split(self._decoded_leaves(actions))

    def decode_batch(self, actions: np.ndarray) -> np.ndarray:
        columns = [each.reshape(len(actions), -1) for each in self._decoded_leaves(actions)]
        return np.concatenate(columns, 1, dtype=np.float64)

    def _decoded_leaves(self, actions: np.ndarray) -> list[np.ndarray]:
        rows = actions.reshape(len(actions), -1)
        return [
            leaf.decode_batch(rows[:, span])
            for (_, leaf), span in zip(self.leaves, self._in_agents, strict=True)
        ]

    def by_leaf(self, decoded: np.ndarray) -> list[np.ndarray]:
        return [
            np.asarray(decoded)[:, span].astype(leaf._dtype).reshape(len(decoded), *leaf._shape)
            for (_, leaf), span in zip(self.leaves, self._in_decoded, strict=True)
        ]

    def for_vector(self, decoded: np.ndarray) -> Any:
        return nesting.assembled(self._structure, iter(self.by_leaf(decoded)))

    def for_each(self, decoded: np.ndarray) -> list[Any]:
        return self._split(self.by_leaf(decoded))

    def _split(self, arrays: list[np.ndarray]) -> list[Any]:
        """As in Gymnasium's samples, a Discrete is a scalar, and a Box is an array even if it has no axes."""
        pairs = [(array, leaf.discrete) for array, (_, leaf) in zip(arrays, self.leaves, strict=True)]
        return [
            nesting.assembled(
                self._structure, (array[row] if is_choice else array[row, ...] for array, is_choice in pairs)
            )
            for row in range(len(arrays[0]))
        ]

    def conformed(self, action: Any) -> np.ndarray | None:
        """As a decoded row."""
        try:
            given = nesting.taken_apart(self._structure, action)
        except ValueError:
            return None
        values: Any = [leaf.conformed(each) for (_, leaf), each in zip(self.leaves, given, strict=True)]
        return (
            None if any(each is None for each in values) else np.concatenate(values, None, dtype=np.float64)
        )

    def __str__(self) -> str:
        return ", ".join(f"action{nesting.subscripts(path)} {leaf}" for path, leaf in self.leaves)


def _spans(widths: list[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(widths)])))


class PartsWithChoices(Parts):
    """A mask has the action's structure, with nothing for a Box, or is one flat array of all the flags."""

    _choices: Any  # the `DiscreteActions` of all the discrete leaves, as one flat space

    def _hold_choices(self, description: dict[str, Any], leaves: list[Any], choices: Any) -> None:
        self._hold(description, leaves)
        self._choices = choices
        self._masks = PartMasks(self._structure, self.leaves)

    def allows(self, action: Any, mask: np.ndarray) -> bool:
        row = action if isinstance(action, np.ndarray) else self.conformed(action)
        return row is not None and self._choices.allows(row[self.is_choice], mask)

    def encode_mask(self, mask: Any, *, episode_over: bool = False) -> np.ndarray:
        flat = mask if mask is None or is_flat(mask) else self._masks.flags(mask)
        return self._choices.encode_mask(flat, episode_over=episode_over)

    def encode_masks(self, masks: Any, *, may_be_empty: np.ndarray) -> np.ndarray:
        flat = masks if isinstance(masks, np.ndarray) else self._masks.flags(masks, may_be_empty.shape)
        return self._choices.encode_masks(flat, may_be_empty=may_be_empty)

    def item_flags(self, mask: Any) -> np.ndarray | None:
        own = mask if is_flat(mask) else self._masks.by_leaf(mask)[0][2]
        return None if own is None else self._choices.item_flags(own)

    def decode_mask(self, mask: np.ndarray) -> Any:
        return self._masks.structured(mask)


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
