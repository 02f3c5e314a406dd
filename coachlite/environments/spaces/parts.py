"""What the `Actions` of a Dict or a Tuple have in common: going between one row and the parts."""

import itertools
from typing import Any

import numpy as np

from coachlite.environments.spaces import nesting
from coachlite.environments.spaces.part_masks import PartMasks, is_flat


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
