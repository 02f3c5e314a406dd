"""Objects that were given from Python become `module:Name` references where they can."""

import contextlib
import functools
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.document import Document
from coachlite.config.objects import PythonObject, is_scalar
from coachlite.config.scalars import PointGrouped, SeparatedNumber, YesOrNo


def name_objects(document: Document) -> Document:
    """What has no name is held as a `PythonObject`. The files of what has one are added to `imports`."""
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
        converters = {"type": named, "kwargs": _held}
        return {key: converters[key](item) if key in converters else item for key, item in entry.items()}

    def name_entries(section: dict[str, Any], key: str) -> None:
        if isinstance(section.get(key), list | tuple):
            section[key] = [named_entry(entry) for entry in section[key]]

    if isinstance(env := data.get("env"), dict):
        if not isinstance(env.get("level"), int | float | list | dict | None):  # validation explains those
            env["level"] = named(env["level"])
        env |= {key: _held(env[key]) for key in ("kwargs", "evaluation_kwargs") if type(env.get(key)) is dict}
        name_entries(env, "wrappers")
    name_entries(data, "callbacks")
    entries = data.get("imports") or []
    if files and isinstance(entries, str | list | tuple):
        data["imports"] = [*([entries] if isinstance(entries, str) else entries), *files]
    return document


def _held(value: Any) -> Any:
    if isinstance(value, dict) and all(map(_is_data, value)):
        return {key: _held(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_held(item) for item in value]
    return value if _is_data(value) else PythonObject(value)


def _is_data(value: Any) -> bool:
    settled_later = PythonObject | YesOrNo | SeparatedNumber | PointGrouped | np.generic
    return is_scalar(value) or isinstance(value, settled_later)


def _reference_to(value: Any) -> str | None:
    """The name by which another process would get this very class or function."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str) and _is_importable(module)):
        return None
    with contextlib.suppress(AttributeError):
        if functools.reduce(getattr, name.split("."), sys.modules[module]) == value:
            return f"{module}:{name}"
    return None


def _is_importable(name: str) -> bool:
    """Not a script or a notebook, nor a module that trains as it is imported: it would do so again."""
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
    """The module's file, or the folder of the outermost package around it."""
    file = Path(sys.modules[name].__file__ or "").absolute()
    depth = name.count(".") + file.name.startswith("__init__.")
    return [file, *file.parents][depth] if depth < len(file.parents) and file.is_file() else None


def _own_code(reference: str) -> list[str]:
    """Its file or its package, unless that is installed."""
    name = reference.partition(":")[0]
    path = _top_level_path(name)
    assert path
    is_installed = (
        name.partition(".")[0] == "coachlite"
        or {"site-packages", "dist-packages"} & set(path.parts)
        or path.is_relative_to(sysconfig.get_path("stdlib"))
    )
    return [] if is_installed or not (path.is_dir() or path.suffix == ".py") else [str(path)]
