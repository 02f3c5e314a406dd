"""A run's two logs as named series. They may be growing, cut back, or saved by another program."""

import contextlib
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from coachlite.errors import PresetError
from coachlite.experiments.results.groups import Run, printable
from coachlite.runs.earlier_cuts import earlier_cuts, is_from_before_cuts_were_counted
from coachlite.runs.results import CUT_PHASE
from coachlite.runs.spreadsheet import Spreadsheet

log = logging.getLogger(__name__)

RETURN, TEST_RETURN = "episode_return", "test/episode_return"
CUT_RETURN = f"{CUT_PHASE}/{RETURN}"
_PHASES_BY_PREFIX = {"": ["heatup", "train"], "test/": ["test"], f"{CUT_PHASE}/": [CUT_PHASE]}
_PHASES = [phase for phases in _PHASES_BY_PREFIX.values() for phase in phases]
_WHEN = {"step": pl.UInt64, "wall_time": pl.Float64}
_METRICS = _WHEN | {"phase": pl.Enum(_PHASES), RETURN: pl.Float64, "episode_length": pl.Float64}
_SIGNALS = _WHEN | {"name": pl.String, "value": pl.Float64}


class Series(NamedTuple):
    """A point for each step at which something was logged, in order. An evaluation is one point."""

    step: np.ndarray
    time: np.ndarray
    value: np.ndarray


def read_episode_rows(run: Run) -> pl.DataFrame:
    rows, last = _read(run, "metrics.csv", _METRICS), run.summary.last_evaluation
    if not (is_from_before_cuts_were_counted(last) and (steps := list(earlier_cuts(run.path)))):
        return rows
    is_cut = (pl.col("phase") == "test") & pl.col("step").is_in(steps)
    phase = pl.when(is_cut).then(pl.lit(CUT_PHASE)).otherwise(pl.col("phase").cast(pl.String))
    return rows.with_columns(phase=phase.cast(rows.schema["phase"]))


def read_episodes(run: Run) -> dict[str, Series]:
    return {name: as_series(points) for name, points in episode_points(run).items()}


def read_signals(run: Run) -> dict[str, Series]:
    return {name: as_series(points) for name, points in signal_points(run).items()}


def as_series(points: pl.DataFrame) -> Series:
    return Series(*(points[name].cast(pl.Float64).to_numpy() for name in Series._fields))


def episode_points(run: Run) -> dict[str, pl.DataFrame]:
    rows = read_episode_rows(run)
    return {
        prefix + column: points
        for prefix, phases in _PHASES_BY_PREFIX.items()
        for column in (RETURN, "episode_length")
        if len(points := _points(rows.filter(pl.col("phase").is_in(phases)), column))
    }


def signal_points(run: Run) -> dict[str, pl.DataFrame]:
    rows = _read(run, "signals.csv", _SIGNALS).with_columns(pl.col("name").str.strip_chars())
    parts = rows.partition_by("name", as_dict=True)
    return {
        printable(name): points for (name,), part in parts.items() if len(points := _points(part, "value"))
    }


def _points(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    """The columns of a `Series`, and the `count` of rows that each value is the mean of."""
    return (
        rows.select("step", "wall_time", column)
        .filter(pl.col(column).is_finite())
        .sort("step", maintain_order=True)
        .group_by("step", maintain_order=True)
        .agg(time=pl.col("wall_time").max(), value=pl.col(column).mean(), count=pl.len())
    )


def _read(run: Run, name: str, schema: dict[str, Any]) -> pl.DataFrame:
    path = run.path / name
    if edited := sorted(run.path.glob(f"{path.stem}-edited-*.csv")):
        log.warning("%s was set aside, so %s may lack earlier rows.", edited[-1], name)
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    except OSError as error:
        raise PresetError(f"{path}: {error.strerror}.") from None
    if run.summary.status not in ("finished", "interrupted"):  # its last line may be half written
        content = content[: max(content.rfind(b"\n"), content.rfind(b"\r")) + 1]
    if not content:
        return pl.DataFrame(schema=schema)
    if content.startswith(
        f"{','.join(schema)}\n".encode()
    ):  # as it was recorded, it reads many times as fast
        with contextlib.suppress(pl.exceptions.PolarsError):
            rows = pl.read_csv(content, schema=schema)
            if not any(rows.null_count().row(0)) and rows["wall_time"].is_finite().all():
                return rows
    return _as_saved(path, content, schema)


def _as_saved(path: Path, content: bytes, schema: dict[str, Any]) -> pl.DataFrame:
    sheet = Spreadsheet(path, schema.__contains__, content)
    for name in schema:
        if (count := sheet.names.count(name)) != 1:
            raise PresetError(f"{path}: expected one column named {name}, but found {count}.")

    def require(name: str, is_right: Any, expected: str) -> None:
        if len(wrong := np.flatnonzero(~np.asarray(is_right))):
            raise sheet.refusal(wrong[0], sheet.names.index(name), expected)

    positions = {name: sheet.names.index(name) for name, kind in schema.items() if kind.is_numeric()}
    advice = "Save it with commas between cells and points before decimals."
    numbers = sheet.numbers(list(positions.values()), None, advice)
    columns: dict[str, Any] = {name: numbers[position] for name, position in positions.items()}
    step = columns["step"]
    require("step", (step >= 0) & (step < 2**63) & (step == step.round()), "a whole number")
    require("wall_time", np.isfinite(columns["wall_time"]), "seconds")
    for name, position in positions.items():
        if (unread := np.isnan(columns[name])).any():
            has_diverged = sheet.texts(position).str.contains("(?i)^[+-]?(nan|inf)$").to_numpy()
            require(name, has_diverged | ~unread, "a number")
    if "phase" in schema:
        columns["phase"] = sheet.texts(sheet.names.index("phase")).str.to_lowercase()
        require("phase", columns["phase"].is_in(_PHASES), "heatup, train or test")
    else:
        columns["name"] = sheet.texts(sheet.names.index("name"))
        require("name", columns["name"] != "", "a name")
    return pl.DataFrame(columns)
