"""`metrics.csv` and `signals.csv`."""

import contextlib
import csv
import hashlib
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coachlite.runs.results import Episode

log = logging.getLogger(__name__)

_ENDING_BYTES = 256


class _Log:
    """A CSV file that can be cut back to where a checkpoint left it."""

    def __init__(self, path: Path, header: list[str], state: dict[str, Any] | None) -> None:
        self.path = path
        if path.exists() and state and not self._continues(state):
            edited = path.with_stem(f"{path.stem}-edited-{time.strftime('%Y%m%d-%H%M%S')}")
            log.warning(
                "%s was changed by another program. It is now %s, and a new one begins.", path, edited.name
            )
            path.rename(edited)
        length = state["length"] if state and path.exists() else 0
        self._file = path.open("a", encoding="utf-8", newline="")
        self._file.truncate(length)
        self.write = csv.writer(self._file, lineterminator="\n").writerow
        if not length:
            self.write(header)

    def _ending(self, length: int) -> str:
        with self.path.open("rb") as file:
            file.seek(max(0, length - _ENDING_BYTES))
            return hashlib.sha256(file.read(min(length, _ENDING_BYTES))).hexdigest()[:16]

    def _continues(self, state: dict[str, Any]) -> bool:
        return self._ending(state["length"]) == state["ending"]

    def flush(self) -> None:
        self._file.flush()

    def get_state(self) -> dict[str, Any]:
        self._file.flush()
        os.fsync(self._file.fileno())
        length = os.fstat(self._file.fileno()).st_size
        return {"length": length, "ending": self._ending(length)}

    def close(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk; rows after the last checkpoint are cut anyway
            self._file.close()


class Recorder:
    def __init__(self, run_dir: Path, state: dict[str, Any] | None = None) -> None:
        state = state or {}
        self._origin = time.monotonic() - state.get("wall_time", 0.0)
        self._metrics = _Log(
            run_dir / "metrics.csv",
            ["step", "wall_time", "phase", "episode_return", "episode_length"],
            state.get("metrics"),
        )
        self._signals = _Log(
            run_dir / "signals.csv", ["step", "wall_time", "name", "value"], state.get("signals")
        )

    @property
    def wall_time(self) -> float:
        """Seconds, summed across resumes."""
        return round(time.monotonic() - self._origin, 3)

    def episode(self, episode: Episode) -> None:
        self._metrics.write(
            [
                episode.step,
                self.wall_time,
                episode.phase,
                f"{episode.episode_return:.10g}",
                episode.episode_length,
            ]
        )
        if episode.info:
            prefix = "test/info" if episode.phase == "test" else "info"
            self.signals(episode.step, {f"{prefix}/{key}": value for key, value in episode.info.items()})

    def signals(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._signals.write([step, self.wall_time, name, f"{value:.7g}"])

    def flush(self) -> None:
        self._metrics.flush()
        self._signals.flush()

    def get_state(self) -> dict[str, Any]:
        return {
            "wall_time": self.wall_time,
            "metrics": self._metrics.get_state(),
            "signals": self._signals.get_state(),
        }

    def close(self) -> None:
        self._metrics.close()
        self._signals.close()
