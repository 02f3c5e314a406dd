"""A multiprocessing context whose children start fresh and then receive the parent's state."""

import functools
import multiprocessing.context
import multiprocessing.pool
import multiprocessing.spawn
import pickle
import threading
from typing import Any

from coachlite.system import state
from coachlite.system.parcels import Parcel, pack, unpack


class Snapshot:
    """The state of every saver at one moment."""

    def __init__(self) -> None:
        self._built_in = [self._collect(saver) for saver in state.built_in_savers()]
        self._extra = [self._collect(saver) for saver in state.extra_savers()]

    @staticmethod
    def _collect(saver: state.StateSaver) -> bytes:
        collected = saver.collect_state()
        try:
            return pack((saver, collected))
        except Exception as error:
            raise pickle.PicklingError(
                f"The state saver {type(saver).__name__}, or its state, cannot be pickled: {error}"
            ) from error

    def restore(self) -> None:
        # One at a time: a later parcel may name a module that an earlier saver imports.
        savers = []
        for parcel in self._built_in + self._extra:
            saver, collected = unpack(parcel)
            saver.restore_state(collected)
            savers.append(saver)
        state.enable_interactive_mode(savers[len(self._built_in) :])


def _revive(snapshot: Snapshot, process_parcel: bytes) -> "Process":
    snapshot.restore()
    process_class, attributes = unpack(process_parcel)
    process = process_class.__new__(process_class)
    vars(process).update(attributes)
    return process


_starting = threading.Lock()


class Process(multiprocessing.context.SpawnProcess):
    """Spawned, because a forked TensorFlow hangs."""

    snapshot: Snapshot | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name != "snapshot"}
        return _revive, (self.snapshot, pack((type(self), attributes)))

    def start(self) -> None:
        self.snapshot = self.snapshot or Snapshot()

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


def _pool_process(snapshot: Snapshot, context: Any, *args: Any, **kwargs: Any) -> Process:
    process = Process(*args, **kwargs)
    process.snapshot = snapshot
    return process


class Pool(multiprocessing.pool.Pool):
    _quick_put: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._state = "INIT"  # the finaliser reads it, even if a saver fails below
        # Workers that replace others later start from the same state as the first.
        self.Process = functools.partial(_pool_process, Snapshot())  # type: ignore[method-assign]
        super().__init__(*args, **kwargs)

    def _setup_queues(self) -> None:
        super()._setup_queues()  # type: ignore[misc]
        send = self._quick_put  # every method's tasks pass through here
        self._quick_put = lambda task: send(Parcel(task))


class Context(multiprocessing.context.SpawnContext):
    Process = Process

    def Pool(self, *args: Any, **kwargs: Any) -> Pool:
        return Pool(*args, context=self, **kwargs)


def get_context() -> Context:
    """A multiprocessing context that never forks, and whose children get every saver's state."""
    return Context()
