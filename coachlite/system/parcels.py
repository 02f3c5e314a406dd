"""Sending functions and their arguments to a child that has not imported the main module."""

import io
import pickle
import sys
from collections import ChainMap
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle


class _Packer(cloudpickle.Pickler):
    # Pipes and sockets need multiprocessing's own reducers.
    dispatch_table = ChainMap(
        cloudpickle.Pickler.dispatch_table,
        ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
    )

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Alone, cloudpickle gives each parcel a private copy of the script's globals. A global that
        # a saver or a pool's initializer sets would then be invisible to the task that follows.
        self._script_globals = self.globals_ref[id(vars(sys.modules["__main__"]))] = {"__name__": "__main__"}

    def persistent_id(self, value: object) -> str | None:
        return "script globals" if value is self._script_globals else None


class _Unpacker(pickle.Unpickler):
    def persistent_load(self, name: str) -> dict[str, Any]:
        return vars(sys.modules["__main__"])


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    _Packer(buffer).dump(value)
    return buffer.getvalue()


def unpack(parcel: bytes) -> Any:
    """Script globals that this process already has keep their values."""
    script_globals = vars(sys.modules["__main__"])
    present = dict(script_globals)
    value = _Unpacker(io.BytesIO(parcel)).load()
    script_globals.update(present)
    return value


class Parcel:
    """Wraps a value so that plain pickle carries it by cloudpickle. It arrives unwrapped."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (pack(self.value),)
