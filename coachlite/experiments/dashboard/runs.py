"""The data that the page shows: an overview of every run, and a run's details on request."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from coachlite.config.withholding import changes, shareable_sentence
from coachlite.errors import PresetError
from coachlite.experiments.diagnosis.findings import diagnose
from coachlite.experiments.results.curves import MAX_POINTS, as_series, episode_points, signal_points, thinned
from coachlite.experiments.results.groups import (
    Run,
    by_dotted_key,
    compared_settings,
    extended_preset,
    groups_under,
    last_kpis,
    scope_of,
)
from coachlite.runs.folder import RunFolder
from coachlite.training.shareable import shareable_preset


def read_details(run: Run) -> dict[str, Any]:
    """A file that cannot be read is said on the page, and spoils no other."""
    problems = []

    def read(part: Callable[[Run], dict[str, Any]]) -> dict[str, Any]:
        try:
            return part(run)
        except PresetError as error:
            problems.append(str(error))
            return {}

    signals = read(episode_points) | read(signal_points)
    settings = read(compared_settings)
    return {
        "signals": [{"name": name, **_curve(points)} for name, points in signals.items()],
        "settings": [[key, as_text(value), scope_of(key, settings)] for key, value in settings.items()],
        "problems": problems,
    }


def read_diagnosis(run: Run) -> dict[str, Any]:
    try:
        return dataclasses.asdict(diagnose(run.path))
    except Exception as error:  # a run that is too odd to diagnose still has its curves
        cause = str(error) if isinstance(error, PresetError) else repr(error)
        return {"findings": [], "unchecked": [f"anything: {cause}"]}


@np.errstate(over="ignore")
def _curve(points: pl.DataFrame) -> dict[str, Any]:
    """`logged` is exactly as in the log. A long one is sampled, and its curve is drawn through `means`."""
    if len(points) <= MAX_POINTS:
        return {"logged": _columns(points)}
    sample = np.linspace(0, len(points) - 1, MAX_POINTS).round().astype(int)
    means = {
        name: [float(f"{mean:.7g}") for mean in np.nan_to_num(column).tolist()]
        for name, column in thinned(as_series(points))._asdict().items()
    }
    return {"logged": _columns(points[sample]), "means": means}


def _columns(points: pl.DataFrame) -> dict[str, list[float]]:
    """A mean of finite numbers may overflow, and JSON has no infinity."""
    return {column.name: np.nan_to_num(column.to_numpy()).tolist() for column in points}


def environment_of(settings: dict[str, Any]) -> str:
    return str(settings.get("env.level") or settings.get("dataset.path") or settings.get("env.type", ""))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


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


def snapshot(runs: Runs) -> dict[str, Any]:
    labels = _Labels()
    shared = [_shareable(each, runs.details(each["id"]), runs[each["id"]], labels) for each in runs.now()]
    return {"time": time.time(), "runs": shared}


class _Labels:
    """Numbers the withheld values that would read alike, so that the page still sees that they differ."""

    def __init__(self) -> None:
        self._originals: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def of(self, key: str, original: str, shared: str) -> str:
        if shared == original:
            return shared
        if original not in (known := self._originals[key, shared]):
            known.append(original)
        number = known.index(original) + 1
        return shared.replace("<missing: ", "<") + f" ({number})" * (number > 1)


def _shareable(overview: dict[str, Any], details: Any, run: Run, labels: _Labels) -> dict[str, Any]:
    preset: dict[str, Any] = {}
    with contextlib.suppress(PresetError):  # the details say why
        preset = extended_preset(run)
    disclose = by_dotted_key(preset).get("visualization.disclose") or []
    shared = shareable_preset(preset, [disclose] if isinstance(disclose, str) else disclose)
    withheld, settings = [value for _, value in changes(preset, shared)], by_dotted_key(shared)

    def sentences(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: sentences(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(sentences, value))
        return shareable_sentence(value, withheld) if isinstance(value, str) else value

    return overview | {
        "environment": labels.of("environment", overview["environment"], environment_of(settings)),
        "reason": sentences(overview["reason"]),
        "details": {
            "signals": details["signals"],
            "settings": [
                [key, labels.of(key, text, as_text(settings[key])), scope]
                for key, text, scope in details["settings"]
                if key in settings
            ],
            "problems": sentences(details["problems"]),
            "diagnosis": sentences(details["diagnosis"]),
        },
    }
