"""Draws an image of learning curves, or of one episode from a file that `evaluate --trace` wrote."""

import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from coachlite.datasets.csv_columns import is_reserved
from coachlite.errors import PresetError, suggest
from coachlite.evaluation.trace import AGENT, OWN_SIDE, SCENARIO
from coachlite.experiments.results.curves import (
    CONFIDENCE,
    CUT_RETURN,
    RETURN,
    TEST_RETURN,
    Line,
    Series,
    across_seeds,
    beyond,
    read_episodes,
    read_signals,
    smoothed,
    thinned,
)
from coachlite.experiments.results.groups import Group, printable
from coachlite.runs.results import CUT_PHASE, POLICY
from coachlite.runs.spreadsheet import Spreadsheet, plain_name

log = logging.getLogger(__name__)

Logged = dict[Path, dict[str, Series]]  # by run, then by signal

_STYLE: Any = {
    "text.parse_math": False,  # never read a name as TeX, whatever the user's matplotlibrc says
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.xmargin": 0.02,
    "font.size": 9,
}
_DOTS_UP_TO = 30  # a line with at most this many points gets a dot at each point
_NEEDED = (POLICY, "episode", "step")  # columns that every trace has
_UNDRAWN = re.compile(
    rf"{'|'.join([*_NEEDED, SCENARIO, AGENT, OWN_SIDE])}|terminated|truncated|action_mask_\d+|"
)
_MOST_OF_A_SERIES = 8  # by default, only this many columns of a numbered series such as obs_N are drawn


def as_image(make_figure: Callable[[], Figure], kind: str) -> bytes:
    """Calls `make_figure` with this module's style applied, and returns the image. `kind` is png or svg."""
    image = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        make_figure().savefig(image, format=kind, dpi=130, bbox_inches="tight")
    return image.getvalue()


def draw(groups: Sequence[Group], signals: Sequence[str], by: str, smoothing: float) -> Figure:
    """Draws a panel for each signal. The default signal is the return, or else the first logged signal."""
    logged = {run.path: read_episodes(run) for group in groups for run in group.runs}
    if not (names := _names(logged)) or not set(signals) <= set(names):
        for run in (run for group in groups for run in group.runs):
            logged[run.path] |= read_signals(run)
    signals = _chosen(signals, _names(logged))

    figure, panels = _panels(len(signals), height=1 + 2.2 * len(signals), gap=0.1)
    styles = itertools.cycle(itertools.product(["-", "--", ":"], range(10)))
    handles = []
    for group, (dashes, number) in zip(groups, styles, strict=False):
        style: dict[str, Any] = {"color": f"C{number}", "linestyle": dashes}
        counts = []
        for panel, signal in zip(panels, signals, strict=True):
            if lines := _lines(group, logged, signal, by):
                counts.append(len(lines))
                # Episodes that were cut off give only partial returns, so no mean or interval is drawn.
                if _is_cut(signal):
                    for line in lines:
                        panel.plot(*line, marker="x", linewidth=0.6, **style)
                elif _draw_seeds(panel, smoothed(lines, smoothing), style):
                    log.info(
                        "%s, %s: thin lines are seeds that continue beyond the others.", group.name, signal
                    )
        if len(group.runs) == 1:
            log.info("%s: one seed gives no interval.", group.name)
        handles.append(Line2D([], [], label=_label(group, counts), **style))

    for panel, signal in zip(panels, signals, strict=True):
        panel.set_ylabel(signal + "\n(episodes cut off)" * _is_cut(signal))
    panels[-1].set_xlim(left=0)
    panels[-1].set_xlabel("steps" if by == "step" else "seconds")
    if by == "step":
        panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    if any(len(group.runs) > 1 for group in groups):
        caption = f"Interquartile mean over seeds, with a {CONFIDENCE:.0%} confidence interval"
        panels[0].set_title(caption, loc="left", fontsize="medium", color="0.35")
    _add_legend(figure, handles)
    return figure


