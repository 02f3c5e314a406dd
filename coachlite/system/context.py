"""A multiprocessing context whose children start fresh and then receive the parent's state."""

import multiprocessing.context
import multiprocessing.pool
import multiprocessing.spawn
import pickle
import threading
from collections.abc import Callable, Iterable
from typing import Any

from coachlite.system import state
from coachlite.system.pickling import Pickled, pack, unpack


class Snapshot:
    """The state of every saver at one moment."""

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
        # One at a time: a later payload may name a module that an earlier saver imports.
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
    """Spawned, because a forked TensorFlow hangs."""

    def start(self) -> None:
        # All code travels by value. Importing the main module again would load whatever it loads,
        # and would run a script that has no `__main__` guard a second time.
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


# A pool replaces a worker that dies, for ever, and nobody hears why. So one that could not
# be set up stays alive, and answers every task with the reason.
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
        send = self._quick_put  # every method's tasks pass through here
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
        # Workers that replace others later start from the same state as the first.
        set_up = Snapshot(), Pickled((initializer, tuple(initargs)))
        return Pool(processes, _set_up_worker, set_up, maxtasksperchild, context=self)


def get_context() -> Context:
    """A multiprocessing context that never forks, and whose children get every saver's state."""
    return Context()
