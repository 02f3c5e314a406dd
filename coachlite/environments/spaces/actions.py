"""Converts an agent's actions, which are indices from 0 or numbers in [-1, 1], to the environment's form."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.environments.spaces import nesting
from coachlite.environments.spaces.observations import choices, refuse_old_gym
from coachlite.environments.spaces.sets import MAX_ITEMS
from coachlite.errors import PresetError

# A bound this large counts as no bound.
UNBOUNDED = 1e15
_ALTERNATIVES = {
    spaces.OneOf: "Use a Dict with a Discrete that selects the alternative, and a part for each.",
    spaces.Sequence: "Choose one item at each step, with a Discrete and env.action_selects.",
    spaces.Graph: "Choose one node or edge at each step, with a Discrete and env.action_selects.",
    spaces.Text: "Use a Discrete over the texts, or over their tokens, one at each step.",
}


class Decoded(np.ndarray):
    """Marks a batch of actions that is already in the environment's form, so it is not decoded again."""


class Actions(ABC):
    kind: str  # discrete, multi-discrete, continuous or hybrid
    # The number of discrete choices, which is also the length of a mask. For a purely continuous action, the
    # number of dimensions.
    size: int
    low: Any
    high: Any
    # `discrete` joins all the action's discrete parts into one flat space, and `continuous` does the same for
    # its continuous parts. Each is None if the action has no such part.
    discrete: "DiscreteActions | None" = None
    continuous: "ContinuousActions | None" = None
    # If the action is an index into a set in the observation, this is the set's path.
    selects: nesting.Path | None = None
    has_parts = False

    def __init__(self, description: dict[str, Any]) -> None:
        """Takes the space as plain data, so that a checkpoint can rebuild it without the environment."""
        self.description = description
        self._shape, self._dtype = tuple(description["shape"]), np.dtype(description["dtype"])
        self.leaves: list[tuple[nesting.Path, Any]] = [([], self)]

    @staticmethod
    def of(space: Any, *, selects: nesting.Path | None = None, max_items: int = MAX_ITEMS) -> "Actions":
        leaves = [_description(leaf) for _, leaf in nesting.leaves(space)]
        if not leaves:
            raise PresetError(f"the action space {space} is empty")
        if selects is not None:
            chosen = [leaf for leaf in leaves if "sizes" in leaf]
            if len(chosen) != 1 or chosen[0]["shape"]:
                raise PresetError(
                    "env.action_selects needs one Discrete action, alone or beside Boxes in a Dict or Tuple, "
                    f"but the action space is {space!r:.200}."
                )
            del chosen[0]["sizes"]
            chosen[0]["selects"] = selects
        structure = nesting.structure_of(space)
        description = {"structure": structure, "leaves": leaves} if structure else leaves[0]
        return Actions.described(description, max_items)

    @staticmethod
    def described(description: dict[str, Any], max_items: int = MAX_ITEMS) -> "Actions":
        if "low" in description:
            return ContinuousActions(description)
        if "structure" not in description:
            return DiscreteActions(description, max_items)
        leaves = [Actions.described(leaf, max_items) for leaf in description["leaves"]]
        if all(leaf.discrete for leaf in leaves):
            return DiscreteParts(description, leaves)
        if any(leaf.discrete for leaf in leaves):
            return HybridActions(description, leaves)
        return ContinuousParts(description, leaves)

    @property
    def is_one_array(self) -> bool:
        """Whether an action is one array with fixed bounds: not a Dict, a Tuple or an index into a set."""
        return not self.has_parts and self.selects is None

    def means_same_as(self, other: "Actions", *, bounded: bool) -> bool:
        """Returns whether an action, as a flat row of numbers, means the same in this space and in `other`.

        With `bounded`, the sizes and bounds must be equal too.
        """
        own, theirs = ([(path, leaf.kind, leaf.size) for path, leaf in each.leaves] for each in (self, other))
        if (self.kind, self.selects) != (other.kind, other.selects):
            return False
        if self.has_parts and other.has_parts and own != theirs:
            return False
        ends = [np.ravel([each.low, each.high]) for each in (self, other)]
        return not bounded or (self.size == other.size and np.allclose(ends[0], ends[1]))

    def conformed(self, action: Any) -> np.ndarray | None:
        """Casts an environment action to the space's shape and dtype. Returns None if it does not fit."""
        try:
            given = np.asarray(action, float)
        except (TypeError, ValueError):
            return None
        fits = given.squeeze().shape == tuple(length for length in self._shape if length != 1)
        if not (fits and (np.abs(given) < 3e38).all()):
            return None
        is_whole = self._dtype.kind != "f"
        given = given.reshape(self._shape).astype(float if is_whole else self._dtype)
        high = self.high if self.selects is None else np.inf
        is_inside = (given >= self.low) & (given <= high) & (given == np.rint(given) if is_whole else True)
        return given.astype(self._dtype) if is_inside.all() else None

    @abstractmethod
    def decode(self, action: np.ndarray) -> Any:
        """Converts one encoded action to the form that the environment takes."""

    @abstractmethod
    def decode_batch(self, actions: np.ndarray) -> np.ndarray:
        """Converts a batch of encoded actions to one array of environment actions."""

    @abstractmethod
    def decode_each(self, actions: np.ndarray) -> Iterable[Any]:
        """Converts a batch of encoded actions to a separate action for each environment."""

    def by_leaf(self, decoded: np.ndarray) -> list[np.ndarray]:
        """Splits the result of `decode_batch` into one array for each of `leaves`."""
        return [np.asarray(decoded)]

    def for_vector(self, decoded: np.ndarray) -> Any:
        """Converts the result of `decode_batch` to the form that a vector environment takes."""
        return np.asarray(decoded)

    def for_each(self, decoded: np.ndarray) -> list[Any]:
        """Splits the result of `decode_batch` into a separate action for each environment."""
        rows = np.asarray(decoded)
        is_plain = rows.ndim == 1 and rows.dtype.kind == "i"
        return rows.tolist() if is_plain else [rows[row, ...] for row in range(len(rows))]

    @abstractmethod
    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        """Returns `count` uniformly random encoded actions."""


