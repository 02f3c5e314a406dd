"""One episode of a trace as an image: a panel for each column, and a line for each policy."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from coachlite.datasets.csv_columns import is_reserved
from coachlite.datasets.trace import SCENARIO
from coachlite.errors import PresetError, suggest
from coachlite.experiments.results.groups import printable
from coachlite.experiments.results.plot import add_legend, as_image
from coachlite.runs.results import POLICY
from coachlite.runs.spreadsheet import Spreadsheet, plain_name

log = logging.getLogger(__name__)

_NEEDED = (POLICY, "episode", "step")
_UNDRAWN = re.compile(rf"{'|'.join(_NEEDED)}|{SCENARIO}|terminated|truncated|action_mask_\d+|")
_MOST_OF_A_SERIES = 8  # of the numbered columns, such as the observation's, unless they are asked for


def plot_trace(path: Path, episode: str | None, columns: Sequence[str], kind: str) -> bytes:
    return as_image(lambda: draw_trace(path, episode, columns), kind)


def draw_trace(path: Path, episode: str | None, columns: Sequence[str]) -> Figure:
    """`episode` is a scenario's name or an episode's number. By default it is the first."""
    sheet = Spreadsheet(path, lambda name: name in _NEEDED or is_reserved(name))
    if lacking := [name for name in _NEEDED if name not in sheet.names]:
        raise PresetError(
            f"{path} is no trace, since it has no column {lacking[0]}. `evaluate --trace` writes one. "
            "For a run's learning curves, give its folder."
        )
    if not len(sheet.rows):
        raise PresetError(f"{path} has no rows below its header.")
    title = _keep_episode(sheet, episode)
    drawn, step = _chosen(sheet, columns), sheet.names.index("step")
    numbers = sheet.numbers([step, *drawn], None, "Save it with points before decimals.")
    if len(unread := np.flatnonzero(np.isnan(numbers[step]))):
        raise sheet.refusal(unread[0], step, "the step's number")
    policies = np.array(sheet.literal_texts(sheet.names.index(POLICY)))

    height = 0.6 + 1.2 * len(drawn)
    figure = Figure(figsize=(5.8, height))
    figure.subplots_adjust(left=0, right=1, top=1, bottom=0.5 / height, hspace=0.4)  # saving adds the margins
    panels = figure.subplots(len(drawn), sharex=True, squeeze=False)[:, 0]
    handles = []
    for number, policy in enumerate(dict.fromkeys(policies.tolist())):
        rows = np.flatnonzero(policies == policy)
        rows = rows[np.argsort(numbers[step][rows], kind="stable")]
        # The first is the one that is judged, and lies on top.
        style: dict[str, Any] = {
            "color": f"C{number}",
            "linewidth": 1 if number else 1.8,
            "zorder": 2 + (not number),
        }
        for panel, column in zip(panels, drawn, strict=True):
            values = numbers[column][rows]
            is_held = re.fullmatch(r"action(_\d+(_\(.*)?)?", sheet.names[column])
            marker = "." if len(rows) == 1 or np.isnan(values).any() else ""
            drawstyle = "steps-post" if is_held else "default"
            panel.plot(numbers[step][rows], values, drawstyle=drawstyle, marker=marker, **style)
        handles.append(Line2D([], [], label=printable(policy), **style))
    for panel, column in zip(panels, drawn, strict=True):
        panel.set_title(printable(sheet.header[column].strip()), loc="left", fontsize="medium", pad=3)
    panels[0].set_title(printable(title), loc="right", fontsize="medium", color="0.35", pad=3)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, handles)
    return figure


def _keep_episode(sheet: Spreadsheet, wanted: str | None) -> str:
    """Leaves the other episodes out of `sheet`, and returns a title."""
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


def _chosen(sheet: Spreadsheet, wanted: Sequence[str]) -> list[int]:
    """`obs_0 (price)` may be asked for as `obs_0` too."""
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
