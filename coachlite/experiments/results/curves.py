"""From the series of several seeds to one curve with a band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coachlite.experiments.results.estimates import Estimate, interquartile_mean
from coachlite.experiments.results.logs import Series

MAX_POINTS = 400
_SLACK = 0.05  # seeds of one length still differ in when their first and last episodes end


class Line(NamedTuple):
    x: np.ndarray
    y: np.ndarray


def thinned(series: Series) -> Series:
    """At most `MAX_POINTS`, each the mean over an equal stretch of steps."""
    if len(series.step) <= MAX_POINTS:
        return series
    edges = np.linspace(series.step[0], series.step[-1], MAX_POINTS, endpoint=False)
    starts = np.unique(np.searchsorted(series.step, edges))
    counts = np.diff(starts, append=len(series.step))
    return Series(*(np.add.reduceat(column, starts) / counts for column in series))


def smoothed(lines: Sequence[Line], share: float) -> list[Line]:
    """A centred moving average, whose window is `share` of the longest line.

    It averages x too. At a line's ends the window is one-sided, and a value belongs in its middle.
    """
    reach = share * max(line.x[-1] for line in lines) / 2
    windows = [np.abs(line.x[:, None] - line.x) <= reach for line in lines]
    return [
        Line(*((window * column).sum(axis=1) / window.sum(axis=1) for column in line))
        for line, window in zip(lines, windows, strict=True)
    ]


def across_seeds(lines: Sequence[Line]) -> tuple[np.ndarray, Estimate] | None:
    """Only where every seed has data: a curve that went on with fewer would jump where one ends."""
    start, end = max(line.x[0] for line in lines), min(line.x[-1] for line in lines)
    if start > end:
        return None
    x = np.unique(np.concatenate([line.x for line in lines]))
    x = x[(start <= x) & (x <= end)]
    if len(x) > MAX_POINTS:
        x = np.linspace(start, end, MAX_POINTS)
    return x, interquartile_mean(np.stack([np.interp(x, *line) for line in lines], axis=-1))


def beyond(line: Line, start: float, end: float) -> list[Line]:
    """The parts of a line before `start` and after `end`, but for slight ones."""
    parts = np.append(line.x[line.x < start], start), np.append(end, line.x[line.x > end])
    return [Line(x, np.interp(x, *line)) for x in parts if x[-1] - x[0] > _SLACK * line.x[-1]]
