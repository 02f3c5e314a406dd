"""Agents choose indices from 0, or numbers in [-1, 1]. These turn them into what the environment expects."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.environments.spaces import nesting
from coachlite.environments.spaces.observations import choices, refuse_old_gym
from coachlite.environments.spaces.parts import Parts, PartsWithChoices, flattened
from coachlite.environments.spaces.sets import MAX_ITEMS
from coachlite.errors import PresetError, UserCodeError

# A bound this large is a way of writing "none".
UNBOUNDED = 1e15
_INSTEAD = {
    spaces.OneOf: "Use a Dict with a Discrete for which one it is, and a part for each.",
    spaces.Sequence: "Choose one item at each step, with a Discrete and env.action_selects.",
    spaces.Graph: "Choose one node or edge at each step, with a Discrete and env.action_selects.",
    spaces.Text: "Use a Discrete over the texts, or over their tokens, one at each step.",
}


class Decoded(np.ndarray):
    """Rows of actions that are in the environment's terms already, and reach it unrounded."""


class Actions(ABC):
    kind: str  # discrete, multi-discrete, continuous or hybrid
    size: int  # the choices, which a mask has a flag for; where there are none, the dimensions
    low: Any
    high: Any
    # What there is of each sort.
    discrete: "DiscreteActions | None" = None
    continuous: "ContinuousActions | None" = None
    selects: nesting.Path | None = None  # where in the observation the set is that the choice is an index of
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
        """The same, as single environments take them."""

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
        """Uniformly random actions, as agents write them."""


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

    def item_flags(self, mask: Any) -> np.ndarray | None:
        """The environment's own mask over a set's items, however long it is."""
        return flattened(mask).astype(bool)

    def decode_mask(self, mask: np.ndarray) -> Any:
        """As a rule of the user's is given it."""
        return mask.copy()

    def encode_mask(self, mask: Any, *, episode_over: bool = False) -> np.ndarray:
        """One flag for each choice, from one array or, as Gymnasium writes it, one for each dimension."""
        if mask is None:
            return np.ones(self.size, bool)
        allowed = flattened(mask).astype(bool)
        if allowed.size != self.size:
            raise UserCodeError(f"action_mask has {allowed.size} entries for {self.size} choices")
        if np.logical_or.reduceat(allowed, self.offsets).all():
            return allowed
        if not episode_over:
            raise UserCodeError("action_mask allows no action, yet the episode goes on")
        return np.ones(self.size, bool)

    def encode_masks(self, masks: Any, *, may_be_empty: np.ndarray) -> np.ndarray:
        """The same for a vector environment, each of whose arrays has a first axis for the copies."""
        count, parts = len(may_be_empty), masks if isinstance(masks, tuple) else [masks]
        if sum(map(np.size, parts)) != count * self.size or any(np.shape(p)[:1] != (count,) for p in parts):
            shapes = " and ".join(str(np.shape(part)) for part in parts)
            raise UserCodeError(
                f"action_mask has shape {shapes}, for {count} copies with {self.size} choices"
            )
        allowed = np.concatenate([np.reshape(part, (count, -1)) for part in parts], 1).astype(bool)
        is_empty = ~np.logical_or.reduceat(allowed, self.offsets, 1).all(1)
        if len(stuck := np.flatnonzero(is_empty & ~may_be_empty)):
            raise UserCodeError(f"action_mask allows copy {stuck[0]} no action, yet its episode goes on")
        allowed[is_empty] = True
        return allowed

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
        # With one bound only, begin a unit inside it.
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
        """Rows of the environment's actions, as agents write them."""
        return ((actions - self.centre) / np.where(self.half_range, self.half_range, 1)).astype(np.float32)

    @property
    def unit_volume(self) -> float:
        """What a unit cube of an agent's actions covers of the environment's."""
        return float(self.half_range.prod())

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)

    def __str__(self) -> str:
        return f"continuous from {self.low} to {self.high}"


def _joined_choices(leaves: list[Any]) -> tuple[dict[str, Any], int]:
    """The arguments of one `DiscreteActions` for all the discrete leaves."""
    chosen = [leaf for leaf in leaves if leaf.discrete]
    if len(chosen) == 1 and chosen[0].kind == "discrete":
        return chosen[0].description, chosen[0].size
    joined = {name: [each for leaf in chosen for each in getattr(leaf, name)] for name in ("sizes", "starts")}
    return {"shape": [len(joined["sizes"])], "dtype": "int64", **joined}, 0


class DiscreteParts(PartsWithChoices, DiscreteActions):
    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        joined = _joined_choices(leaves)
        DiscreteActions.__init__(self, *joined)
        self._hold_choices(description, leaves, DiscreteActions(*joined))


class ContinuousParts(Parts, ContinuousActions):
    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        ends = {end: [each for leaf in leaves for each in leaf.description[end]] for end in ("low", "high")}
        ContinuousActions.__init__(self, {"shape": [len(ends["low"])], "dtype": "float64", **ends})
        self.half_range = np.concatenate([leaf.half_range for leaf in leaves])
        self.is_whole = any(leaf.is_whole for leaf in leaves)
        self._hold(description, leaves)


class HybridActions(PartsWithChoices, Actions):
    """Choices beside continuous values, in one array of floats."""

    kind = "hybrid"
    discrete: DiscreteActions
    continuous: ContinuousActions

    def __init__(self, description: dict[str, Any], leaves: list[Any]) -> None:
        self.discrete = DiscreteActions(*_joined_choices(leaves))
        self._hold_choices(description, leaves, self.discrete)
        boxes = [leaf for leaf in leaves if leaf.continuous]
        self.continuous = ContinuousParts({"structure": {"inner": [None] * len(boxes)}}, boxes)
        self.size, self.sizes, self.selects = self.discrete.size, self.discrete.sizes, self.discrete.selects
        self.is_bounded = self.continuous.is_bounded
        self.low, self.high = (
            np.concatenate([getattr(leaf, end) for leaf in leaves], None) for end in ("low", "high")
        )

    def join(self, choices: np.ndarray, values: np.ndarray) -> np.ndarray:
        """From a row of each for each environment."""
        return np.concatenate([choices.reshape(len(values), -1), values], 1, dtype=np.float32)

    def split(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The choices as whole numbers, and the continuous values, each along the last axis."""
        return actions[..., : len(self.sizes)].astype(np.int64), actions[..., len(self.sizes) :]

    def nearest_allowed(self, action: np.ndarray, masks: np.ndarray) -> np.ndarray:
        choices, values = self.split(action)
        return self.join(self.discrete.nearest_allowed(choices, masks), np.tile(values, (len(masks), 1)))

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        return self.join(self.discrete.random(rng, count, mask), self.continuous.random(rng, count, None))
