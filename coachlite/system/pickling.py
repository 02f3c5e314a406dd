"""Sending functions and their arguments to a child that has not imported the main module."""

import io
import pickle
import sys
import types
import weakref
from collections import ChainMap
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

_unpacked_classes: weakref.WeakSet[type] = weakref.WeakSet()


def _script_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _Packer(cloudpickle.Pickler):
    # Pipes and sockets need multiprocessing's own reducers.
    dispatch_table = ChainMap(
        cloudpickle.Pickler.dispatch_table,
        ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
    )

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.script_definitions: dict[str, Any] = {}
        # Alone, cloudpickle gives each payload a private copy of the script's globals. A global that
        # a saver or a pool's initializer sets would then be invisible to the task that follows.
        self._stand_in = self.globals_ref[id(_script_globals())] = {"__name__": "__main__"}

    def persistent_id(self, value: object) -> str | None:
        return "script globals" if value is self._stand_in else None

    def reducer_override(self, value: Any) -> Any:
        is_definition = isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"
        if is_definition and _script_globals().get(name := value.__name__) is value:
            self.script_definitions[name] = value
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def persistent_load(self, name: str) -> dict[str, Any]:
        return _script_globals()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _first_time_only(found) if name == "_class_setstate" else found


def _first_time_only(set_attributes: Callable[[type, Any], Any]) -> Callable[[type, Any], None]:
    """Each payload that names a class would reset its attributes, and undo what a saver set there."""

    def set_once(cls: type, state: Any) -> None:
        if cls not in _unpacked_classes:
            _unpacked_classes.add(cls)
            set_attributes(cls, state)

    return set_once


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    packer = _Packer(buffer)
    # The definitions are gathered while the value is pickled. The child gives them their names,
    # so that results which it sends back by plain pickle can refer to them.
    packer.dump((value, packer.script_definitions))
    return buffer.getvalue()


def unpack(payload: bytes) -> Any:
    """Script globals that this process already has keep their values."""
    present = dict(_script_globals())
    try:
        value, definitions = _Unpacker(io.BytesIO(payload)).load()
        _script_globals().update(definitions)
    finally:
        _script_globals().update(present)
    return value


class Pickled:
    """Arrives as the packed value. It is packed as late as possible: a queue travels only during a start."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (pack(self.value),)
