"""Python objects in a preset. A run keeps a description of each, and never the object."""

import re
import zlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from coachlite.config.document import KeyPath

_LARGEST_RECORD = 5_000  # characters of one value, since a stored preset must stay small enough to be read
_LARGEST_COPIED_ARRAY = 10_000_000  # bytes
_MISSING = re.compile(r"<missing: .*?(?P<checksum>, checksum [0-9a-f]{8})?>")


class PythonObject(str):
    """Reads as its description, so that it can stand wherever a name does."""

    value: Any
    record: Any  # what a stored preset has in its place

    def __new__(cls, value: Any) -> Self:
        record = recorded(value)
        if len(text := repr(record)) > _LARGEST_RECORD:
            record = f"<missing: {type(value).__name__}, checksum {zlib.crc32(text.encode()):08x}>"
        self = super().__new__(cls, record)
        self.value, self.record = value, record
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.value, self.record)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _restored(value: Any, record: Any) -> PythonObject:
    """Without looking at the value, which a pickle may not have finished yet."""
    held = str.__new__(PythonObject, record)
    held.value, held.record = value, record
    return held


def is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def is_stored_exactly(value: Any) -> bool:
    """Whether a stored preset would give this value back, in the same types."""

    def is_plain(item: Any) -> bool:
        if type(item) is dict:
            return all(is_scalar(key) and is_plain(inner) for key, inner in item.items())
        return all(map(is_plain, item)) if type(item) is list else is_scalar(item)

    return is_plain(value) and len(repr(value)) <= _LARGEST_RECORD


def recorded(value: Any) -> Any:
    """As plain data, with a description for each object."""
    if isinstance(value, PythonObject):
        return value.record
    if type(value) is dict and all(map(is_scalar, value)):
        return {key: recorded(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [recorded(item) for item in value]
    plain = value.item() if isinstance(value, np.generic) else value
    return plain if is_scalar(plain) else f"<missing: {_description(value)}>"


def _description(value: Any) -> str:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        checksum = zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return f"{value.dtype.name} array of shape {value.shape}, checksum {checksum:08x}"
    if isinstance(value, type):
        return f"class {value.__name__}"
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        return "lambda" if name == "<lambda>" else f"function {name}"
    return f"{type(value).__name__} object"


def is_missing(value: Any) -> bool:
    """Whether this is what a stored preset has in place of an object."""
    return type(value) is str and bool(_MISSING.fullmatch(value))


def missing_in(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if is_missing(value):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from missing_in(item, (*path, key))


def may_be_same(stored: Any, given: Any) -> bool:
    """Compares two records. Without checksums, anything may be the object that is missing."""
    if is_missing(stored):
        matches = (_MISSING.fullmatch(str(record)) for record in (stored, given))
        return stored == given or not all(match and match["checksum"] for match in matches)
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.keys() == given.keys() and all(may_be_same(stored[key], given[key]) for key in stored)
    if isinstance(stored, list | tuple) and isinstance(given, list | tuple):
        return len(stored) == len(given) and all(map(may_be_same, stored, given))
    return bool(stored == given)


def as_arguments(value: Any) -> Any:
    """With the objects themselves. Containers and small arrays are copies, which the callee may change."""
    if isinstance(value, PythonObject):
        return as_arguments(value.value)
    if type(value) is dict:
        return {key: as_arguments(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_arguments, value))
    is_small_array = type(value) is np.ndarray and value.nbytes <= _LARGEST_COPIED_ARRAY
    return value.copy(order="K") if is_small_array else value
