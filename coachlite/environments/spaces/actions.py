"""Agents choose indices from 0, or numbers in [-1, 1]. These turn them into what the environment expects."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.environments.spaces.observations import choices, refuse_old_gym
from coachlite.errors import PresetError, UserCodeError

# A bound this large is a way of writing "none".
UNBOUNDED = 1e15


class Decoded(np.ndarray):
    """Rows of actions that are in the environment's terms already, and reach it unrounded."""

    def each(self) -> list[Any]:
        """As single environments take them."""
        rows = np.asarray(self)
        is_plain = rows.ndim == 1 and rows.dtype.kind == "i"
        return rows.tolist() if is_plain else [rows[row, ...] for row in range(len(rows))]


class Actions(ABC):
    kind: str  # discrete, multi-discrete or continuous
    size: int  # outputs that a network needs: one for each choice, or each dimension
    low: Any
    high: Any

    def __init__(self, description: dict[str, Any]) -> None:
        """`description` is plain data, so that a checkpoint can rebuild this without the environment."""
        self.description = description
        self._shape, self._dtype = tuple(description["shape"]), np.dtype(description["dtype"])

    @staticmethod
    def of(space: Any) -> "Actions":
        if isinstance(space, spaces.Box):
            details = {"low": space.low.ravel().tolist(), "high": space.high.ravel().tolist()}
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            details = choices(space)
        elif isinstance(space, spaces.MultiBinary):
            details = {"sizes": [2] * math.prod(space.shape), "starts": [0] * math.prod(space.shape)}
        else:
            refuse_old_gym(space)
            raise PresetError(
                f"no agent can act in the space {space!r:.80}. Wrap the environment so that its actions are "
                "Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary."
            )
        return Actions.described({"shape": list(space.shape or ()), "dtype": str(space.dtype), **details})

    @staticmethod
    def described(description: dict[str, Any]) -> "Actions":
        return ContinuousActions(description) if "low" in description else DiscreteActions(description)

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
        is_inside = (
            (given >= self.low) & (given <= self.high) & (given == np.rint(given) if is_whole else True)
        )
        return given.astype(self._dtype) if is_inside.all() else None

    @abstractmethod
    def decode(self, action: np.ndarray) -> Any:
        """One action as the environment takes it."""

    @abstractmethod
    def decode_batch(self, actions: np.ndarray) -> np.ndarray:
        """A row of actions for each copy, as a vector environment takes them."""

    @abstractmethod
    def decode_each(self, actions: np.ndarray) -> Iterable[Any]:
        """The same, as single environments take them."""

    @abstractmethod
    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        """Uniformly random actions, as agents write them."""


class DiscreteActions(Actions):
    """One index for a Discrete space; a vector of them for MultiDiscrete and MultiBinary."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description)
        self.sizes: list[int] = description["sizes"]
        self.kind = "multi-discrete" if self._shape else "discrete"
        self.size = sum(self.sizes)
        self._starts = np.array(description["starts"])
        self._offsets = np.cumsum([0, *self.sizes[:-1]])
        self.low = self.decode(np.zeros(len(self.sizes), int).squeeze())
        self.high = self.decode(np.array(self.sizes).squeeze() - 1)

    def decode(self, action: np.ndarray) -> Any:
        if not self._shape:
            return int(action) + self.description["starts"][0]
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
        return np.stack([part.argmax(-1) for part in np.split(scores, self._offsets[1:], -1)], -1)

    def random(self, rng: np.random.Generator, count: int, mask: np.ndarray | None) -> np.ndarray:
        return self.best(rng.random((count, self.size)), mask)

    def allows(self, action: Any, mask: np.ndarray) -> bool:
        """Whether the encoded mask allows an action that is in the environment's terms."""
        return bool(mask[(self._offsets + np.ravel(action) - self._starts).astype(int)].all())

    def encode_mask(self, mask: Any, *, episode_over: bool = False) -> np.ndarray:
        """One flag for each choice, from one array or, as Gymnasium writes it, one for each dimension."""
        if mask is None:
            return np.ones(self.size, bool)
        allowed = _flattened(mask).astype(bool)
        if allowed.size != self.size:
            raise UserCodeError(f"action_mask has {allowed.size} entries for {self.size} choices")
        if np.logical_or.reduceat(allowed, self._offsets).all():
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
        is_empty = ~np.logical_or.reduceat(allowed, self._offsets, 1).all(1)
        if len(stuck := np.flatnonzero(is_empty & ~may_be_empty)):
            raise UserCodeError(f"action_mask allows copy {stuck[0]} no action, yet its episode goes on")
        allowed[is_empty] = True
        return allowed

    def __str__(self) -> str:
        return f"{self.kind} from {self.low} to {self.high}"


def _flattened(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_flattened(part) for part in mask])
    return np.ravel(mask)


class ContinuousActions(Actions):
    """[-1, 1] spans each bounded dimension. An unbounded one keeps its own scale."""

    kind = "continuous"

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description)
        self._low, self._high = (np.array(description[end], np.float64) for end in ("low", "high"))
        self.low, self.high = (
            np.array(description[end], self._dtype).reshape(self._shape) for end in ("low", "high")
        )
        self.size = self._low.size
        bounded = (np.abs(self._low) < UNBOUNDED) & (np.abs(self._high) < UNBOUNDED)
        self.is_bounded = bool(bounded.all())
        low, high = np.where(bounded, self._low, -1.0), np.where(bounded, self._high, 1.0)
        self._whole = self._dtype.kind != "f"
        self.half_range = (high - low + self._whole) / 2  # whole numbers get equal shares of the range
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
        if self._whole:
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
