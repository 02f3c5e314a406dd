"""The file format of checkpoints: arrays and plain data, with a format version and checksums, and no pickles.

Each file is a zip that `numpy.load` can open. In it, `state.json` holds the nested state, with a placeholder
for each array and for each value that JSON cannot represent. Each array is a separate zip member, named by
its path in the state. An append-only table, such as replay, is saved as immutable chunks, so that a save
writes only its new rows.
"""

import copy
import io
import itertools
import json
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.errors import PresetError, RunError
from coachlite.migrations import FORMAT
from coachlite.runs.files import atomically

_TREE, _TAG = "state.json", "$"

Columns = dict[str, np.ndarray]
CHUNK_BYTES = 32 << 20


class DamagedError(RunError):
    """A file of a checkpoint is missing, cut short or altered."""


class UnsavableError(RunError):
    """The state to be saved contains a value that is neither an array nor plain data."""


class _Encoder:
    """Converts a state to a tree that JSON can store, and collects the arrays that the tree refers to.

    This is a class because a recursive closure is a reference cycle, which would keep each save's arrays in
    memory until the next garbage collection.
    """

    def __init__(self, encode_other: Callable[[Any, str], Any] | None = None) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._encode_other = encode_other

    def encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            member = name.replace("\0", "")  # zipfile would truncate the name at a NUL
            while member in self.arrays:
                member += "~"
            self.arrays[member] = np.asarray(value)
            return {_TAG: "array" if isinstance(value, np.ndarray) else "scalar", "value": member}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{name}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {_TAG: "tuple", "value": items}
        if isinstance(value, dict):
            if all(isinstance(key, str) and key != _TAG for key in value):
                return {key: self.encode(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()}
            return {_TAG: "pairs", "value": self.encode([list(pair) for pair in value.items()], name)}
        if isinstance(value, bytes):
            return {_TAG: "bytes", "value": self.encode(np.frombuffer(value, np.uint8), name)}
        if self._encode_other and (encoded := self._encode_other(value, name)) is not None:
            return {_TAG: "other", "value": encoded}
        raise UnsavableError(
            f"{name} is a {type(value).__name__}, but a checkpoint holds only arrays, numbers, text, bytes, "
            "lists, tuples and dicts."
        )


def savable_copy(value: Any, name: str) -> Any:
    """Returns a deep copy of a value from the user's code, and raises if a checkpoint cannot store it.

    Checking now keeps a bad value from making a later save fail.
    """
    _Encoder().encode(value, name)
    return copy.deepcopy(value)


def write_archive(path: Path, state: Any, encode_other: Callable[[Any, str], Any] | None = None) -> None:
    """Writes `state` to the file atomically.

    `encode_other` is called for each value of an unsupported type. It returns plain data to store in its
    place, or None if the value cannot be saved.
    """
    encoder = _Encoder(encode_other)
    tree = json.dumps({"format": FORMAT, "state": encoder.encode(state, "")})
    with atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_TREE, tree)
        for name, array in encoder.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(path: Path) -> Any:
    return read_with_format(path)[0]


def read_with_format(path: Path, decode_other: Callable[[Any], Any] | None = None) -> tuple[Any, int]:
    """Returns the state as it was written, without upgrading it, and its format version."""

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if _TAG not in value:
            return {key: decode(item) for key, item in value.items()}
        tag, content = value[_TAG], value["value"]
        if tag in ("array", "scalar"):
            # Read all of the array's bytes first, since zipfile verifies a checksum only after a full read.
            array = np.lib.format.read_array(io.BytesIO(archive.read(f"{content}.npy")), allow_pickle=False)
            return array if tag == "array" else array[()]
        if tag == "other":
            return decode_other(content) if decode_other else content
        return {"tuple": tuple, "pairs": dict, "bytes": bytes}[tag](decode(content))

    try:
        with zipfile.ZipFile(path) as archive:
            tree = json.loads(archive.read(_TREE))
            if tree["format"] > FORMAT:
                raise PresetError(
                    f"{path} has format {tree['format']}, and this coachlite reads formats up to {FORMAT}. "
                    "Upgrade coachlite to open it."
                )
            return decode(tree["state"]), tree["format"]
    except PermissionError as error:
        raise PresetError(f"Cannot read {path}: {error.strerror}.") from None
    except (PresetError, DamagedError, MemoryError):
        raise
    except Exception as error:  # one corrupt byte can make zipfile raise nearly anything
        raise DamagedError(f"{path} is damaged or missing ({error})") from error


@dataclass(frozen=True)
class GrowingTable:
    """An append-only table, such as replay, within the state to be saved.

    It covers rows `first` to `stop`. Rows never change once written, so each needs to be saved only once.
    """

    first: int
    stop: int
    row_bytes: int
    read: Callable[[int, int], Columns]


@dataclass(frozen=True)
class StoredTable:
    """A `GrowingTable` as it is read back from a checkpoint."""

    folder: Path
    name: str
    first: int
    stop: int
    chunks: list[dict[str, Any]]

    def __iter__(self) -> Iterator[Columns]:
        """Yields the rows in order, with one chunk in memory at a time."""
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
        """Writes the rows that are not yet on disk, and returns the table's row range and list of chunks."""
        if not isinstance(table, GrowingTable):
            return None
        chunks = [chunk for chunk in self._written.get(name, []) if chunk["stop"] > table.first]
        # If a chunk's file was deleted, write its rows again, or no later checkpoint could be resumed.
        chunks = list(itertools.takewhile(lambda chunk: (self.folder / chunk["file"]).exists(), chunks))
        rows_per_chunk = max(1, CHUNK_BYTES // max(1, table.row_bytes))
        for start in range(chunks[-1]["stop"] if chunks else table.first, table.stop, rows_per_chunk):
            stop = min(start + rows_per_chunk, table.stop)
            # The file name has a random suffix, because a run that resumes from an older checkpoint writes
            # these rows again and must not overwrite the existing chunk.
            file = f"{start:012d}-{uuid.uuid4().hex[:8]}.npz"
            write_archive(self.folder / file, table.read(start, stop))
            chunks.append({"file": file, "start": start, "stop": stop})
        self._written[name] = chunks
        return {"name": name, "first": table.first, "stop": table.stop, "chunks": chunks}

    def continue_from(self, tables: list[StoredTable]) -> None:
        """Verifies every chunk of these tables, and lets later saves reuse the chunks."""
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
