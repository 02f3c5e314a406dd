"""Reads a run's logs as series, and combines the seeds' series into one curve with an interval."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from coachlite.errors import PresetError
from coachlite.experiments.results.groups import Run, printable
from coachlite.migrations.summaries import steps_with_unmarked_cuts
from coachlite.runs.results import CONFIDENCE, CUT_PHASE, t_margin
from coachlite.runs.spreadsheet import Spreadsheet

log = logging.getLogger(__name__)

RETURN, TEST_RETURN = "episode_return", "test/episode_return"
CUT_RETURN = f"{CUT_PHASE}/{RETURN}"
_PHASES_BY_PREFIX = {"": ["heatup", "train"], "test/": ["test"], f"{CUT_PHASE}/": [CUT_PHASE]}
_PHASES = [phase for phases in _PHASES_BY_PREFIX.values() for phase in phases]
_WHEN = {"step": pl.UInt64, "wall_time": pl.Float64}
_METRICS = _WHEN | {"phase": pl.Enum(_PHASES), RETURN: pl.Float64, "episode_length": pl.Float64}
_SIGNALS = _WHEN | {"name": pl.String, "value": pl.Float64}
MAX_POINTS = 400  # a longer curve is thinned to this many points
_RESAMPLES = 2000
# If one seed's curve extends beyond the others, the extra part is drawn only if it is longer than this share
# of the whole curve.
_SLACK = 0.05


class Series(NamedTuple):
    """One signal's values, sorted by step.

    Values that were logged at the same step, such as the returns of one evaluation, are averaged.
    """

    step: np.ndarray
    time: np.ndarray
    value: np.ndarray
    rows: np.ndarray  # for each value, the number of logged rows that were averaged


def read_episode_rows(run: Run) -> pl.DataFrame:
    rows = _read(run, "metrics.csv", _METRICS)
    if not (steps := steps_with_unmarked_cuts(run.path)):
        return rows
    is_cut = (pl.col("phase") == "test") & pl.col("step").is_in(steps)
    phase = pl.when(is_cut).then(pl.lit(CUT_PHASE)).otherwise(pl.col("phase").cast(pl.String))
    return rows.with_columns(phase=phase.cast(rows.schema["phase"]))


def read_episodes(run: Run) -> dict[str, Series]:
    """Reads the returns and lengths in metrics.csv, under names such as `test/episode_return`."""
    rows = read_episode_rows(run)
    return {
        prefix + column: series
        for prefix, phases in _PHASES_BY_PREFIX.items()
        for column in (RETURN, "episode_length")
        if (series := _series(rows.filter(pl.col("phase").is_in(phases)), column))
    }


def read_signals(run: Run) -> dict[str, Series]:
    rows = _read(run, "signals.csv", _SIGNALS).with_columns(pl.col("name").str.strip_chars())
    parts = rows.partition_by("name", as_dict=True)
    return {printable(name): series for (name,), part in parts.items() if (series := _series(part, "value"))}


def _series(rows: pl.DataFrame, column: str) -> Series | None:
    """Averages the column's finite values at each step. Returns None if there are no finite values."""
    points = (
        rows.select("step", "wall_time", column)
        .filter(pl.col(column).is_finite())
        .sort("step", maintain_order=True)
        .group_by("step", maintain_order=True)
        .agg(pl.col("wall_time").max(), pl.col(column).mean(), pl.len())
    )
    return Series(*(each.cast(pl.Float64).to_numpy() for each in points)) if len(points) else None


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
    if run.summary.status not in ("finished", "interrupted"):  # the last line may be half written
        content = content[: max(content.rfind(b"\n"), content.rfind(b"\r")) + 1]
    if not content:
        return pl.DataFrame(schema=schema)
    # Fast path for a log that nobody has edited.
    if content.startswith(f"{','.join(schema)}\n".encode()):
        with contextlib.suppress(pl.exceptions.PolarsError):
            rows = pl.read_csv(content, schema=schema)
            if not any(rows.null_count().row(0)) and rows["wall_time"].is_finite().all():
                return rows
    return _read_edited(path, content, schema)


