"""Tables that only grow, such as replay, saved as immutable chunks so that a save writes only new rows."""

import itertools
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.runs.archive import read_archive, write_archive

Columns = dict[str, np.ndarray]
CHUNK_BYTES = 32 << 20


@dataclass(frozen=True)
class GrowingTable:
    """Stands in a state for rows `first` to `stop`, which never change once they are written."""

    first: int
    stop: int
    row_bytes: int
    read: Callable[[int, int], Columns]


@dataclass(frozen=True)
class StoredTable:
    """What a `GrowingTable` comes back as."""

    folder: Path
    name: str
    first: int
    stop: int
    chunks: list[dict[str, Any]]

    def __iter__(self) -> Iterator[Columns]:
        """The rows in order, one chunk in memory at a time."""
        for chunk in self.chunks:
            overwritten = max(0, self.first - chunk["start"])
            yield {
                name: column[overwritten:]
                for name, column in read_archive(self.folder / chunk["file"]).items()
            }


class ChunkStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._written: dict[str, list[dict[str, Any]]] = {}

    def write(self, table: Any, name: str) -> dict[str, Any] | None:
        """Writes the rows that are new, and returns the table's manifest."""
        if not isinstance(table, GrowingTable):
            return None
        chunks = [chunk for chunk in self._written.get(name, []) if chunk["stop"] > table.first]
        # A chunk that someone has deleted is written again, or no later checkpoint could be resumed.
        chunks = list(itertools.takewhile(lambda chunk: (self.folder / chunk["file"]).exists(), chunks))
        rows_per_chunk = max(1, CHUNK_BYTES // max(1, table.row_bytes))
        for start in range(chunks[-1]["stop"] if chunks else table.first, table.stop, rows_per_chunk):
            stop = min(start + rows_per_chunk, table.stop)
            # Unique, because a run that falls back writes these row numbers a second time.
            file = f"{start:012d}-{uuid.uuid4().hex[:8]}.npz"
            write_archive(self.folder / file, table.read(start, stop))
            chunks.append({"file": file, "start": start, "stop": stop})
        self._written[name] = chunks
        return {"name": name, "first": table.first, "stop": table.stop, "chunks": chunks}

    def continue_from(self, tables: list[StoredTable]) -> None:
        """Verifies every chunk of these tables. Later saves add to them."""
        for table in tables:
            for _ in table:
                pass
        self._written = {table.name: table.chunks for table in tables}

    def files(self) -> list[str]:
        return [chunk["file"] for chunks in self._written.values() for chunk in chunks]

    def keep_only(self, files: set[str]) -> None:
        for path in self.folder.glob("*.npz*"):
            if path.name not in files:
                path.unlink()
