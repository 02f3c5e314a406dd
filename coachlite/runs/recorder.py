"""Writing a run's logs: `metrics.csv`, `signals.csv`, and the same values for TensorBoard."""

import contextlib
import csv
import hashlib
import io
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from coachlite.errors import import_extra
from coachlite.runs.files import write_bytes
from coachlite.runs.results import CUT_PHASE, KPI, Episode, Episodes

log = logging.getLogger(__name__)

_ENDING_BYTES = 256


class _Log:
    """A CSV log that can be truncated to the length that it had at a checkpoint.

    A checkpoint stores a `mark`, which is the file's length and a checksum of its last bytes. If the checksum
    no longer matches, another program has edited the file.
    """

    def __init__(self, path: Path, header: list[str], mark: dict[str, Any] | None) -> None:
        self.path = path
        self._header, self._held = header, io.StringIO()
        if mark and not path.exists():
            log.warning("%s is gone, and a new one begins.", path)
            mark = None
        self._open()
        self._mark = self._mark_at(0)
        if mark and self._mark_at(mark["length"]) == mark:
            self._mark = mark
        elif mark:
            self._begin(is_edited=True)

    def hold_back(self) -> None:
        """Buffers new rows in memory, leaving the file unchanged until `cut_back` is called."""
        self._write_to(self._held)

    def cut_back(self) -> None:
        if self._mark["length"]:
            self._file.truncate(self._mark["length"])
        self._write_to(self._file)
        if not self._mark["length"]:
            self._begin(is_edited=False)
        self._file.write(self._held.getvalue())
        self._held = io.StringIO()

    def _open(self) -> None:
        self._file = self.path.open("a+", encoding="utf-8", newline="")
        self._write_to(self._file)

    def _write_to(self, file: TextIO) -> None:
        writer = csv.writer(file, lineterminator="\n")
        self.write, self.write_rows = writer.writerow, writer.writerows

    def _begin(self, *, is_edited: bool) -> None:
        if is_edited:
            self._file.close()
            self._set_aside("a new one begins")
            self._open()
        self._file.truncate(0)
        self.write(self._header)
        self._mark = self._mark_at_end()

    def _set_aside(self, outcome: str) -> None:
        names = (self.path.with_stem(f"{self.path.stem}-edited-{number}") for number in itertools.count(1))
        edited = self.path.rename(next(name for name in names if not name.exists()))
        log.warning(
            "%s was changed by another program. It is now %s, and %s.", self.path, edited.name, outcome
        )

    def _mark_at(self, length: int) -> dict[str, Any]:
        count = min(length, _ENDING_BYTES)
        ending = os.pread(self._file.fileno(), count, length - count)
        return {"length": length, "ending": hashlib.sha256(ending).hexdigest()[:16]}

    def _mark_at_end(self) -> dict[str, Any]:
        self._file.flush()
        return self._mark_at(os.fstat(self._file.fileno()).st_size)

    def _restore_file(self) -> None:
        """Rewrites the log from the open file handle, if the file was deleted or an editor replaced it."""
        if self.path.exists():
            if os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
                return
            self._set_aside("the run's own log is restored")
        self._file.seek(0)
        write_bytes(self.path, bytes(self._file.buffer.read()))
        self._file.close()
        self._open()

    def flush(self) -> None:
        self._file.flush()

    def get_state(self) -> dict[str, Any]:
        self._restore_file()
        if self._mark_at(self._mark["length"]) != self._mark:
            self._begin(is_edited=True)
        self._mark = self._mark_at_end()
        os.fsync(self._file.fileno())
        return self._mark

    def close(self) -> None:
        with contextlib.suppress(OSError):  # the disk may be full. A resume drops unsaved rows anyway
            self._file.close()


class Recorder:
    def __init__(
        self,
        run_dir: Path,
        state: dict[str, Any] | None = None,
        *,
        tensorboard: bool = False,
        keeps_rows: bool = False,
        on_signals: Callable[[int, Mapping[str, float]], None] = lambda step, values: None,
    ) -> None:
        """Opens the logs, and deletes any rows that were written after `state` was saved.

        With `keeps_rows`, those rows are not deleted until the next checkpoint is saved.
        """
        state, self._on_signals = state or {}, on_signals
        self._origin = time.monotonic() - state.get("wall_time", 0.0)
        self._metrics = _Log(
            run_dir / "metrics.csv",
            ["step", "wall_time", "phase", "episode_return", "episode_length"],
            state.get("metrics"),
        )
        self._signals = _Log(
            run_dir / "signals.csv", ["step", "wall_time", "name", "value"], state.get("signals")
        )
        # Keep this state even while TensorBoard is off, in case a later resume turns it on again.
        self._events_state = state.get("tensorboard")
        self._events = EventFiles(run_dir / "tensorboard", self._events_state) if tensorboard else None
        self._keeps_rows = True
        for each in (self._metrics, self._signals):
            each.hold_back()
        if not keeps_rows:
            self._cut_back()

    def _cut_back(self) -> None:
        if self._keeps_rows:
            self._keeps_rows = False
            self._metrics.cut_back()
            self._signals.cut_back()

    @property
    def wall_time(self) -> float:
        """The seconds since the run began, not counting the time between a stop and its resume."""
        return round(time.monotonic() - self._origin, 3)

    def episode(self, one: Episode) -> None:
        self._write(one.step, one.phase, [one.episode_return], [one.episode_length], [one.info])

    def episodes(self, many: Episodes) -> None:
        self._write(many.step, many.phase, many.returns.tolist(), many.lengths.tolist(), many.info.values())

    def _write(
        self,
        step: int,
        phase: str,
        returns: list[float],
        lengths: list[int],
        infos: Iterable[dict[str, float]],
    ) -> None:
        shared = map(itertools.repeat, (step, self.wall_time, phase))
        self._metrics.write_rows(zip(*shared, map("{:.10g}".format, returns), lengths, strict=False))
        prefix = f"{phase}/" if phase in ("test", CUT_PHASE) else ""
        if self._events:
            names = f"{prefix}episode_return", f"{prefix}episode_length"
            for totals in zip(returns, lengths, strict=True):
                self._events.add(step, dict(zip(names, totals, strict=True)))
        for info in infos:
            named = {key if key.startswith(KPI) else f"info/{key}": value for key, value in info.items()}
            self.signals(step, {prefix + name: value for name, value in named.items()})

    def signals(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._signals.write([step, self.wall_time, name, f"{value:.7g}"])
        if self._events:
            self._events.add(step, values)
        self._on_signals(step, values)

    def flush(self) -> None:
        self._metrics.flush()
        self._signals.flush()
        if self._events:
            self._events.flush()

    def get_state(self) -> dict[str, Any]:
        self._cut_back()
        return {
            "wall_time": self.wall_time,
            "metrics": self._metrics.get_state(),
            "signals": self._signals.get_state(),
            "tensorboard": self._events.get_state() if self._events else self._events_state,
        }

    def close(self) -> None:
        self._metrics.close()
        self._signals.close()
        if self._events:
            self._events.close()


def require_tensorboard() -> None:
    import_extra("tensorboard", extra="tensorboard", purpose="visualization.tensorboard")


class EventFiles:
    """Writes the logs as TensorBoard event files.

    TensorBoard takes a repeated step for a restart, so a metric's values at the same step are averaged. A
    resume truncates the files to their length at the checkpoint, and starts a new file. That file's first
    event tells a running TensorBoard to discard the removed values.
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
        with contextlib.suppress(OSError), self._file:  # the disk may be full
            self._write_held()
