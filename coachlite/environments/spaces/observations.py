"""Any observation, as the one flat array that agents see."""

import datetime
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from coachlite.environments.spaces.nesting import leaves, spans, subscripts
from coachlite.environments.spaces.sets import MAX_ITEMS, ItemSet, equally_wide, too_many_items
from coachlite.errors import PresetError, UserCodeError

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_DTYPES = {"numbers": np.float32, "choices": np.float64, "image": None}
_TABLE_DTYPES = {"numbers": np.float32, "choices": np.float32, "image": np.uint8}
_INSTEAD = {
    spaces.Graph: "Give its nodes, and its edges if they matter, each as a Sequence in a Dict.",
    spaces.Text: "Give a Discrete if there are few texts, and otherwise their embedding as a Box.",
    spaces.OneOf: "Give a Dict with a Discrete for which one it is, and a part for each, filled with zeros.",
}


# The shortest side of an image that each convolutional torso can take.
LEAST_SIDE = {"nature": 36, "impala": 1, "board": 1, "small": 1}
FLAT_TORSOS = "dense", "set"  # which take the ordinary parts of an observation as flat numbers


class Observations:
    """Numbers are flattened, choices are one-hot, and bytes of images are scaled to [0, 1].

    `parts` is plain data, so that a checkpoint can rebuild this without the environment. The `ordinary`
    parts are all but the sets, which follow them in `max_items` slots.

    Replay stores the images of a `framed` observation frame by frame. If such an observation holds only
    images, it is encoded as bytes, and is `scaled` just before a network sees it.
    """

    def __init__(
        self,
        parts: list[dict[str, Any]],
        *,
        framed: bool = False,
        flags: Sequence[list[Any]] = (),
        max_items: int = MAX_ITEMS,
        grows: bool = False,
    ) -> None:
        """`flags` are the paths of the parts that are declared to hold only 0 and 1.

        With `grows`, a set of more than `max_items` makes a wider array, and no error.
        """
        self.parts, self.framed, self.flags = parts, framed, flags
        self.max_items, self.grows = max_items, grows
        self.ordinary = ordinary = [part for part in parts if part["kind"] != "set"]
        counts = [math.prod(part["shape"]) for part in ordinary]
        sizes = [sum(part.get("sizes", [count])) for part, count in zip(ordinary, counts, strict=True)]
        # Each ordinary part, with where it stands in the encoded array, and among the raw values of a log.
        self.spans = list(zip(ordinary, spans(sizes), strict=True))
        self.value_spans = list(zip(ordinary, spans(counts), strict=True))
        self.ordinary_size, self.value_count, self.slot_size = sum(sizes), sum(counts), 0
        self.sets: list[ItemSet] = []
        for part in (part for part in parts if part["kind"] == "set"):
            depth = len(part["path"])
            own_flags = [path[depth:] for path in flags if path[:depth] == part["path"]]
            self.sets.append(ItemSet(part, Observations(part["items"], flags=own_flags), self.slot_size))
            self.slot_size = self.sets[-1].values.stop
        self.shape = (self.width(max_items),)
        is_bytes = framed and all(part["kind"] == "image" for part in parts)
        self.dtype: Any = np.uint8 if is_bytes else np.float32
        is_plain = parts == [{"path": [], "kind": "numbers", "shape": [self.ordinary_size]}]
        self._plain_shape = self.shape if is_plain else None  # the usual space, which needs only a copy

    @classmethod
    def of(cls, space: spaces.Space[Any], *, max_items: int = MAX_ITEMS) -> "Observations":
        parts = [_part(leaf, path) for path, leaf in leaves(space)]
        observations = cls(parts, flags=_flag_paths(space), max_items=max_items)
        if not (observations.shape[0] and all(each.items.shape[0] for each in observations.sets)):
            raise PresetError(f"the observation space {space} is empty")
        return observations

    def replace(self, **changes: Any) -> "Observations":
        own = {name: getattr(self, name) for name in ("parts", "framed", "flags", "max_items", "grows")}
        return Observations(**own | changes)

    def width(self, slots: int) -> int:
        """The length of the flat array, if it has this many slots."""
        return self.ordinary_size + slots * self.slot_size

    def slots_in_log(self, values: int) -> int | None:
        """How many slots a log's row of this many raw values has, or None if no observation has that many."""
        per_slot = sum(1 + each.items.value_count for each in self.sets)
        slots = (values - self.value_count) // per_slot if per_slot else 0
        return slots if values == self.value_count + slots * per_slot and slots >= bool(per_slot) else None

    def slots(self, encoded: np.ndarray) -> np.ndarray:
        """A view of the sets, as [..., slot, value]."""
        count = (encoded.shape[-1] - self.ordinary_size) // self.slot_size
        return encoded[..., self.ordinary_size :].reshape(*encoded.shape[:-1], count, self.slot_size)

    def entry_name(self, position: int) -> str:
        """The name of a position in the flat array, such as `observation['price'][3]`."""
        for part, span in self.spans:
            if position < span.stop:
                index = np.unravel_index(position - span.start, part["shape"]) if "sizes" not in part else ()
                return part_name(part) + (str([*map(int, index)]) if index else "")
        slot, place = divmod(position - self.ordinary_size, self.slot_size)
        item_set = next(each for each in self.sets if place < each.values.stop)
        within = item_set.items.entry_name(place - item_set.values.start).removeprefix("observation")
        return f"{item_set.name}[{slot}]{within}"

    def set_at(self, path: list[Any]) -> ItemSet:
        return next(each for each in self.sets if each.part["path"] == path)

    def present(self, encoded: np.ndarray, path: list[Any]) -> np.ndarray:
        """For each slot, whether the set at `path` has an item there."""
        return encoded[..., self.ordinary_size + self.set_at(path).marker :: self.slot_size] != 0

    def most_items(self, encoded: np.ndarray) -> int:
        """The size of the largest set in these observations, or 0 if the space has no sets."""
        rows, first, step = encoded.reshape(-1, encoded.shape[-1]), self.ordinary_size, self.slot_size
        sizes = (np.count_nonzero(rows[:, first + each.marker :: step].any(0)) for each in self.sets)
        return int(max(sizes, default=0))

    @property
    def item_sizes(self) -> list[int]:
        """The encoded size of one item, for each set."""
        return [each.items.shape[0] for each in self.sets]

    def mark_all_present(self, encoded: np.ndarray) -> None:
        """Marks every slot as holding an item, in place."""
        for each in self.sets:
            self.slots(encoded)[..., each.marker] = 1

    def encode(self, observation: Any) -> np.ndarray:
        """Always a copy, since an environment may reuse its array."""
        if type(observation) is np.ndarray and observation.shape == self._plain_shape:
            if observation.dtype is _FLOAT32:
                return observation.copy()
            if observation.dtype is _FLOAT64:
                return observation.astype(_FLOAT32)
        if self.sets:
            ordinary = [self._encode(part, _values(part, observation)) for part in self.ordinary]
            return self._with_sets(ordinary, [sequence_of(observation, each.part) for each in self.sets])
        if len(self.parts) == 1:
            return self._encode(self.parts[0], _values(self.parts[0], observation))
        return np.concatenate([self._encode(part, _values(part, observation)) for part in self.parts])

    def encode_batch(self, observations: Any, count: int, rows: np.ndarray | None = None) -> np.ndarray:
        """Encodes observations whose parts have a first axis of `count` copies: all, or only some `rows`."""
        encoded = []
        for part in self.ordinary:
            values = _values(part | {"shape": [count, *part["shape"]]}, observations).reshape(count, -1)
            encoded.append(self._encode(part, values if rows is None else values[rows]))
        if self.sets:
            batches = [_sequences_of(observations, each, count) for each in self.sets]
            joined = [
                self._with_sets([part[position] for part in encoded], [batch[row] for batch in batches])
                for position, row in enumerate(range(count) if rows is None else rows)
            ]
            return np.array(equally_wide(joined) if self.grows else joined)
        return encoded[0] if len(encoded) == 1 else np.concatenate(encoded, 1)

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """The ordinary parts, from a table with a row of raw values for each observation, as in a log."""
        encoded = [
            self._encode(part, values[:, span].astype(_TABLE_DTYPES[part["kind"]], copy=False))
            for part, span in self.value_spans
        ]
        return encoded[0] if len(encoded) == 1 else np.concatenate(encoded, 1)

    def _with_sets(self, ordinary: list[np.ndarray], sequences: list[Any]) -> np.ndarray:
        members = [each.encode(sequence) for each, sequence in zip(self.sets, sequences, strict=True)]
        encoded = np.zeros(self.width(max(self.max_items, *map(len, members))), np.float32)
        for (_, span), values in zip(self.spans, ordinary, strict=True):
            encoded[span] = values
        slots = self.slots(encoded)
        for each, items in zip(self.sets, members, strict=True):
            if len(items) > self.max_items and not self.grows:
                problem = too_many_items(each.name, len(items), self.max_items)
                raise UserCodeError(
                    f"{problem} That needs a new run, which --init-from can start from this one."
                )
            slots[: len(items), each.marker] = 1
            slots[: len(items), each.values] = items
        return encoded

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
        return ", ".join(part_name(part) + _summary(part) for part in self.parts)


