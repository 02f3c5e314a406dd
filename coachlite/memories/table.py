"""The storage under replay: a ring of rows that keep the number they were added under."""

import numpy as np

from coachlite.memories.minibatches import Columns
from coachlite.runs.chunks import GrowingTable, StoredTable


class RingTable:
    """Holds rows `first` to `stop`. A column appears when it is first written, with zeros before that."""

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

    # A table of frames tells these apart: observations as networks take them, and as they were added.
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
