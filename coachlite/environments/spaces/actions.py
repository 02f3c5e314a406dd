"""Agents choose indices from 0, or numbers in [-1, 1]. These turn them into what the environment expects."""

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
_INSTEAD = {
    spaces.OneOf: "Use a Dict with a Discrete for which one it is, and a part for each.",
    spaces.Sequence: "Choose one item at each step, with a Discrete and env.action_selects.",
    spaces.Graph: "Choose one node or edge at each step, with a Discrete and env.action_selects.",
    spaces.Text: "Use a Discrete over the texts, or over their tokens, one at each step.",
}


class Decoded(np.ndarray):
    """Marks a batch of actions that is already in the environment's terms, and must not be decoded again."""


class Actions(ABC):
    kind: str  # discrete, multi-discrete, continuous or hybrid
    size: int  # the number of choices, which is a mask's length, or else of continuous dimensions
    low: Any
    high: Any
    # All the choices as one flat space, and all the continuous values as another, if there are any.
    discrete: "DiscreteActions | None" = None
    continuous: "ContinuousActions | None" = None
    selects: nesting.Path | None = (
        None  # the path of the observation's set, if the choice is an index into one
    )
    has_parts = False

    def __init__(self, description: dict[str, Any]) -> None:
        """`description` is plain data, so that a checkpoint can rebuild this without the environment."""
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
        return Actions.described(
            {"structure": structure, "leaves": leaves} if structure else leaves[0], max_items
        )

    @staticmethod
    def described(description: dict[str, Any], max_items: int = MAX_ITEMS) -> "Actions":
        if "structure" not in description:
            return (
                ContinuousActions(description)
                if "low" in description
                else DiscreteActions(description, max_items)
            )
        leaves = [Actions.described(leaf, max_items) for leaf in description["leaves"]]
        if all(leaf.discrete for leaf in leaves):
            return DiscreteParts(description, leaves)
        return (HybridActions if any(leaf.discrete for leaf in leaves) else ContinuousParts)(
            description, leaves
        )

    @property
    def is_one_array(self) -> bool:
        """Whether the space is one array with fixed bounds: not a Dict, a Tuple or an index into a set."""
        return not self.has_parts and self.selects is None

    def means_same_as(self, other: "Actions", *, bounded: bool) -> bool:
        """Whether one's flat values can be read as the other's. With `bounded`, the bounds must agree."""
        own, theirs = ([(path, leaf.kind, leaf.size) for path, leaf in each.leaves] for each in (self, other))
        if (self.kind, self.selects) != (other.kind, other.selects):
            return False
        if self.has_parts and other.has_parts and own != theirs:
            return False
        ends = [np.ravel([each.low, each.high]) for each in (self, other)]
        return not bounded or (self.size == other.size and np.allclose(ends[0], ends[1]))

    def conformed(self, action: Any) -> np.ndarray | None:
        """An action in the environment's terms, with the space's shape and dtype. None if it is outside."""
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
        """One action as the environment takes it."""

    @abstractmethod
    def decode_batch(self, actions: np.ndarray) -> np.ndarray:
        """An array in the environment's terms, with a row for each copy."""

    @abstractmethod
    def decode_each(self, actions: np.ndarray) -> Iterable[Any]:
        """A batch of actions, each as a single environment takes it."""

    def by_leaf(self, decoded: np.ndarray) -> list[np.ndarray]:
        """From what `decode_batch` gives to an array for each of `leaves`."""
        return [np.asarray(decoded)]

    def for_vector(self, decoded: np.ndarray) -> Any:
        """From what `decode_batch` gives to what a vector environment takes."""
        return np.asarray(decoded)

    def for_each(self, decoded: np.ndarray) -> list[Any]:
        """From what `decode_batch` gives to what single environments take."""
        rows = np.asarray(decoded)
        is_plain = rows.ndim == 1 and rows.dtype.kind == "i"
        return rows.tolist() if is_plain else [rows[row, ...] for row in range(len(rows))]

    @abstractmethod
    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        """Uniformly random actions, in the agents' encoding."""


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
        advice = next((text for kind, text in _INSTEAD.items() if isinstance(space, kind)), usual)
        raise PresetError(f"no agent can act in the space {space!r:.80}. {advice}")
    return {"shape": list(space.shape or ()), "dtype": str(space.dtype), **details}


class DiscreteActions(Actions):
    """One index for a Discrete space; a vector of them for MultiDiscrete and MultiBinary.

    Where it `selects` an item, scores and masks may have any number of entries, and not only `size`.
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
        """The allowed choices with the highest scores, from a row of `size` scores for each environment."""
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if not self._shape:
            return scores.argmax(-1)
        return np.stack([part.argmax(-1) for part in np.split(scores, self.offsets[1:], -1)], -1)

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        return self.best(rng.random((count, self.size if mask is None else mask.shape[-1])), mask)

    def nearest_allowed(self, action: np.ndarray, masks: np.ndarray) -> np.ndarray:
        """For each mask, the action with each forbidden choice moved on to the next one that is allowed."""
        sizes = self.sizes if self._shape else [masks.shape[-1]]
        distances = [
            (np.arange(size) - choice) % size for size, choice in zip(sizes, np.ravel(action), strict=True)
        ]
        return self.best(-np.concatenate(distances), masks)

    def allows(self, action: Any, mask: np.ndarray) -> bool:
        """Whether the encoded mask allows an action that is in the environment's terms."""
        positions = (self.offsets + np.ravel(action) - self._starts).astype(int)
        return bool(positions[-1] < len(mask) and mask[positions].all())

    def decode_mask(self, mask: np.ndarray) -> Any:
        """The mask in the form that a user's rule is given."""
        return mask.copy()

    def __str__(self) -> str:
        if self.selects is not None:
            first = f", from {self.low}" * bool(self.low)
            return f"an index into observation{nesting.subscripts(self.selects)}{first}"
        return f"{self.kind} from {self.low} to {self.high}"