def _description(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        details = {"low": space.low.ravel().tolist(), "high": space.high.ravel().tolist()}
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        details = choices(space)
    elif isinstance(space, spaces.MultiBinary):
        details = {"sizes": [2] * math.prod(space.shape), "starts": [0] * math.prod(space.shape)}
    else:
        refuse_old_gym(space)
        usual = "Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of them."
        advice = next((text for kind, text in _ALTERNATIVES.items() if isinstance(space, kind)), usual)
        raise PresetError(f"no agent can act in the space {space!r:.80}. {advice}")
    return {"shape": list(space.shape or ()), "dtype": str(space.dtype), **details}


class DiscreteActions(Actions):
    """Encodes a Discrete action as one index, and a MultiDiscrete or MultiBinary as a vector of indices.

    If the action selects an item of a set, scores and masks may be shorter or longer than `size`.
    """

    def __init__(self, description: dict[str, Any], max_items: int = MAX_ITEMS) -> None:
        super().__init__(description)
        self.discrete, self.selects = self, description.get("selects")
        self.sizes: list[int] = description["sizes"] if self.selects is None else [max_items]
        self.starts: list[int] = description["starts"]
        self.kind = "multi-discrete" if self._shape else "discrete"
        self.size = sum(self.sizes)
        self._starts = np.array(self.starts)
        self.offsets = np.cumsum([0, *self.sizes[:-1]])
        self.low, self.high = (
            end.astype(self._dtype).reshape(self._shape) if self._shape else int(end[0])
            for end in (self._starts, self._starts + self.sizes - 1)
        )

    def decode(self, action: np.ndarray) -> Any:
        if not self._shape:
            return int(action) + self.starts[0]
        return (action + self._starts).astype(self._dtype).reshape(self._shape)

    def decode_batch(self, actions: np.ndarray) -> np.ndarray:
        return (actions + self._starts).astype(self._dtype).reshape(len(actions), *self._shape)

    def decode_each(self, actions: np.ndarray) -> Iterable[Any]:
        is_plain = not self._shape and not self.low and actions.dtype.kind == "i"
        return actions.tolist() if is_plain else map(self.decode, actions)

    def best(self, scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Returns the allowed action with the highest score, for each row of `scores`."""
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if not self._shape:
            return scores.argmax(-1)
        return np.stack([part.argmax(-1) for part in np.split(scores, self.offsets[1:], -1)], -1)

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        return self.best(rng.random((count, self.size if mask is None else mask.shape[-1])), mask)

    def nearest_allowed(self, action: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """Returns a batch that repeats `action` for each of `masks`.

        Where a mask forbids one of the action's choices, the next allowed choice replaces it.
        """
        sizes = self.sizes if self._shape else [masks.shape[-1]]
        distances = [
            (np.arange(size) - choice) % size for size, choice in zip(sizes, np.ravel(action), strict=True)
        ]
        return self.best(-np.concatenate(distances), masks)

    def allows(self, action: Any, mask: np.ndarray) -> bool:
        """Returns whether the encoded `mask` allows `action`, which is in the environment's form."""
        positions = (self.offsets + np.ravel(action) - self._starts).astype(int)
        return bool(positions[-1] < len(mask) and mask[positions].all())

    def decode_mask(self, mask: np.ndarray) -> Any:
        """Returns the mask in the form that is passed to a rule, which is a user's fixed policy."""
        return mask.copy()

    def __str__(self) -> str:
        if self.selects is not None:
            first = f", from {self.low}" * bool(self.low)
            return f"an index into observation{nesting.subscripts(self.selects)}{first}"
        return f"{self.kind} from {self.low} to {self.high}"


class ContinuousActions(Actions):
    """Maps [-1, 1] to the range of each bounded dimension. An unbounded dimension is not rescaled."""

    kind = "continuous"

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description)
        self.continuous = self
        self._low, self._high = (np.array(description[end], np.float64) for end in ("low", "high"))
        self.low, self.high = (
            np.array(description[end], self._dtype).reshape(self._shape) for end in ("low", "high")
        )
        self.size = self._low.size
        bounded = (np.abs(self._low) < UNBOUNDED) & (np.abs(self._high) < UNBOUNDED)
        self.is_bounded = bool(bounded.all())
        low, high = np.where(bounded, self._low, -1.0), np.where(bounded, self._high, 1.0)
        self.is_whole = self._dtype.kind != "f"
        # An integer range is widened by 1, so that rounding gives every value an equal share of [-1, 1].
        self.half_range = (high - low + self.is_whole) / 2
        # A dimension that lacks a bound is centred on 0. If it is bounded on one side, the centre is moved as
        # needed to lie at least 1 inside that bound.
        near_zero = np.clip(0.0, self._low + 1, np.maximum(self._low + 1, self._high - 1))
        self.centre = np.where(bounded, (low + high) / 2, near_zero)
        self._is_plain = (
            (self._dtype, self._shape) == (np.float32, (self.size,))
            and (self.half_range == 1).all()
            and not self.centre.any()
        )

    def decode(self, action: np.ndarray) -> Any:
        if self._is_plain:  # a float32 vector in [-1, 1] needs only clipping
            return np.minimum(np.maximum(action, self.low), self.high, dtype=np.float32)
        return self.decode_batch(np.asarray(action)[None])[0, ...]

    def decode_each(self, actions: np.ndarray) -> Iterable[Any]:
        decoded = self.decode(actions) if self._is_plain else self.decode_batch(actions)
        return [decoded[row, ...] for row in range(len(decoded))]

    def decode_batch(self, actions: np.ndarray) -> np.ndarray:
        scaled = self.centre + self.half_range * actions
        if self.is_whole:
            scaled = np.rint(scaled)
        bounded = np.minimum(np.maximum(scaled, self._low), self._high)
        return bounded.astype(self._dtype).reshape(len(actions), *self._shape)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """Converts a batch of environment actions to encoded ones. This inverts `decode_batch`."""
        return ((actions - self.centre) / np.where(self.half_range, self.half_range, 1)).astype(np.float32)

    @property
    def unit_volume(self) -> float:
        """The volume, in the environment's units, of a unit cube of encoded actions."""
        return float(self.half_range.prod())

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)

    def __str__(self) -> str:
        return f"continuous from {self.low} to {self.high}"