def _panels(count: int, height: float, gap: float) -> tuple[Figure, Any]:
    """Makes a figure of vertically stacked panels. The figure has no margins, since `as_image` adds them."""
    figure = Figure(figsize=(5.8, height))
    figure.subplots_adjust(left=0, right=1, top=1, bottom=0.5 / height, hspace=gap)
    return figure, figure.subplots(count, sharex=True, squeeze=False)[:, 0]


def _is_cut(signal: str) -> bool:
    return signal.startswith(f"{CUT_PHASE}/")


def _names(logged: Logged) -> list[str]:
    return list(dict.fromkeys(name for series in logged.values() for name in series))


def _chosen(signals: Sequence[str], names: list[str]) -> list[str]:
    if not names:
        raise PresetError("These runs have logged nothing yet.")
    default = next((name for name in (RETURN, TEST_RETURN, CUT_RETURN) if name in names), names[0])
    chosen = []
    for signal in signals or [default]:
        # Evaluations whose episodes were cut off are drawn in a separate panel.
        cut = f"{CUT_PHASE}/{signal.removeprefix('test/')}" if signal.startswith("test/") else signal
        if not (found := [name for name in (signal, cut) if name in names]):
            raise PresetError(
                f"No run has logged {signal!r}{suggest(signal, names)} They have: {', '.join(names)}."
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def _lines(group: Group, logged: Logged, signal: str, by: str) -> list[Line]:
    having = [thinned(logged[run.path][signal]) for run in group.runs if signal in logged[run.path]]
    lacking = [run.name for run in group.runs if signal not in logged[run.path]]
    if lacking and not _is_cut(signal):
        log.warning("There is no %s in %s.", signal, ", ".join(lacking) if having else group.name)
    return [Line(getattr(series, by), series.value) for series in having]


def _draw_seeds(panel: Axes, lines: list[Line], style: dict[str, Any]) -> bool:
    """Draws the mean curve of a group's seeds, over the range that all the seeds cover.

    Any part of a seed's curve outside that range is drawn as a thin line. Returns whether there was one.
    """
    rests = lines
    if curve := across_seeds(lines):
        x, (value, low, high) = curve
        panel.plot(x, value, marker="." if len(x) <= _DOTS_UP_TO else "", markersize=7, **style)
        if low is not None and high is not None:
            band = {"color": style["color"], "alpha": 0.2}
            if len(x) > 1:
                panel.fill_between(x, low, high, linewidth=0, **band)
            else:
                panel.vlines(x, low, high, linewidth=6, **band)
        rests = [rest for line in lines for rest in beyond(line, x[0], x[-1])]
    for rest in rests:
        panel.plot(*rest, marker="." if len(rest.x) == 1 else "", linewidth=0.6, alpha=0.7, **style)
    return bool(rests)


def _label(group: Group, counts: list[int]) -> str:
    fewest, most = min(counts, default=0), max(counts, default=0)
    if fewest != most:
        seeds = f"{fewest} to {most} seeds"
    else:
        seeds = {0: "no data", 1: "1 seed, no interval"}.get(most, f"{most} seeds")
    statuses = Counter(run.summary.status for run in group.runs if run.summary.status != "finished")
    remarks = [status if len(group.runs) == 1 else f"{count} {status}" for status, count in statuses.items()]
    return f"{group.name} ({', '.join([seeds, *remarks])})"


def _add_legend(figure: Figure, handles: list[Line2D]) -> None:
    """Adds the legend below the panels, so that the legend hides no data."""
    labels = [str(handle.get_label()) for handle in handles]
    columns = max(1, 90 // (max(map(len, labels)) + 8))
    figure.legend(handles, labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, frameon=False)


def draw_trace(path: Path, episode: str | None, columns: Sequence[str]) -> Figure:
    """Draws one episode of a trace. `episode` is a scenario's name or a number, and defaults to the first."""
    sheet = Spreadsheet(path, lambda name: name in _NEEDED or is_reserved(name))
    if lacking := [name for name in _NEEDED if name not in sheet.names]:
        raise PresetError(
            f"{path} is not a trace, since it has no column {lacking[0]}. `evaluate --trace` writes one. "
            "For a run's learning curves, give its folder."
        )
    if not len(sheet.rows):
        raise PresetError(f"{path} has no rows below its header.")
    title = _keep_episode(sheet, episode)
    drawn, step = _chosen_columns(sheet, columns), sheet.names.index("step")
    numbers = sheet.numbers([step, *drawn], None, "Save it with points before decimals.")
    if len(unread := np.flatnonzero(np.isnan(numbers[step]))):
        raise sheet.refusal(unread[0], step, "the step's number")
    # Draw a line for each policy. If the trace has several agents, draw a line for each agent of each policy.
    texts = [sheet.literal_texts(sheet.names.index(name)) for name in (POLICY, AGENT) if name in sheet.names]
    policies = np.array([", ".join(row) for row in zip(*texts, strict=True)])

    figure, panels = _panels(len(drawn), height=0.6 + 1.2 * len(drawn), gap=0.4)
    handles = []
    for number, policy in enumerate(dict.fromkeys(policies.tolist())):
        rows = np.flatnonzero(policies == policy)
        rows = rows[np.argsort(numbers[step][rows], kind="stable")]
        # The first policy is the one being evaluated, so it is drawn thicker and on top.
        style: dict[str, Any] = {
            "color": f"C{number}",
            "linewidth": 1 if number else 1.8,
            "zorder": 2 + (not number),
        }
        for panel, column in zip(panels, drawn, strict=True):
            values = numbers[column][rows]
            is_action = re.fullmatch(r"action(_\d+(_\(.*)?)?", sheet.names[column])
            marker = "." if len(rows) == 1 or np.isnan(values).any() else ""
            drawstyle = "steps-post" if is_action else "default"
            panel.plot(numbers[step][rows], values, drawstyle=drawstyle, marker=marker, **style)
        handles.append(Line2D([], [], label=printable(policy), **style))
    for panel, column in zip(panels, drawn, strict=True):
        panel.set_title(printable(sheet.header[column].strip()), loc="left", fontsize="medium", pad=3)
    panels[0].set_title(printable(title), loc="right", fontsize="medium", color="0.35", pad=3)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(figure, handles)
    return figure


def _keep_episode(sheet: Spreadsheet, wanted: str | None) -> str:
    """Removes all but the wanted episode from `sheet`, and returns a title for that episode."""
    numbers = sheet.literal_texts(sheet.names.index("episode"))
    has_names = SCENARIO in sheet.names
    names = sheet.literal_texts(sheet.names.index(SCENARIO)) if has_names else numbers
    if wanted is None:
        row = 0
    elif wanted in names or wanted in numbers:
        row = names.index(wanted) if wanted in names else numbers.index(wanted)
    else:
        known = list(dict.fromkeys(names))
        raise PresetError(
            f"{sheet.path} has no episode {wanted!r}{suggest(wanted, known)} It has {', '.join(known):.300}."
        )
    sheet.keep([number == numbers[row] for number in numbers])
    return f"episode {numbers[row]}" + f", scenario {names[row]}" * has_names


def _chosen_columns(sheet: Spreadsheet, wanted: Sequence[str]) -> list[int]:
    """Returns the indices of the columns to draw. The name `obs_0` also selects `obs_0 (price)`."""
    drawable = {name: column for column, name in enumerate(sheet.names) if not _UNDRAWN.fullmatch(name)}
    known = {name.partition("_(")[0]: column for name, column in drawable.items()} | drawable
    titles = [sheet.header[column].strip() for column in drawable.values()]
    for name in wanted:
        if plain_name(name) not in known:
            raise PresetError(
                f"{sheet.path} has no column {name!r}{suggest(name, titles)} It has {', '.join(titles):.300}."
            )
    if wanted:
        return list(dict.fromkeys(known[plain_name(name)] for name in wanted))
    if not drawable:
        raise PresetError(f"{sheet.path} has no column to draw.")
    indices = {name: re.match(r"(?:obs|action|measurement)_(\d+)", name) for name in drawable}
    shown = [
        drawable[name] for name, index in indices.items() if not index or int(index[1]) < _MOST_OF_A_SERIES
    ]
    if len(shown) < len(drawable):
        log.info("%d more columns are not drawn. Choose with --signal.", len(drawable) - len(shown))
    return shown
