"""A multiprocessing context that spawns its children, and passes them the parent's `StateSaver` state.

Code is sent to a child with cloudpickle, so the child never imports the main module.
"""

import io
import multiprocessing.context
import multiprocessing.pool
import multiprocessing.spawn
import pickle
import sys
import threading
import types
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from coachlite.system import state

_unpacked_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Snapshot:
    """The state that every `StateSaver` collected at one moment, pickled to be sent to a child process."""

    def __init__(self) -> None:
        self._built_in = [self._collect(saver) for saver in state.built_in_savers()]
        self._extra = [self._collect(saver) for saver in state.extra_savers()]

    @staticmethod
    def _collect(saver: state.StateSaver) -> tuple[str, bytes]:
        name, collected = type(saver).__name__, saver.collect_state()
        try:
            return name, pack((saver, collected))
        except Exception as error:
            raise pickle.PicklingError(
                f"The state saver {name}, or its state, cannot be pickled: {error}"
            ) from error

    def restore(self) -> None:
        # Unpickle each `StateSaver` only after the earlier ones have restored their state, since it may need
        # a module that one of them imports.
        savers = []
        for name, payload in self._built_in + self._extra:
            try:
                saver, collected = unpack(payload)
                saver.restore_state(collected)
            except Exception as error:
                raise RuntimeError(f"The state saver {name} failed in a subprocess: {error!r}") from error
            savers.append(saver)
        state.enable_interactive_mode(savers[len(self._built_in) :])


_starting = threading.Lock()


class _FreshProcess(multiprocessing.context.SpawnProcess):
    """A spawned process that does not import the main module.

    It is spawned and not forked, since TensorFlow hangs in a forked process.
    """

    def start(self) -> None:
        # The child receives its code pickled by value, so it does not need the main module. Importing that
        # module would be slow, and would run a script with no `__main__` guard a second time.
        def without_main_module(name: str) -> dict[str, Any]:
            data = prepare(name)
            if name == self.name:
                data.pop("init_main_from_name", None)
                data.pop("init_main_from_path", None)
            return data

        with _starting:
            prepare = multiprocessing.spawn.get_preparation_data
            multiprocessing.spawn.get_preparation_data = without_main_module
            try:
                super().start()
            finally:
                multiprocessing.spawn.get_preparation_data = prepare


class Process(_FreshProcess):
    def start(self) -> None:
        self._snapshot = Snapshot()
        try:
            super().start()
        finally:
            del self._snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = dict(vars(self))
        return _revive, (attributes.pop("_snapshot"), pack((type(self), attributes)))


def _revive(snapshot: Snapshot, process_payload: bytes) -> Process:
    snapshot.restore()
    process_class, attributes = unpack(process_payload)
    process = process_class.__new__(process_class)
    vars(process).update(attributes)
    return process


# If a worker died during set-up, the pool would silently replace it, again and again. So the worker stores
# the error here, stays alive, and raises the error for every task.
_set_up_failure: Exception | None = None


def _set_up_worker(snapshot: Snapshot, payload: bytes) -> None:
    global _set_up_failure
    try:
        snapshot.restore()
        initializer, arguments = unpack(payload)
        if initializer is not None:
            initializer(*arguments)
    except Exception as error:
        _set_up_failure = error


def _run_task(payload: bytes) -> Any:
    if _set_up_failure is not None:
        raise RuntimeError(f"The pool's worker could not be set up: {_set_up_failure}") from _set_up_failure
    function, args, kwargs = unpack(payload)
    return function(*args, **kwargs)


class Pool(multiprocessing.pool.Pool):
    _quick_put: Any

    @staticmethod
    def Process(ctx: Any, *args: Any, **kwds: Any) -> Any:
        return _FreshProcess(*args, **kwds)

    def _setup_queues(self) -> None:
        super()._setup_queues()  # type: ignore[misc]
        send = self._quick_put  # the pool sends all tasks through `_quick_put`
        self._quick_put = lambda task: send(task and (*task[:2], _run_task, (pack(task[2:]),), {}))


class Context(multiprocessing.context.SpawnContext):
    Process = Process

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> Pool:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        # Take the snapshot only once, so that a replacement worker starts from the same state as the others.
        set_up = Snapshot(), Pickled((initializer, tuple(initargs)))
        return Pool(processes, _set_up_worker, set_up, maxtasksperchild, context=self)


def get_context() -> Context:
    """Returns a multiprocessing context that never forks, and passes `StateSaver` state to its children."""
    return Context()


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
        # By default, cloudpickle gives each pickle its own copy of the main script's globals. Share them
        # instead, so that a task can see the globals that a `StateSaver` or a pool's initializer has set.
        self._shared_globals = self.globals_ref[id(_script_globals())] = {"__name__": "__main__"}

    def persistent_id(self, value: object) -> str | None:
        return "script globals" if value is self._shared_globals else None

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
    """Wraps cloudpickle's setter of class attributes, so that it runs only once for each class.

    Otherwise, unpickling the class again would overwrite the attributes that a `StateSaver` has set.
    """

    def set_once(cls: type, state: Any) -> None:
        if cls not in _unpacked_classes:
            _unpacked_classes.add(cls)
            set_attributes(cls, state)

    return set_once


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    packer = _Packer(buffer)
    # `script_definitions` is filled while `value` is pickled, so it must come second in the tuple. The child
    # adds these definitions to its `__main__`, so that plain pickle can find them when the child returns
    # results.
    packer.dump((value, packer.script_definitions))
    return buffer.getvalue()


def unpack(payload: bytes) -> Any:
    """Unpickles the result of `pack`, without overwriting any global that `__main__` already has."""
    present = dict(_script_globals())
    try:
        value, definitions = _Unpacker(io.BytesIO(payload)).load()
        _script_globals().update(definitions)
    finally:
        _script_globals().update(present)
    return value


class Pickled:
    """Delays calling `pack` on a value until this wrapper is itself pickled.

    The value may hold a multiprocessing queue, which can be pickled only while a process is being started.
    """

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (pack(self.value),)
