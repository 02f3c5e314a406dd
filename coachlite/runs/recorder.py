"""`metrics.csv` and `signals.csv`, and their copy for TensorBoard."""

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

from coachlite.runs.events import EventFiles
from coachlite.runs.files import write_bytes
from coachlite.runs.results import CUT_PHASE, KPI, Episode, Episodes

log = logging.getLogger(__name__)

_ENDING_BYTES = 256


class _Log:
    """A CSV file that can be cut back to where a checkpoint left it, and that others may have touched."""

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
        """Leaves the file as it is until `cut_back`."""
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

    def _set_aside(self, sequel: str) -> None:
        names = (self.path.with_stem(f"{self.path.stem}-edited-{number}") for number in itertools.count(1))
        edited = self.path.rename(next(name for name in names if not name.exists()))
        log.warning(
            "%s was changed by another program. It is now %s, and %s.", self.path, edited.name, sequel
        )

    def _mark_at(self, length: int) -> dict[str, Any]:
        count = min(length, _ENDING_BYTES)
        ending = os.pread(self._file.fileno(), count, length - count)
        return {"length": length, "ending": hashlib.sha256(ending).hexdigest()[:16]}

    def _mark_at_end(self) -> dict[str, Any]:
        self._file.flush()
        return self._mark_at(os.fstat(self._file.fileno()).st_size)

    def _take_back_name(self) -> None:
        """Editors save by replacing a file. The one that is still open here has every row."""
        if self.path.exists():
            if os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
                return
            self._set_aside("the run's own is back")
        self._file.seek(0)
        write_bytes(self.path, bytes(bytes(self._file.buffer.read())))
        self._file.close()
        self._open()

    def flush(self) -> None:
        self._file.flush()

    def get_state(self) -> dict[str, Any]:
        self._take_back_name()
        if self._mark_at(self._mark["length"]) != self._mark:
            self._begin(is_edited=True)
        self._mark = self._mark_at_end()
        os.fsync(self._file.fileno())
        return self._mark

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk; rows after the last checkpoint are cut anyway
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
        """With `keeps_rows`, those of a newer checkpoint stay until the next one is saved."""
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
        self._events_state = state.get("tensorboard")  # kept while it is off, for when it is on again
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
        """Seconds, summed across resumes."""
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