def _summary(part: dict[str, Any]) -> str:
    if part["kind"] != "set":
        return f" {part['kind']} {part.get('sizes', part['shape'])}"
    items = ", ".join(f"item{subscripts(each['path'])}{_summary(each)}" for each in part["items"])
    return f" {'stacked ' * part.get('stacked', False)}set of ({items})"


def scaled(encoded: np.ndarray) -> np.ndarray:
    """Encoded observations as the numbers that networks take."""
    return np.divide(encoded, 255, dtype=np.float32) if encoded.dtype.char == "B" else encoded


def decoded(part: dict[str, Any], encoded: np.ndarray) -> np.ndarray:
    """The raw values of one part, from its columns of a batch of encoded observations."""
    if part["kind"] == "choices":
        one_hots = np.split(encoded, np.cumsum(part["sizes"])[:-1], -1)
        return np.stack([one_hot.argmax(-1) for one_hot in one_hots], -1) + part["starts"]
    if part["kind"] == "image" and encoded.dtype != np.uint8:
        return np.rint(encoded * 255).astype(np.uint8)
    return encoded


def choices(space: spaces.Discrete[Any] | spaces.MultiDiscrete) -> dict[str, Any]:
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return {"sizes": np.ravel(sizes).tolist(), "starts": np.ravel(space.start).tolist()}


