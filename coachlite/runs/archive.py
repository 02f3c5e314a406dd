"""One file of state: arrays and plain data, with a format version and checksums, and never a pickle.

The file is a zip that `numpy.load` opens. `state.json` holds the tree, with a tag where an array or a
value that JSON lacks belongs. Each array is a member named by its path in the tree.
"""

import copy
import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.errors import PresetError, RunError
from coachlite.migrations.checkpoints import FORMAT
from coachlite.runs.files import atomically

_TREE, _TAG = "state.json", "$"


class DamagedError(RunError):
    """A file of a checkpoint is missing, cut short or altered."""


class UnsavableError(RunError):
    """A state holds something that is neither an array nor plain data."""


class _Encoder:
    """Makes the tree for JSON, and gathers the arrays that it names.

    A recursive closure would be a cycle, and keep each save's arrays until the next garbage collection.
    """

    def __init__(self, encode_other: Callable[[Any, str], Any] | None = None) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._encode_other = encode_other

    def encode(self, value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            member = name.replace("\0", "")  # zipfile would cut the name there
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
        if self._encode_other and (stand_in := self._encode_other(value, name)) is not None:
            return {_TAG: "other", "value": stand_in}
        raise UnsavableError(
            f"{name} is a {type(value).__name__}, but a checkpoint holds only arrays, numbers, text, bytes, "
            "lists, tuples and dicts."
        )


def savable_copy(value: Any, name: str) -> Any:
    """For what the user's code hands over, so that a fault shows where it arises and cannot fail a save."""
    _Encoder().encode(value, name)
    return copy.deepcopy(value)


def write_archive(path: Path, state: Any, encode_other: Callable[[Any, str], Any] | None = None) -> None:
    """`encode_other` gives plain data to stand for a value of any other type, or None if it cannot."""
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
    """The state as it was written, and the number of its format."""

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if _TAG not in value:
            return {key: decode(item) for key, item in value.items()}
        tag, content = value[_TAG], value["value"]
        if tag in ("array", "scalar"):
            # Reading a whole member is what makes zipfile verify its checksum.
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
    except Exception as error:  # a changed byte can send zipfile into any of its decoders
        raise DamagedError(f"{path} is damaged or missing ({error})") from error
