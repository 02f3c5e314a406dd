"""What is costly to read of a run: its curves, its settings and its findings."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from coachlite.errors import PresetError
from coachlite.experiments.diagnosis.findings import diagnose
from coachlite.experiments.results.curves import MAX_POINTS, thinned
from coachlite.experiments.results.groups import Run
from coachlite.experiments.results.logs import as_series, episode_points, signal_points
from coachlite.experiments.results.settings import compared_settings, scope_of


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
