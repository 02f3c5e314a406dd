"""The logs once more, as TensorBoard's event files."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coachlite.system.extras import import_extra


def require_tensorboard() -> None:
    import_extra("tensorboard", extra="tensorboard", purpose="visualization.tensorboard")


class EventFiles:
    """TensorBoard takes a repeated step for a restart, so the values of one step are written as their mean.

    Each resume cuts the files back to the checkpoint and begins another. That one's first event tells
    a TensorBoard that is running to forget what was cut.
    """

    def __init__(self, folder: Path, state: dict[str, Any] | None) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        state = state or {"lengths": {}, "step": 0, "held": {}}
        self._lengths: dict[str, int] = dict(state["lengths"])
        self._step: int = state["step"]
        self._held: dict[str, list[float]] = {name: list(values) for name, values in state["held"].items()}
        self._time = time.time()

        folder.mkdir(exist_ok=True)
        earlier = sorted(folder.glob(f"events.out.tfevents.{'[0-9]' * 6}.coachlite"))
        for path in earlier:
            os.truncate(path, min(path.stat().st_size, self._lengths.get(path.name, 0)))
        names = [*self._lengths, *(path.name for path in earlier)]
        number = max((int(name.split(".")[-2]) for name in names), default=0) + 1
        self._name = f"events.out.tfevents.{number:06}.coachlite"
        self._file = (folder / self._name).open("wb")
        self._records, self._event = RecordWriter(self._file), event_pb2.Event
        self._write(file_version="brain.Event:2")
        self._write(session_log={"status": event_pb2.SessionLog.START})

    def add(self, step: int, values: Mapping[str, float]) -> None:
        if step != self._step:
            self._write_held()
        self._step, self._time = step, time.time()
        for name, value in values.items():
            self._held.setdefault(name, []).append(float(value))

    def _write_held(self) -> None:
        held, self._held = self._held, {}
        if means := [{"tag": name, "simple_value": sum(each) / len(each)} for name, each in held.items()]:
            self._write(summary={"value": means})

    def _write(self, **content: Any) -> None:
        self._records.write(self._event(step=self._step, wall_time=self._time, **content).SerializeToString())

    def flush(self) -> None:
        self._file.flush()

    def get_state(self) -> dict[str, Any]:
        self._file.flush()
        os.fsync(self._file.fileno())
        held = {name: list(values) for name, values in self._held.items()}
        return {"lengths": self._lengths | {self._name: self._file.tell()}, "step": self._step, "held": held}

    def close(self) -> None:
        with contextlib.suppress(OSError), self._file:  # on a full disk
            self._write_held()
