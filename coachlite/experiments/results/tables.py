"""A comparison as tables for the terminal."""

import math
from collections.abc import Sequence
from typing import Any, TextIO

import yaml
from rich import box
from rich.console import Console
from rich.table import Column, Table

from coachlite.experiments.results.compare import ONE_SEED, Comparison, GroupResult
from coachlite.experiments.results.estimates import CONFIDENCE
from coachlite.experiments.results.groups import printable

_NOTHING = "-"


def print_comparison(comparison: Comparison, out: TextIO) -> None:
    width = None if out.isatty() else 10_000  # a file or a pipe gets each row on one line
    console = Console(file=out, width=width, markup=False, emoji=False, highlight=False)
    groups = comparison.groups

    header = ["Group", "Finished", "Return (IQM)", f"{CONFIDENCE:.0%} interval"]
    rows = [_scores(group) for group in groups]
    if comparison.score is not None:
        header += [f"Reached {comparison.score:g}", "Median steps", "Median seconds"]
        rows = [row + _costs(group) for row, group in zip(rows, groups, strict=True)]
    console.print(_table([header, *rows], justify="right"))

    if kpis := [_kpi(group, name) for group in groups for name in group.kpis]:
        console.line()
        kpis.sort(key=lambda row: row[0])
        console.print(_table([["KPI", "Group", "IQM", f"{CONFIDENCE:.0%} interval"], *kpis], justify="right"))

    if keys := list(dict.fromkeys(key for group in groups for key in group.settings)):
        grid = [["Setting", *keys]]
        grid += [[group.name, *(_setting(group, key) for key in keys)] for group in groups]
        # The longer side runs down the page.
        console.line()
        console.print(_table(grid if len(groups) > max(len(keys), 4) else list(zip(*grid, strict=True))))

    if notes := _notes(groups):
        console.line()
        console.print(*map(printable, notes), sep="\n", soft_wrap=True)


def _notes(groups: Sequence[GroupResult]) -> list[str]:
    """Among a study's trials, a line for each single seed would bury the failures."""
    notes = [note for group in groups for note in group.notes]
    others = [note for note in notes if not note.endswith(ONE_SEED)]
    singles = len(notes) - len(others)
    return notes if singles <= 3 else [*others, f"{singles} groups: {ONE_SEED}"]


def _scores(group: GroupResult) -> list[str]:
    finished = sum(run.status == "finished" for run in group.runs)
    score, interval = _estimate(group.iqm, group.low, group.high)
    if cut := sum(run.status == "finished" and run.cut_episodes > 0 for run in group.runs):
        score = "cut" if group.iqm is None else f"{score} (without {cut} cut)"
    return [group.name, f"{finished} of {group.seeds}", score, interval]


def _kpi(group: GroupResult, name: str) -> list[str]:
    return [name, group.name, *_estimate(**group.kpis[name])]


def _estimate(iqm: float | None, low: float | None, high: float | None) -> list[str]:
    return [_number(iqm), "none" if low is None else f"{_number(low)} to {_number(high)}"]


def _costs(group: GroupResult) -> list[str]:
    steps = _NOTHING if group.steps_to_score is None else f"{group.steps_to_score:,.0f}"
    return [f"{group.reached} of {group.seeds}", steps, _number(group.seconds_to_score)]


def _number(value: float | None) -> str:
    if value is None:
        return _NOTHING
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _setting(group: GroupResult, key: str) -> str:
    value = group.settings.get(key, _NOTHING)
    if isinstance(value, str):
        return value
    as_list = yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf
    )
    return as_list.strip()[1:-1]


def _table(rows: Sequence[Sequence[str]], justify: Any = "left") -> Table:
    header, *body = [list(map(printable, row)) for row in rows]
    columns = [
        Column(title, justify=justify if index else "left", overflow="fold")
        for index, title in enumerate(header)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in body:
        table.add_row(*row)
    return table