def _read_edited(path: Path, content: bytes, schema: dict[str, Any]) -> pl.DataFrame:
    """Reads a log that was edited, for example in a spreadsheet. An error names the first bad cell."""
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


class Estimate(NamedTuple):
    """A value with its confidence interval. `low` and `high` are None if there is only one seed."""

    value: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def interquartile_mean(by_seed: np.ndarray) -> Estimate:
    """Returns the interquartile mean over the last axis, with a deterministic confidence interval.

    The interval is the union of a percentile bootstrap and a t interval. The bootstrap alone is too narrow
    for a few seeds, and the t interval alone is too narrow if some seeds fail outright.
    """
    if by_seed.shape[-1] == 1:
        return Estimate(by_seed[..., 0])
    from scipy import stats  # imported late, since the import takes a second

    def middle_half(values: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(values, 0.25, axis=axis)

    interval = stats.bootstrap(
        (np.sort(by_seed),),
        middle_half,
        axis=-1,
        n_resamples=_RESAMPLES,
        batch=200,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=0,
    ).confidence_interval
    value, margin = middle_half(by_seed, -1), _trimmed_margin(np.sort(by_seed))
    low, high = np.minimum(interval.low, value - margin), np.maximum(interval.high, value + margin)
    return Estimate(value, low, high)


def _trimmed_margin(ordered: np.ndarray) -> np.ndarray:
    """Returns the half-width of the t interval for a trimmed mean (Tukey and McLaughlin, 1963)."""
    count = ordered.shape[-1]
    middle = ordered[..., count // 4 : count - count // 4]
    kept, winsorised = middle.shape[-1], ordered.clip(middle[..., :1], middle[..., -1:])
    return t_margin(np.sqrt(count * winsorised.var(-1) / (kept * (kept - 1))), kept - 1)


class Line(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def thinned(series: Series) -> Series:
    """Reduces a series to at most `MAX_POINTS` points, each the mean over an equal range of steps."""
    if len(series.step) <= MAX_POINTS:
        return series
    edges = np.linspace(series.step[0], series.step[-1], MAX_POINTS, endpoint=False)
    starts = np.unique(np.searchsorted(series.step, edges))
    counts = np.diff(starts, append=len(series.step))
    return Series(*(np.add.reduceat(column, starts) / counts for column in series))


def smoothed(lines: Sequence[Line], share: float) -> list[Line]:
    """Applies a centred moving average to each line. The window's width is `share` of the longest line.

    The x values are averaged too, because near a line's ends the window is one-sided and its centre shifts.
    """
    reach = share * max(line.x[-1] for line in lines) / 2
    windows = [np.abs(line.x[:, None] - line.x) <= reach for line in lines]
    return [
        Line(*((window * column).sum(axis=1) / window.sum(axis=1) for column in line))
        for line, window in zip(lines, windows, strict=True)
    ]


def across_seeds(lines: Sequence[Line]) -> tuple[np.ndarray, Estimate] | None:
    """Returns x values, and the interquartile mean of the seeds' curves at each x.

    Only the range of x that every curve covers is used, since the mean would jump wherever a curve ends.
    Returns None if that range is empty.
    """
    start, end = max(line.x[0] for line in lines), min(line.x[-1] for line in lines)
    if start > end:
        return None
    x = np.unique(np.concatenate([line.x for line in lines]))
    x = x[(start <= x) & (x <= end)]
    if len(x) > MAX_POINTS:
        x = np.linspace(start, end, MAX_POINTS)
    return x, interquartile_mean(np.stack([np.interp(x, *line) for line in lines], axis=-1))


def beyond(line: Line, start: float, end: float) -> list[Line]:
    """Returns the parts of a line before `start` and after `end`, unless they are very short."""
    parts = np.append(line.x[line.x < start], start), np.append(end, line.x[line.x > end])
    return [Line(x, np.interp(x, *line)) for x in parts if x[-1] - x[0] > _SLACK * line.x[-1]]
