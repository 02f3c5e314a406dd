"""Any observation of fixed size, as the one flat array that agents see."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from coachlite.errors import PresetError, UserCodeError

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_DTYPES = {"numbers": np.float32, "choices": np.float64, "image": None}


class Observations:
    """Numbers are flattened, choices are one-hot, and bytes of images are scaled to [0, 1].

    `parts` is plain data, so that a checkpoint can rebuild this without the environment. Replay stores the
    images of a `framed` observation frame by frame. One that holds nothing else is encoded as bytes, and
    `scaled` only just before a network sees it.
    """

    def __init__(
        self, parts: list[dict[str, Any]], *, framed: bool = False, flags: Sequence[list[Any]] = ()
    ) -> None:
        """`flags` are the paths of the parts that are declared to hold only 0 and 1."""
        self.parts = parts
        self.framed = framed
        self.flags = flags
        sizes = (sum(part["sizes"]) if "sizes" in part else math.prod(part["shape"]) for part in parts)
        edges = [0, *itertools.accumulate(sizes)]
        self.shape = (edges[-1],)
        # Each part, with where it stands in the flat array.
        self.spans = list(zip(parts, itertools.starmap(slice, itertools.pairwise(edges)), strict=True))
        is_bytes = framed and all(part["kind"] == "image" for part in parts)
        self.dtype: Any = np.uint8 if is_bytes else np.float32
        is_plain = parts == [{"path": [], "kind": "numbers", "shape": [edges[-1]]}]
        self._plain_shape = self.shape if is_plain else None  # the usual space, which needs only a copy

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "Observations":
        leaves = list(_leaves(space, []))
        flags = [path for path, leaf in leaves if _holds_flags(leaf) or path == ["action_mask"]]
        observations = cls([_part(leaf, path) for path, leaf in leaves], flags=flags)
        if not observations.shape[0]:
            raise PresetError(f"the observation space {space} is empty")
        return observations

    def encode(self, observation: Any) -> np.ndarray:
        """Always a copy, since an environment may reuse its array."""
        if type(observation) is np.ndarray and observation.shape == self._plain_shape:
            if observation.dtype is _FLOAT32:
                return observation.copy()
            if observation.dtype is _FLOAT64:
                return observation.astype(_FLOAT32)
        if len(self.parts) == 1:
            return self._encode(self.parts[0], _values(self.parts[0], observation))
        return np.concatenate([self._encode(part, _values(part, observation)) for part in self.parts])

    def encode_batch(self, observations: Any, count: int, rows: np.ndarray | None = None) -> np.ndarray:
        """A vector environment's, in which each part has a first axis for the copies: all, or some `rows`."""
        encoded = []
        for part in self.parts:
            values = _values(part | {"shape": [count, *part["shape"]]}, observations).reshape(count, -1)
            encoded.append(self._encode(part, values if rows is None else values[rows]))
        return encoded[0] if len(encoded) == 1 else np.concatenate(encoded, 1)

    def _encode(self, part: dict[str, Any], values: np.ndarray) -> np.ndarray:
        """The part's values lie along the last axis."""
        if part["kind"] == "numbers":
            return values
        if part["kind"] == "choices":
            return _one_hot(part, values) if values.ndim == 1 else _one_hot_rows(part, values)
        if not self.framed:
            return values.astype(np.float32) / 255
        if values.dtype != np.uint8:
            if not np.isin(values, np.arange(256)).all():
                raise UserCodeError(
                    f"the observations do not fit their declared space: {part_name(part)} holds values "
                    "that are not bytes, but its space says uint8"
                )
            values = values.astype(np.uint8)
        return values if self.dtype is np.uint8 else scaled(values)

    def __str__(self) -> str:
        return ", ".join(
            f"{part_name(part)} {part['kind']} {part.get('sizes', part['shape'])}" for part in self.parts
        )


def scaled(encoded: np.ndarray) -> np.ndarray:
    """Encoded observations as the numbers that networks take."""
    return np.divide(encoded, 255, dtype=np.float32) if encoded.dtype.char == "B" else encoded


def choices(space: spaces.Discrete[Any] | spaces.MultiDiscrete) -> dict[str, Any]:
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return {"sizes": np.ravel(sizes).tolist(), "starts": np.ravel(space.start).tolist()}


def _leaves(space: Any, path: list[Any]) -> Iterator[tuple[list[Any], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(inner, [*path, key])
    else:
        yield path, space


def _part(space: Any, path: list[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return {"path": path, "kind": "choices", "shape": list(space.shape or ()), **choices(space)}
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and np.all(space.high == 255)
        kind = "image" if is_bytes and len(space.shape) > 1 else "numbers"
        return {"path": path, "kind": kind, "shape": list(space.shape)}
    refuse_old_gym(space)
    raise PresetError(
        f"observations of the space {space!r:.80} are not supported. Use Gymnasium's Box, Discrete, "
        "MultiDiscrete or MultiBinary, or a Tuple or Dict of them, which all have a fixed size."
    )


def refuse_old_gym(space: Any) -> None:
    """Its spaces print just as Gymnasium's do, so any other refusal would be a riddle."""
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(space).__mro__):
        raise PresetError(
            f"the space {space!r:.80} comes from the old `gym` package. Use gymnasium.spaces, which has the "
            "same classes: write `import gymnasium as gym` and `from gymnasium import spaces`."
        )


def _holds_flags(space: Any) -> bool:
    if isinstance(space, spaces.Box):
        return (
            not np.issubdtype(space.dtype, np.floating)
            and space.low.min(initial=0) == 0
            and space.high.max(initial=0) == 1
        )
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def part_name(part: dict[str, Any]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in part["path"])


def part_of(observation: Any, part: dict[str, Any], dtype: Any = None, convert: Any = np.asarray) -> Any:
    """The part's array, in the shape that it was given."""
    try:
        for key in part["path"]:
            observation = observation[key]
        return convert(observation, dtype)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise UserCodeError(f"{part_name(part)} does not fit the observation space: {error!r}") from None


def _values(part: dict[str, Any], observation: Any) -> np.ndarray:
    values = part_of(observation, part, _DTYPES[part["kind"]], np.array)
    if list(values.shape) == part["shape"]:
        return values if values.ndim == 1 else values.ravel()
    # Axes of length one may come and go; any other change of shape would scramble the values.
    if list(values.squeeze().shape) != [n for n in part["shape"] if n != 1]:
        raise UserCodeError(
            f"{part_name(part)} has shape {values.shape}, but its space says {tuple(part['shape'])}"
        )
    return values.ravel()


def _one_hot(part: dict[str, Any], values: np.ndarray) -> np.ndarray:
    one_hot, offset = np.zeros(sum(part["sizes"]), np.float32), 0
    for value, start, size in zip(values.tolist(), part["starts"], part["sizes"], strict=True):
        if not (start <= value < start + size and value.is_integer()):
            raise UserCodeError(
                f"{part_name(part)} holds {value:g}, but its space says {start} to {start + size - 1}"
            )
        one_hot[offset + int(value) - start] = 1
        offset += size
    return one_hot


def _one_hot_rows(part: dict[str, Any], values: np.ndarray) -> np.ndarray:
    positions, sizes = values - part["starts"], part["sizes"]
    fits = ((positions >= 0) & (positions < sizes) & (positions == np.rint(positions))).all(1)
    if not fits.all():
        _one_hot(part, values[fits.argmin()])  # which says what is wrong
    one_hot = np.zeros((len(values), sum(sizes)), np.float32)
    np.put_along_axis(one_hot, positions.astype(int) + np.cumsum([0, *sizes[:-1]]), 1, axis=1)
    return one_hot