class Parts:
    """A mixin for Dict and Tuple actions, which converts between one flat row and the separate parts.

    An encoded row holds all the discrete choices, and then all the continuous values. A decoded row is
    float64, and holds each leaf's values in the space's order.
    """

    has_parts = True
    discrete: DiscreteActions | None

    def _set_parts(self, description: dict[str, Any], leaves: list[Any]) -> None:
        self.description, self._structure = description, description["structure"]
        self.leaves = list(zip(nesting.paths_of(self._structure), leaves, strict=True))
        widths = [np.size(leaf.low) for leaf in leaves]
        self._in_decoded = nesting.spans(widths)
        order = sorted(range(len(leaves)), key=lambda number: not leaves[number].discrete)
        in_encoded = dict(zip(order, nesting.spans([widths[number] for number in order]), strict=True))
        self._in_encoded = [in_encoded[number] for number in range(len(leaves))]
        # For each column of a decoded row, whether it holds a discrete choice.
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
            for (_, leaf), span in zip(self.leaves, self._in_encoded, strict=True)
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
        """Builds one dict or tuple action for each row, from one array for each leaf.

        As in Gymnasium's samples, a Discrete becomes a scalar, and a Box is an array even if it has no axes.
        """
        pairs = [(array, leaf.discrete) for array, (_, leaf) in zip(arrays, self.leaves, strict=True)]
        return [
            nesting.assembled(
                self._structure, (array[row] if is_choice else array[row, ...] for array, is_choice in pairs)
            )
            for row in range(len(arrays[0]))
        ]

    def conformed(self, action: Any) -> np.ndarray | None:
        """Flattens an environment action into one row. Returns None if the action is outside the space."""
        try:
            given = nesting.taken_apart(self._structure, action)
        except ValueError:
            return None
        values: Any = [leaf.conformed(each) for (_, leaf), each in zip(self.leaves, given, strict=True)]
        if any(each is None for each in values):
            return None
        return np.concatenate(values, None, dtype=np.float64)

    def allows(self, action: Any, mask: np.ndarray) -> bool:
        row = action if isinstance(action, np.ndarray) else self.conformed(action)
        assert self.discrete
        return row is not None and DiscreteActions.allows(self.discrete, row[self.is_choice], mask)

    def decode_mask(self, mask: np.ndarray) -> Any:
        """Returns the mask nested like the action, with None for each Box."""
        edges = np.cumsum([leaf.size for _, leaf in self.leaves if leaf.discrete])[:-1]
        flags = iter(np.split(mask.copy(), edges))
        return nesting.assembled(self._structure, (leaf.discrete and next(flags) for _, leaf in self.leaves))

    def __str__(self) -> str:
        return ", ".join(f"action{nesting.subscripts(path)} {leaf}" for path, leaf in self.leaves)


