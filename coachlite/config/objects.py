"""Handles Python objects, such as classes and arrays, in a preset that is given as a mapping.

An importable object becomes a `module:Name` reference. For any other object, a run stores only a description.
"""

import contextlib
import operator
import re
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from coachlite.config.document import Document, KeyPath, leaves
from coachlite.config.yaml_files import PointGrouped, SeparatedNumber, YesOrNo

# The most characters that a stored preset may hold for one value. This keeps the file small enough for
# `read_yaml` to accept.
_LARGEST_RECORD = 5_000
_LARGEST_COPIED_ARRAY = 10_000_000  # bytes
_MISSING = re.compile(r"<missing: .*?(?P<checksum>, checksum [0-9a-f]{8})?>")


class PythonObject(str):
    """A string that describes an object, and holds the object itself in `value`.

    Being a string, it passes validation wherever a preset expects a name.
    """

    value: Any
    record: Any  # what a run's `preset.yaml` stores in place of the object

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
    """Rebuilds a `PythonObject` without looking at its value, which may not be fully unpickled yet."""
    held = str.__new__(PythonObject, record)
    held.value, held.record = value, record
    return held


def is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def is_stored_exactly(value: Any) -> bool:
    """Returns whether the value would survive being stored in a preset and read back, with the same types."""

    def is_plain(item: Any) -> bool:
        if type(item) is dict:
            return all(is_scalar(key) and is_plain(inner) for key, inner in item.items())
        return all(map(is_plain, item)) if type(item) is list else is_scalar(item)

    return is_plain(value) and len(repr(value)) <= _LARGEST_RECORD


def recorded(value: Any) -> Any:
    """Returns the value as plain data. Objects that YAML cannot hold become `<missing: ...>` text."""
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
    """Returns whether the value is the `<missing: ...>` text that a run stores in place of an object."""
    return type(value) is str and bool(_MISSING.fullmatch(value))


def missing_in(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    return ((place, leaf) for place, leaf in leaves(value, path) if is_missing(leaf))


def may_be_same(stored: Any, given: Any) -> bool:
    """Returns whether a value from a stored preset may equal a newly given value.

    A `<missing: ...>` placeholder matches any value, unless both have checksums to compare.
    """
    if is_missing(stored):
        matches = (_MISSING.fullmatch(str(record)) for record in (stored, given))
        return stored == given or not all(match and match["checksum"] for match in matches)
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.keys() == given.keys() and all(may_be_same(stored[key], given[key]) for key in stored)
    if isinstance(stored, list | tuple) and isinstance(given, list | tuple):
        return len(stored) == len(given) and all(map(may_be_same, stored, given))
    return bool(stored == given)


def as_arguments(value: Any) -> Any:
    """Prepares a preset's values to be passed to the user's code, by unwrapping each `PythonObject`.

    Containers and small arrays are copied, since that code may modify them.
    """
    if isinstance(value, PythonObject):
        return as_arguments(value.value)
    if type(value) is dict:
        return {key: as_arguments(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_arguments, value))
    is_small_array = type(value) is np.ndarray and value.nbytes <= _LARGEST_COPIED_ARRAY
    return value.copy(order="K") if is_small_array else value


def name_objects(document: Document) -> Document:
    """Replaces each importable object by a `module:Name` reference, and adds its file to `imports`.

    Any other object is wrapped in a `PythonObject`.
    """
    data, files = document.data, []

    def named(value: Any) -> Any:
        if value is None or isinstance(value, str):
            return value
        if not (reference := _reference_to(value)):
            return PythonObject(value)
        files.extend(_own_code(reference))
        return reference

    def named_entry(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry if is_scalar(entry) else named(entry)
        converters = {"type": named, "kwargs": _wrapped}
        return {key: converters[key](item) if key in converters else item for key, item in entry.items()}

    def name_entries(section: dict[str, Any], key: str) -> None:
        if isinstance(section.get(key), list | tuple):
            section[key] = [named_entry(entry) for entry in section[key]]

    if isinstance(env := data.get("env"), dict):
        # A number, list or dict is not a valid `level`. Leave it as it is, so that validation reports it.
        if not isinstance(env.get("level"), int | float | list | dict | None):
            env["level"] = named(env["level"])
        env |= {
            key: _wrapped(env[key]) for key in ("kwargs", "evaluation_kwargs") if type(env.get(key)) is dict
        }
        name_entries(env, "wrappers")
    name_entries(data, "callbacks")
    entries = data.get("imports") or []
    if files and isinstance(entries, str | list | tuple):
        data["imports"] = [*([entries] if isinstance(entries, str) else entries), *files]
    return document


def _wrapped(value: Any) -> Any:
    if isinstance(value, dict) and all(map(_is_data, value)):
        return {key: _wrapped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_wrapped(item) for item in value]
    return value if _is_data(value) else PythonObject(value)


def _is_data(value: Any) -> bool:
    settled_later = PythonObject | YesOrNo | SeparatedNumber | PointGrouped | np.generic
    return is_scalar(value) or isinstance(value, settled_later)


def _reference_to(value: Any) -> str | None:
    """Returns the `module:Name` by which another process can import this class or function, or None."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str) and _is_importable(module)):
        return None
    with contextlib.suppress(AttributeError):
        if operator.attrgetter(name)(sys.modules[module]) == value:
            return f"{module}:{name}"
    return None


def _is_importable(name: str) -> bool:
    """Returns whether another process can safely import the module.

    It cannot import a script or a notebook. Nor can it import a module whose top-level code is still running,
    since that code would start training again.
    """
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    is_running = any(
        frame.f_globals is attributes and frame.f_code.co_name == "<module>"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    if name == "__main__" or is_running or not attributes.get("__file__"):
        return False
    top = _top_level_path(name)
    return top is not None and top.name.partition(".")[0] == name.partition(".")[0]


def _top_level_path(name: str) -> Path | None:
    """Returns the module's file or, if the module is in a package, the outermost package's folder."""
    file = Path(sys.modules[name].__file__ or "").absolute()
    depth = name.count(".") + file.name.startswith("__init__.")
    return [file, *file.parents][depth] if depth < len(file.parents) and file.is_file() else None


def _own_code(reference: str) -> list[str]:
    """Returns the file or package to add to `imports` for a reference. An installed module needs none."""
    name = reference.partition(":")[0]
    path = _top_level_path(name)
    assert path
    is_installed = (
        name.partition(".")[0] == "coachlite"
        or {"site-packages", "dist-packages"} & set(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
    )
    return [] if is_installed or not (path.is_dir() or path.suffix == ".py") else [str(path)]
