"""A run's two logs as named series. They may be growing, cut back, or saved by another program."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from coachlite.errors import PresetError
from coachlite.experiments.results.groups import Run, printable

log = logging.getLogger(__name__)

RETURN, TEST_RETURN = "episode_return", "test/episode_return"
_PHASES = ("heatup", "train", "test")


class Series(NamedTuple):
    """A point for each step at which something was logged, in order. An evaluation is one point."""

    step: np.ndarray
    time: np.ndarray
    value: np.ndarray


def read_episodes(run: Run) -> dict[str, Series]:
    columns = [RETURN, "episode_length"]
    rows = _read(run, "metrics.csv", "phase", columns)
    if unknown := [phase for phase in rows["phase"].unique().sort() if phase not in _PHASES]:
        raise PresetError(f"{run.path / 'metrics.csv'}: a phase is {unknown[0]!r}, not {', '.join(_PHASES)}.")
    is_test = pl.col("phase") == "test"
    return {
        prefix + column: series
        for prefix, part in (("", rows.filter(~is_test)), ("test/", rows.filter(is_test)))
        for column in columns
        if (series := _series(part, column))
    }


def read_signals(run: Run) -> dict[str, Series]:
    parts = _read(run, "signals.csv", "name", ["value"]).partition_by("name", as_dict=True)
    return {printable(name): series for (name,), part in parts.items() if (series := _series(part, "value"))}


def _series(rows: pl.DataFrame, column: str) -> Series | None:
    points = (
        rows.filter(pl.col(column).is_finite())
        .sort("step", maintain_order=True)
        .group_by("step", maintain_order=True)
        .agg(pl.col("wall_time").max(), pl.col(column).mean())
    )
    return Series(*(column.to_numpy() for column in points)) if len(points) else None


def _read(run: Run, name: str, label: str, values: list[str]) -> pl.DataFrame:
    path = run.path / name
    schema = {"step": pl.Int64, "wall_time": pl.Float64, label: pl.String} | dict.fromkeys(values, pl.Float64)
    if edited := sorted(run.path.glob(f"{path.stem}-edited-*.csv")):
        log.warning("%s was set aside, so %s may lack earlier rows.", edited[-1], name)
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    except OSError as error:
        raise PresetError(f"{path}: {error.strerror}.") from None
    if run.summary.status not in ("finished", "interrupted"):  # its last line may be half written
        content = content[: content.rfind(b"\n") + 1]
    return _parse(content, path, schema) if content else pl.DataFrame(schema=schema)


def _parse(content: bytes, path: Path, schema: dict) -> pl.DataFrame:
    try:
        rows = pl.read_csv(content, columns=list(schema), schema_overrides=schema)
    except pl.exceptions.PolarsError as error:
        raise PresetError(f"{path}: {str(error).splitlines()[0]}") from None
    rows = rows.filter(pl.any_horizontal(pl.all().is_not_null()))
    if any(rows.null_count().row(0)):
        raise PresetError(f"{path} has an empty cell.")
    return rows