def _joined_choices(leaves: list[Any]) -> tuple[dict[str, Any], int]:
    """Returns the arguments for a single `DiscreteActions` that covers all the discrete leaves."""
    chosen = [leaf for leaf in leaves if leaf.discrete]
    if len(chosen) == 1 and chosen[0].kind == "discrete":
        return chosen[0].description, chosen[0].size
    joined = {name: [each for leaf in chosen for each in getattr(leaf, name)] for name in ("sizes", "starts")}
    return {"shape": [len(joined["sizes"])], "dtype": "int64", **joined}, 0


class DiscreteParts(Parts, DiscreteActions):
    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        DiscreteActions.__init__(self, *_joined_choices(leaves))
        self._set_parts(description, leaves)


class ContinuousParts(Parts, ContinuousActions):
    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        ends = {end: [each for leaf in leaves for each in leaf.description[end]] for end in ("low", "high")}
        ContinuousActions.__init__(self, {"shape": [len(ends["low"])], "dtype": "float64", **ends})
        self.half_range = np.concatenate([leaf.half_range for leaf in leaves])
        self.is_whole = any(leaf.is_whole for leaf in leaves)
        self._set_parts(description, leaves)


class HybridActions(Parts, Actions):
    """Actions with both discrete and continuous parts, encoded as one array of floats."""

    kind = "hybrid"
    discrete: DiscreteActions
    continuous: ContinuousActions

    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        self.discrete = DiscreteActions(*_joined_choices(leaves))
        self._set_parts(description, leaves)
        boxes = [leaf for leaf in leaves if leaf.continuous]
        self.continuous = ContinuousParts({"structure": {"inner": [None] * len(boxes)}}, boxes)
        self.size, self.sizes, self.selects = self.discrete.size, self.discrete.sizes, self.discrete.selects
        self.is_bounded = self.continuous.is_bounded
        self.low, self.high = (
            np.concatenate([getattr(leaf, end) for leaf in leaves], None) for end in ("low", "high")
        )

    def join(self, choices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Joins a batch of discrete choices and a batch of continuous values into encoded actions."""
        return np.concatenate([choices.reshape(len(values), -1), values], 1, dtype=np.float32)

    def split(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits encoded actions into integer choices and continuous values."""
        return actions[..., : len(self.sizes)].astype(np.int64), actions[..., len(self.sizes) :]

    def nearest_allowed(self, action: np.ndarray, masks: np.ndarray) -> np.ndarray:
        choices, values = self.split(action)
        return self.join(self.discrete.nearest_allowed(choices, masks), np.tile(values, (len(masks), 1)))

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        return self.join(self.discrete.random(rng, count, mask), self.continuous.random(rng, count, None))
