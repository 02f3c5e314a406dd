"""Encodes an observation of any supported space as the flat array that an agent takes."""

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
_ALTERNATIVES = {
    spaces.Graph: "Give its nodes, and its edges if they matter, each as a Sequence in a Dict.",
    spaces.Text: "Give a Discrete if there are few texts, and otherwise their embedding as a Box.",
    spaces.OneOf: "Give a Dict with a Discrete that selects the case, and a part for each, zero if unused.",
}
# The minimum height and width of an image, in pixels, for each convolutional torso.
LEAST_SIDE = {"nature": 36, "impala": 1, "board": 1, "small": 1}
FLAT_TORSOS = "dense", "set"  # the torsos that use no convolution


class Observations:
    """The encoder of an observation space.

    It flattens numbers, one-hot encodes discrete values, and scales images from bytes to [0, 1]. `parts`
    describes each leaf of the space in plain data, so that a checkpoint can rebuild the encoder without the
    environment. The parts that are not sets are called `ordinary`. The sets come after them in the flat
    array, padded to `max_items` items. Slot n is the stretch of the array that holds item n of every set.

    `framed` means that replay stores the images frame by frame. A framed observation that holds only images
    is encoded as bytes, and `scaled` converts it just before it enters a network.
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
        """Lays out the flat array. `flags` lists the paths of the parts that hold only 0 and 1.

        If a set has more than `max_items` items, encoding raises an error, or with `grows` returns a wider
        array.
        """
        self.parts, self.framed, self.flags = parts, framed, flags
        self.max_items, self.grows = max_items, grows
        self.ordinary = ordinary = [part for part in parts if part["kind"] != "set"]
        counts = [math.prod(part["shape"]) for part in ordinary]
        sizes = [sum(part.get("sizes", [count])) for part, count in zip(ordinary, counts, strict=True)]
        # Both lists pair each part that is not a set with a slice. In `spans` the slice indexes the encoded
        # array, and in `value_spans` it indexes a row of raw values from a logged dataset.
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
        self._plain_shape = self.shape if is_plain else None  # a flat Box is encoded by copying it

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
        """Returns the length of an encoded observation whose sets are padded to `slots` items."""
        return self.ordinary_size + slots * self.slot_size

    def slots_in_log(self, values: int) -> int | None:
        """Returns how many items the sets are padded to, in a logged observation with this many raw values.

        Returns None if no number of items gives that many values.
        """
        per_slot = sum(1 + each.items.value_count for each in self.sets)
        slots = (values - self.value_count) // per_slot if per_slot else 0
        return slots if values == self.value_count + slots * per_slot and slots >= bool(per_slot) else None

    def slots(self, encoded: np.ndarray) -> np.ndarray:
        """Returns a view of the sets in `encoded`, with the axes [..., item position, value]."""
        count = (encoded.shape[-1] - self.ordinary_size) // self.slot_size
        return encoded[..., self.ordinary_size :].reshape(*encoded.shape[:-1], count, self.slot_size)

    def entry_name(self, position: int) -> str:
        """Returns the name of a position in the flat array, such as `observation['price'][3]`."""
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
        """Returns a flag for each position in the set at `path`: true for an item, false for padding."""
        return encoded[..., self.ordinary_size + self.set_at(path).marker :: self.slot_size] != 0

    def most_items(self, encoded: np.ndarray) -> int:
        """Returns the size of the largest set in these observations, or 0 if the space has no sets."""
        rows, first, step = encoded.reshape(-1, encoded.shape[-1]), self.ordinary_size, self.slot_size
        sizes = (np.count_nonzero(rows[:, first + each.marker :: step].any(0)) for each in self.sets)
        return int(max(sizes, default=0))

    @property
    def item_sizes(self) -> list[int]:
        """The encoded size of one item, for each set."""
        return [each.items.shape[0] for each in self.sets]

    def mark_all_present(self, encoded: np.ndarray) -> None:
        """Marks every position of every set in `encoded` as an item and not padding, in place."""
        for each in self.sets:
            self.slots(encoded)[..., each.marker] = 1

    def encode(self, observation: Any) -> np.ndarray:
        """Encodes one observation into a new array, since the environment may reuse the one it gave."""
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
        """Encodes a batch of `count` observations, or only the given `rows` of the batch."""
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
        """Encodes the parts that are not sets, for observations from a logged dataset.

        `values` has a row of raw values for each observation.
        """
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
                    f"{problem} That needs a new run. Use --init-from to start it from this run's weights."
                )
            slots[: len(items), each.marker] = 1
            slots[: len(items), each.values] = items
        return encoded

    def _encode(self, part: dict[str, Any], values: np.ndarray) -> np.ndarray:
        """Encodes one part, whose raw values lie along the last axis of `values`."""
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
    """Scales observations that are encoded as bytes to [0, 1], and returns others unchanged."""
    return np.divide(encoded, 255, dtype=np.float32) if encoded.dtype.char == "B" else encoded


def decoded(part: dict[str, Any], encoded: np.ndarray) -> np.ndarray:
    """Recovers one part's raw values from that part's columns in a batch of encoded observations."""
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
                "Make the inner Sequence a set of its own, in which each item says what it belongs to."
            )
        # Record whether a Sequence of Tuples has `stack=True`. The data alone does not show it, since a tuple
        # of stacked arrays looks just like a tuple of items.
        stacked = {"stacked": True} if space.stack and isinstance(space.feature_space, spaces.Tuple) else {}
        return {"path": path, "kind": "set", "shape": [], "items": items, **stacked}
    refuse_old_gym(space)
    usual = (
        "Use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary or Sequence, or a Tuple or Dict of them."
    )
    advice = next((text for kind, text in _ALTERNATIVES.items() if isinstance(space, kind)), usual)
    raise PresetError(f"observations of the space {space!r:.80} are not supported. {advice}")


def refuse_old_gym(space: Any) -> None:
    """Raises a specific error for a space from the old `gym` package.

    Such a space prints exactly like Gymnasium's, so the general "not supported" error would be confusing.
    """
    if any(kind.__module__.partition(".")[0] == "gym" for kind in type(space).__mro__):
        raise PresetError(
            f"the space {space!r:.80} comes from the old `gym` package. Use gymnasium.spaces, which has the "
            "same classes: write `import gymnasium as gym` and `from gymnasium import spaces`."
        )


def _flag_paths(space: Any) -> list[list[Any]]:
    """Returns the paths of the parts that hold only 0 and 1, including parts of a set's items."""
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
    """Returns one part of a raw observation as an array, without reshaping it."""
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
    """Raises an error that names the first non-numeric entry, with its pandas label if it has one."""
    try:
        is_dates = getattr(getattr(values, "dtype", None), "kind", None) == "M"
        entries = np.asarray(values, None if is_dates else object)  # `object` would turn dates into ints
    except ValueError:  # the values are ragged, and the caller reports that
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
    """Returns one part of a raw observation unchanged, without converting it to an array."""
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
    # Extra or missing axes of length 1 are harmless. Any other difference would scramble the values.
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
    if len(part["sizes"]) == 1:  # a fast path for a single Discrete, which is common in a set's items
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
    """The sizes of an image's axes. Its flat values are ordered as [planes, height, width, channels]."""

    planes: int  # the product of the axes before the height: stacked frames and leading channels
    height: int
    width: int
    channels: int
    # The length of the first axis before the height, or 1 if there is none. With frame stacking, this is the
    # number of frames.
    frames: int

    @classmethod
    def of(cls, shape: list[int]) -> "Layout":
        """Infers the layout from (H, W), (H, W, C) or (C, H, W), optionally after an axis of frames."""
        if len(shape) == 2 or shape[-3] < min(shape[-2:]):
            *leading, height, width = shape
            channels = 1
        else:
            *leading, height, width, channels = shape
        return cls(math.prod(leading), height, width, channels, leading[0] if leading else 1)

    @property
    def channels_last(self) -> tuple[int, int, int]:
        """The input shape for a convolution, with the planes merged into the channels."""
        return self.height, self.width, self.planes * self.channels

    @property
    def shorter_side(self) -> int:
        return min(self.height, self.width)


def is_image(part: dict[str, Any], least_side: int = 1) -> bool:
    """Returns whether the part is an image: bytes with 2 to 4 axes, or other numbers with 3 or 4."""
    ranks = {"image": (2, 3, 4), "numbers": (3, 4)}.get(part["kind"], ())
    return len(part["shape"]) in ranks and Layout.of(part["shape"]).shorter_side >= least_side


def layout_for(torso: str, part: dict[str, Any], frame_stack: int = 1) -> Layout | None:
    """Returns the `Layout` that `torso` uses to convolve this part, or None if the part is unsuitable."""
    if torso in ("small", "board"):
        return _grid_layout(part, frame_stack)
    return Layout.of(part["shape"]) if is_image(part, LEAST_SIDE[torso]) else None


def _grid_layout(part: dict[str, Any], frame_stack: int) -> Layout | None:
    """Returns the layout of a board or small grid, or None if the part is not a grid.

    The axis of stacked frames is set aside first, because it could be mistaken for a side of the grid.
    """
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