class ContinuousActions(Actions):
    """[-1, 1] spans each bounded dimension. An unbounded one keeps its own scale."""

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
        self.half_range = (high - low + self.is_whole) / 2  # whole numbers get equal shares of the range
        # An unbounded dimension is centred on 0, or one unit inside its only bound if 0 is nearer to that.
        near_zero = np.clip(0.0, self._low + 1, np.maximum(self._low + 1, self._high - 1))
        self.centre = np.where(bounded, (low + high) / 2, near_zero)
        self._is_plain = (
            (self._dtype, self._shape) == (np.float32, (self.size,))
            and (self.half_range == 1).all()
            and not self.centre.any()
        )

    def decode(self, action: np.ndarray) -> Any:
        if self._is_plain:  # the usual space, in which there is nothing to scale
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
        """The inverse of `decode_batch`."""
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
    """What the `Actions` of every Dict and Tuple share: converting between one row and the parts.

    An encoded row holds all the choices, and then all the continuous values. A decoded row is of float64,
    and holds the values of each leaf in the space's order.
    """

    has_parts = True
    discrete: DiscreteActions | None

    def _hold(self, description: dict[str, Any], leaves: list[Any]) -> None:
        self.description, self._structure = description, description["structure"]
        self.leaves = list(zip(nesting.paths_of(self._structure), leaves, strict=True))
        widths = [np.size(leaf.low) for leaf in leaves]
        self._in_decoded = nesting.spans(widths)
        order = sorted(range(len(leaves)), key=lambda number: not leaves[number].discrete)
        in_agents = dict(zip(order, nesting.spans([widths[number] for number in order]), strict=True))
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
        """The action as a decoded row, or None if it is outside the space."""
        try:
            given = nesting.taken_apart(self._structure, action)
        except ValueError:
            return None
        values: Any = [leaf.conformed(each) for (_, leaf), each in zip(self.leaves, given, strict=True)]
        return (
            None if any(each is None for each in values) else np.concatenate(values, None, dtype=np.float64)
        )

    def allows(self, action: Any, mask: np.ndarray) -> bool:
        row = action if isinstance(action, np.ndarray) else self.conformed(action)
        assert self.discrete
        return row is not None and DiscreteActions.allows(self.discrete, row[self.is_choice], mask)

    def decode_mask(self, mask: np.ndarray) -> Any:
        """In the action's structure, with None for each Box."""
        edges = np.cumsum([leaf.size for _, leaf in self.leaves if leaf.discrete])[:-1]
        flags = iter(np.split(mask.copy(), edges))
        return nesting.assembled(self._structure, (leaf.discrete and next(flags) for _, leaf in self.leaves))

    def __str__(self) -> str:
        return ", ".join(f"action{nesting.subscripts(path)} {leaf}" for path, leaf in self.leaves)


def _joined_choices(leaves: list[Any]) -> tuple[dict[str, Any], int]:
    """The arguments of one `DiscreteActions` for all the discrete leaves."""
    chosen = [leaf for leaf in leaves if leaf.discrete]
    if len(chosen) == 1 and chosen[0].kind == "discrete":
        return chosen[0].description, chosen[0].size
    joined = {name: [each for leaf in chosen for each in getattr(leaf, name)] for name in ("sizes", "starts")}
    return {"shape": [len(joined["sizes"])], "dtype": "int64", **joined}, 0


class DiscreteParts(Parts, DiscreteActions):
    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        DiscreteActions.__init__(self, *_joined_choices(leaves))
        self._hold(description, leaves)


class ContinuousParts(Parts, ContinuousActions):
    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        ends = {end: [each for leaf in leaves for each in leaf.description[end]] for end in ("low", "high")}
        ContinuousActions.__init__(self, {"shape": [len(ends["low"])], "dtype": "float64", **ends})
        self.half_range = np.concatenate([leaf.half_range for leaf in leaves])
        self.is_whole = any(leaf.is_whole for leaf in leaves)
        self._hold(description, leaves)


class HybridActions(Parts, Actions):
    """Choices beside continuous values, in one array of floats."""

    kind = "hybrid"
    discrete: DiscreteActions
    continuous: ContinuousActions

    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        self.discrete = DiscreteActions(*_joined_choices(leaves))
        self._hold(description, leaves)
        boxes = [leaf for leaf in leaves if leaf.continuous]
        self.continuous = ContinuousParts({"structure": {"inner": [None] * len(boxes)}}, boxes)
        self.size, self.sizes, self.selects = self.discrete.size, self.discrete.sizes, self.discrete.selects
        self.is_bounded = self.continuous.is_bounded
        self.low, self.high = (
            np.concatenate([getattr(leaf, end) for leaf in leaves], None) for end in ("low", "high")
        )

    def join(self, choices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """A batch of encoded actions, from a batch of choices and one of continuous values."""
        return np.concatenate([choices.reshape(len(values), -1), values], 1, dtype=np.float32)

    def split(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The choices as whole numbers, and the continuous values, each along the last axis."""
        return actions[..., : len(self.sizes)].astype(np.int64), actions[..., len(self.sizes) :]

    def nearest_allowed(self, action: np.ndarray, masks: np.ndarray) -> np.ndarray:
        choices, values = self.split(action)
        return self.join(self.discrete.nearest_allowed(choices, masks), np.tile(values, (len(masks), 1)))

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        return self.join(self.discrete.random(rng, count, mask), self.continuous.random(rng, count, None))