def _part(space: Any, path: list[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return {"path": path, "kind": "choices", "shape": list(space.shape or ()), **choices(space)}
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and np.all(space.high == 255)
        kind = "image" if is_bytes and len(space.shape) > 1 else "numbers"
        return {"path": path, "kind": kind, "shape": list(space.shape)}
    if isinstance(space, spaces.Sequence):
        items = [_part(leaf, inner) for inner, leaf in leaves(space.feature_space)]
        if any(each["kind"] == "set" for each in items):
            raise PresetError(
                f"the items of observation{subscripts(path)} hold a Sequence, but must have a fixed size. "
                "Make that a set of its own, whose items say what they belong to."
            )
        # A stacked Tuple looks like a tuple of items, so only the space can tell the two apart.
        stacked = {"stacked": True} if space.stack and isinstance(space.feature_space, spaces.Tuple) else {}
        return {"path": path, "kind": "set", "shape": [], "items": items, **stacked}
    refuse_old_gym(space)
    usual = (
        "Use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary or Sequence, or a Tuple or Dict of them."
    )
    advice = next((text for kind, text in _INSTEAD.items() if isinstance(space, kind)), usual)
    raise PresetError(f"observations of the space {space!r:.80} are not supported. {advice}")


def refuse_old_gym(space: Any) -> None:
    """The old `gym`'s spaces print just as Gymnasium's do, so the general refusal would confuse."""
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(space).__mro__):
        raise PresetError(
            f"the space {space!r:.80} comes from the old `gym` package. Use gymnasium.spaces, which has the "
            "same classes: write `import gymnasium as gym` and `from gymnasium import spaces`."
        )


def _flag_paths(space: Any) -> list[list[Any]]:
    """The paths of the parts that hold only 0 and 1. Within a set, they begin with the set's path."""
    paths = []
    for path, leaf in leaves(space):
        if isinstance(leaf, spaces.Sequence):
            paths += [path + inner for inner in _flag_paths(leaf.feature_space)]
        elif _holds_flags(leaf) or path == ["action_mask"]:
            paths.append(path)
    return paths


def _holds_flags(space: Any) -> bool:
    if isinstance(space, spaces.Box):
        return (
            not np.issubdtype(space.dtype, np.floating)
            and space.low.min(initial=0) == 0
            and space.high.max(initial=0) == 1
        )
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def part_name(part: dict[str, Any]) -> str:
    return "observation" + subscripts(part["path"])


def part_of(observation: Any, part: dict[str, Any], dtype: Any = None, convert: Any = np.asarray) -> Any:
    """The part's array, in the shape in which the environment gave it."""
    try:
        for key in part["path"]:
            observation = observation[key]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise _not_fitting(part, error) from None
    try:
        return convert(observation, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        require_numbers(part, observation)
        raise _not_fitting(part, error) from None


def _not_fitting(part: dict[str, Any], error: Exception) -> UserCodeError:
    return UserCodeError(f"{part_name(part)} does not fit the observation space: {error!r}")


def require_numbers(part: dict[str, Any], values: Any) -> None:
    """Names the first entry that is no number, and its label if it is in a row of a pandas table."""
    try:
        is_dates = getattr(getattr(values, "dtype", None), "kind", None) == "M"
        entries = np.asarray(values, None if is_dates else object)  # as objects, NumPy's dates become ints
    except ValueError:  # they have no shape, which the caller reports
        return
    for index, entry in np.ndenumerate(entries):
        if np.ndim(entry) or isinstance(entry, Mapping) or _is_number(entry):
            continue
        labels: Any = getattr(values, "columns", getattr(values, "index", None))
        label = f" ({labels[index[-1]]!r})" if index and hasattr(labels, "__getitem__") else ""
        where = part_name(part) + (str(list(index)) if index else "") + label
        if isinstance(entry, datetime.date | datetime.time | np.datetime64):
            remedy = "Give a date or a time as numbers, such as the hour and the day of the year."
        else:
            remedy = "Give a number: fill in a missing value, and turn text into a Discrete."
        raise UserCodeError(f"{where} is {entry!r:.60}, which is not a number. {remedy}")


def _is_number(entry: Any) -> bool:
    try:
        float(entry)
    except (TypeError, ValueError, OverflowError):
        return False
    return not isinstance(entry, np.datetime64)


def sequence_of(observation: Any, part: dict[str, Any]) -> Any:
    """The part's value as the environment gave it, without making an array of it."""
    return part_of(observation, part, convert=lambda value, _: value)


def _sequences_of(observations: Any, item_set: ItemSet, count: int) -> Any:
    sequences = sequence_of(observations, item_set.part)
    if not (isinstance(sequences, tuple | list | np.ndarray) and len(sequences) == count):
        raise UserCodeError(f"{item_set.name} must be a tuple with a sequence for each of {count} copies")
    return sequences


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
    if len(part["sizes"]) == 1:  # a quicker way for a Discrete, which the items of a set often hold
        flags = values == np.arange(part["starts"][0], part["starts"][0] + part["sizes"][0])
        if np.count_nonzero(flags) == len(values):
            return flags.astype(np.float32)
    positions, sizes = values - part["starts"], part["sizes"]
    fits = ((positions >= 0) & (positions < sizes) & (positions == np.rint(positions))).all(1)
    if not fits.all():
        _one_hot(part, values[fits.argmin()])  # raises the error for the first bad row
    one_hot = np.zeros((len(values), sum(sizes)), np.float32)
    np.put_along_axis(one_hot, positions.astype(int) + np.cumsum([0, *sizes[:-1]]), 1, axis=1)
    return one_hot


class Layout(NamedTuple):
    """The axes of an image's flat values, which are ordered as [planes, height, width, channels]."""

    planes: int  # stacked frames, and colours that come first
    height: int
    width: int
    channels: int
    frames: int  # the length of a leading axis that may be a stack

    @classmethod
    def of(cls, shape: list[int]) -> "Layout":
        """From (H, W), (H, W, C) or (C, H, W), with or without a stack's axis before it."""
        if len(shape) == 2 or shape[-3] < min(shape[-2:]):
            *leading, height, width = shape
            channels = 1
        else:
            *leading, height, width, channels = shape
        return cls(math.prod(leading), height, width, channels, leading[0] if leading else 1)

    @property
    def channels_last(self) -> tuple[int, int, int]:
        """The shape that a convolution takes, in which planes are channels too."""
        return self.height, self.width, self.planes * self.channels

    @property
    def shorter_side(self) -> int:
        return min(self.height, self.width)


def is_image(part: dict[str, Any], least_side: int = 1) -> bool:
    """Whether the part is bytes with two to four axes, or other numbers with three or four."""
    ranks = {"image": (2, 3, 4), "numbers": (3, 4)}.get(part["kind"], ())
    return len(part["shape"]) in ranks and Layout.of(part["shape"]).shorter_side >= least_side


def layout_for(torso: str, part: dict[str, Any], frame_stack: int = 1) -> Layout | None:
    """How a bundled torso convolves this part of the observation, or None if it does not convolve it."""
    if torso in ("small", "board"):
        return _grid_layout(part, frame_stack)
    return Layout.of(part["shape"]) if is_image(part, LEAST_SIDE[torso]) else None


def _grid_layout(part: dict[str, Any], frame_stack: int) -> Layout | None:
    """The axis of stacked frames is removed first, since its length may equal a side of the grid."""
    shape = part["shape"][1:] if frame_stack > 1 else part["shape"]
    if len(shape) not in (2, 3, 4):
        return None
    if part["kind"] != "choices":
        layout = Layout.of(shape)
        return layout._replace(planes=frame_stack * layout.planes)
    height, width, *per_cell = shape
    cell = part["sizes"][: math.prod(per_cell)]
    is_uniform = part["sizes"] == cell * (frame_stack * height * width)
    return Layout(frame_stack, height, width, sum(cell), frame_stack) if is_uniform else None
