"""What the page is told of a folder's runs: a little of each, and the details of those that it asks for."""

import contextlib
import hashlib
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coachlite.errors import PresetError
from coachlite.experiments.dashboard.details import environment_of, read_details, read_diagnosis
from coachlite.experiments.results.groups import Run, groups_under, last_kpis
from coachlite.runs.folder import RunFolder

_DIAGNOSIS_SECONDS = 30  # it reads a checkpoint, and a run in training changes at every look


@dataclass
class _Known:
    """A run as it was last seen, and what has been read of that version."""

    run: Run
    version: str
    environment: str
    created: float
    details: dict[str, Any] | None = None


class Runs:
    """A run is read again only when its status or one of its files has changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, _Known] = {}
        self._diagnoses: dict[Path, tuple[float, dict[str, Any]]] = {}  # of runs in training, and when

    def __getitem__(self, run_id: str) -> Run:
        return self._known[run_id].run

    def now(self) -> list[dict[str, Any]]:
        listed = [
            self._overview(run, group.name) for group in groups_under(self.folder) for run in group.runs
        ]
        known = [self._known[each["id"]] for each in listed]
        kpis = last_kpis([each.run for each in known])
        # Colours follow this order, which neither a new run nor a restart of the server changes.
        by_age = sorted(known, key=lambda each: each.created)
        arrivals = {each.run.path: number for number, each in enumerate(by_age)}
        return [
            overview | {"arrival": arrivals[each.run.path], "kpis": list(kpis[each.run.path].items())}
            for overview, each in zip(listed, known, strict=True)
        ]

    def details(self, run_id: str) -> dict[str, Any] | None:
        """Of a run that `now` has listed."""
        if not (known := self._known.get(run_id)):
            return None
        known.details = known.details or read_details(known.run) | {"diagnosis": self._diagnosis(known.run)}
        return known.details

    def _diagnosis(self, run: Run) -> dict[str, Any]:
        if run.summary.status != "running":
            self._diagnoses.pop(run.path, None)
            return read_diagnosis(run)
        if (
            run.path not in self._diagnoses
            or time.monotonic() > self._diagnoses[run.path][0] + _DIAGNOSIS_SECONDS
        ):
            self._diagnoses[run.path] = time.monotonic(), read_diagnosis(run)
        return self._diagnoses[run.path][1]

    def _overview(self, run: Run, group: str) -> dict[str, Any]:
        run_id, version = _digest(run.path), _digest((run.summary, _file_versions(run.path)))
        if run_id not in self._known or self._known[run_id].version != version:
            self._known[run_id] = _Known(run, version, _environment(run), _created(run.path))
        status, reason = _status(run)
        evaluation = run.summary.last_evaluation
        return {
            "id": run_id,
            "version": version,
            "name": run.name,
            "group": group,
            "environment": self._known[run_id].environment,
            "status": status,
            "reason": reason,
            "steps": _finite(run.summary.steps),
            "score": _finite(evaluation.mean_return) if evaluation else None,
            "isCut": bool(evaluation and evaluation.cut_episodes),
        }


def _status(run: Run) -> tuple[str, str]:
    """And the reason. What `compare` calls unfinished is told apart here."""
    status, reason = str(run.summary.status), str(run.summary.stop_reason or "")
    if status != "unfinished":
        return "stopped" if status == "interrupted" else status, "" if reason == "total_steps" else reason
    if RunFolder(run.path).read_summary():
        return "killed", "Its trainer is gone and left no reason. It may have run out of memory."
    if any(name.endswith((".csv", ".json")) for name in _file_versions(run.path)):
        return "unknown", "summary.json is missing or unreadable."
    return "not started", ""


def _environment(run: Run) -> str:
    """Empty if the preset does not say. Why it cannot be read is among the details."""
    with contextlib.suppress(PresetError):
        return environment_of(run.settings())
    return ""


def _created(folder: Path) -> float:
    """When its oldest file came to this machine. Training never rewrites `working_dir.txt`."""
    times = [math.inf]  # for a seed that has not started
    for name in _file_versions(folder):
        with contextlib.suppress(OSError):
            times.append((folder / name).stat().st_ctime_ns)
    return min(times)


def _file_versions(folder: Path) -> dict[str, tuple[int, int]]:
    versions = {}
    for name in sorted(next(os.walk(folder), ("", [], []))[2]):
        with contextlib.suppress(OSError):
            status = (folder / name).stat()
            versions[name] = status.st_mtime_ns, status.st_size
    return versions


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _finite(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
