"""Replay's storage: a ring buffer of rows, and a variant that stores each image frame only once."""

import logging
import math
from typing import Any

import numpy as np

from coachlite.environments.spaces.observations import Layout, Observations, scaled
from coachlite.memories.minibatches import Columns
from coachlite.runs.archive import GrowingTable, StoredTable
from coachlite.system.resources import usable_memory

log = logging.getLogger(__name__)

_OBSERVATIONS = "observation", "next_observation"
_FRAME_OVERHEAD = 150  # bytes of Python objects for each stored frame
_STEPS_TO_MEASURE = 100  # memory use is estimated after this many steps of each copy of the environment


class RingTable:
    """A ring buffer of columns. Rows are numbered as they are added, and rows `first` to `stop` are kept.

    A column is created when it is first written, and is zero in earlier rows.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.columns: Columns = {}
        self.stop = 0

    @property
    def first(self) -> int:
        return max(0, self.stop - self.capacity)

    def append(self, rows: Columns) -> None:
        self._store(rows)

    def _store(self, rows: Columns) -> None:
        count = len(next(iter(rows.values())))
        kept = min(count, self.capacity)
        slots = np.arange(self.stop + count - kept, self.stop + count) % self.capacity
        for name, values in rows.items():
            if name not in self.columns:
                self.columns[name] = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
        for name, column in self.columns.items():
            column[slots] = rows[name][-kept:] if name in rows else 0
        self.stop += count

    def stored(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self.columns[name].take(rows % self.capacity, axis=0)

    # Here both methods return the stored values. In `FrameTable`, `read` returns images as floats, and
    # `read_compact` returns them as bytes.
    read = read_compact = stored

    def _read_range(self, start: int, stop: int) -> Columns:
        return {name: self.stored(name, np.arange(start, stop)) for name in self.columns}

    def get_state(self) -> GrowingTable:
        row_bytes = sum(column[0].nbytes for column in self.columns.values())
        return GrowingTable(self.first, self.stop, row_bytes, self._read_range)

    def set_state(self, state: StoredTable) -> None:
        self.stop = state.first
        for rows in state:
            self._store(rows)


class Frames:
    """Stores the frames of one image part of the observation, numbered from `first` up to `stop`."""

    def __init__(self, shape: list[int], span: slice) -> None:
        self.span = span
        self.per_stack = Layout.of(shape).frames
        self.frame_bytes = math.prod(shape) // self.per_stack
        # An image with three channels is probably in colour, and not a stack of three frames. All three
        # channels are then new at each step.
        self.new_per_step = 3 if len(shape) == 3 and self.per_stack == 3 else 1
        self.first = self.stop = 0
        self._frames: dict[int, bytes] = {}

    def add(self, stack: np.ndarray, likely: list[int]) -> list[int]:
        """Stores a stack of frames, and returns the number of each frame.

        `likely` lists, for each position in the stack, the number of a stored frame that is probably the
        same. That frame is reused only if its bytes are equal, so a wrong guess does no harm.
        """
        numbers: list[int] = []
        new_from = self.stop
        for position, frame in enumerate(row.tobytes() for row in stack.reshape(self.per_stack, -1)):
            if position < len(likely) and self._frames.get(likely[position]) == frame:
                numbers.append(likely[position])
            # After a reset, the stack holds the same frame several times.
            elif self.stop > new_from and self._frames[self.stop - 1] == frame:
                numbers.append(self.stop - 1)
            else:
                numbers.append(self.stop)
                self._append(frame)
        return numbers

    def _append(self, frame: bytes) -> None:
        self._frames[self.stop] = frame
        self.stop += 1

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """Returns each stack of frames as flat bytes. `numbers` holds the frame numbers, as [..., frame]."""
        joined = bytearray().join(map(self._frames.__getitem__, numbers.ravel().tolist()))
        return np.frombuffer(joined, np.uint8).reshape(
            *numbers.shape[:-1], numbers.shape[-1] * self.frame_bytes
        )

    def drop_before(self, number: int) -> None:
        while self.first < number:
            del self._frames[self.first]
            self.first += 1

    def get_state(self) -> GrowingTable:
        def read(start: int, stop: int) -> Columns:
            return {"frame": self.read(np.arange(start, stop)[:, None])}

        return GrowingTable(self.first, self.stop, self.frame_bytes, read)

    def set_state(self, state: StoredTable) -> None:
        self.first = self.stop = state.first
        self._frames = {}
        for rows in state:
            for frame in rows["frame"]:
                self._append(frame.tobytes())


class FrameTable(RingTable):
    """A `RingTable` that stores each image frame once. Its rows refer to the frames by number."""

    def __init__(self, capacity: int, observations: Observations, num_envs: int) -> None:
        super().__init__(capacity)
        self.observations = observations
        self.num_envs = num_envs
        self.images = {
            f"picture_{position}": Frames(part["shape"], span)
            for position, (part, span) in enumerate(observations.spans)
            if part["kind"] == "image"
        }
        is_rest = np.ones(observations.shape, bool)
        for frames in self.images.values():
            is_rest[frames.span] = False
        self._rest = np.flatnonzero(is_rest)
        self._record = np.dtype(
            [(name, np.int64, (frames.per_stack,)) for name, frames in self.images.items()]
            + [("rest", np.float32, (len(self._rest),))] * bool(len(self._rest))
        )
        self._is_measured = False

    @property
    def observation_bytes(self) -> int:
        """The approximate bytes that a row's observation and next observation take together."""
        return 2 * self._record.itemsize + sum(
            frames.new_per_step * (frames.frame_bytes + _FRAME_OVERHEAD) for frames in self.images.values()
        )

    def append(self, rows: Columns) -> None:
        count = len(rows["observation"])
        before, after = np.zeros((2, count), self._record)
        if len(self._rest):
            before["rest"], after["rest"] = (rows[name][:, self._rest] for name in _OBSERVATIONS)
        for name, frames in self.images.items():
            stacks, next_stacks = (_as_bytes(rows[column][:, frames.span]) for column in _OBSERVATIONS)
            for row in range(count):
                earlier = row - self.num_envs
                latest = after[name][earlier].tolist() if earlier >= 0 else self._next_frames(name, earlier)
                before[name][row] = numbers = frames.add(stacks[row], latest)
                after[name][row] = frames.add(next_stacks[row], numbers[1:])
        super().append(rows | {"observation": before, "next_observation": after})
        # Drop the frames that no stored row uses. The first `num_envs` rows, one for each copy of the
        # environment, refer to the oldest frames that are still needed.
        oldest = self.stored("observation", np.arange(self.first, min(self.first + self.num_envs, self.stop)))
        for name, frames in self.images.items():
            frames.drop_before(int(oldest[name].min()))
        if not self._is_measured and self.stop - self.first >= _STEPS_TO_MEASURE * self.num_envs:
            self._is_measured = True
            self._warn_if_it_will_not_fit()

    def _warn_if_it_will_not_fit(self) -> None:
        """Warns if the frames stored so far show that a full buffer will not fit in memory.

        The memory check before training can miss this. It sees only the shapes of images, so it may mistake
        colour channels for stacked frames, which take less memory.
        """
        held = sum(
            (frames.stop - frames.first) * (frames.frame_bytes + _FRAME_OVERHEAD)
            for frames in self.images.values()
        )
        each, available = held // (self.stop - self.first), usable_memory()
        if each * self.capacity > available:
            log.warning(
                "Replay will run out of memory before it is full. Its frames repeat less than a stack's do, "
                f"so {self.capacity:,} transitions need {each * self.capacity / 1e9:,.1f} GB, and this "
                f"machine has {available / 1e9:.1f} GB. Start again with a memory.capacity of "
                f"{available // each // 2:,} or fewer."
            )

    def _next_frames(self, name: str, offset: int) -> list[int]:
        """Returns the frame numbers of the next observation in row `self.stop + offset`.

        `offset` is negative. The list is empty if that row is not stored.
        """
        row = self.stop + offset
        return self.stored("next_observation", np.array(row))[name].tolist() if row >= self.first else []

    def read_compact(self, name: str, rows: np.ndarray) -> np.ndarray:
        stored = self.stored(name, rows)
        if name not in _OBSERVATIONS:
            return stored
        images = [frames.read(stored[key]) for key, frames in self.images.items()]
        if not len(self._rest):
            return images[0] if len(images) == 1 else np.concatenate(images, -1)
        mixed = np.empty((*rows.shape, *self.observations.shape), np.float32)
        mixed[..., self._rest] = stored["rest"]
        for frames, image in zip(self.images.values(), images, strict=True):
            mixed[..., frames.span] = scaled(image)
        return mixed

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        values = self.read_compact(name, rows)
        return scaled(values) if name in _OBSERVATIONS else values

    def get_state(self) -> Any:
        return {"rows": super().get_state()} | {name: each.get_state() for name, each in self.images.items()}

    def set_state(self, state: Any) -> None:
        super().set_state(state["rows"])
        for name, frames in self.images.items():
            frames.set_state(state[name])


def _as_bytes(images: np.ndarray) -> np.ndarray:
    return images if images.dtype == np.uint8 else np.rint(images * 255).astype(np.uint8)
