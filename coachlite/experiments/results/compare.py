"""Compares groups of seeds by final score, by steps and time to reach a score, and by their settings."""

import logging
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import yaml
from rich import box
from rich.console import Console
from rich.table import Column, Table

from coachlite.experiments.results.curves import CONFIDENCE, TEST_RETURN, interquartile_mean, read_episodes
from coachlite.experiments.results.groups import (
    Group,
    Run,
    Settings,
    compared_settings,
    differing,
    last_kpis,
    printable,
)

log = logging.getLogger(__name__)

ONE_SEED = "one seed gives no interval."
_NOTHING = "-"


@dataclass(frozen=True)
class RunResult:
    name: str
    status: str
    stop_reason: str | None
    steps: int
    seconds: float
    # `mean_return`, `kpis` and `cut_episodes` come from the run's last evaluation.
    mean_return: float | None
    steps_to_score: int | None
    seconds_to_score: float | None
    kpis: dict[str, float]
    # The number of evaluation episodes that were cut off before their end. If there are any, the run is left
    # out of its group's return and KPIs.
    cut_episodes: int


@dataclass(frozen=True)
class GroupResult:
    name: str
    path: str
    seeds: int
    # The number of seeds in the interquartile mean `iqm`. A seed counts only if it finished and none of its
    # evaluation episodes was cut off.
    scored: int
    iqm: float | None
    low: float | None
    high: float | None
    reached: int | None
    # `steps_to_score` and `seconds_to_score` are medians over all the seeds.
    steps_to_score: float | None
    seconds_to_score: float | None
    settings: dict[str, Any]  # only the settings that differ between the groups
    notes: list[str]
    runs: list[RunResult]
    kpis: dict[str, dict[str, float | None]]  # each KPI's `iqm`, `low` and `high`


@dataclass(frozen=True)
class Comparison:
    score: float | None
    groups: list[GroupResult]


def compare(groups: Sequence[Group], score: float | None) -> Comparison:
    """Compares the groups' final returns, and the steps and seconds that they took to reach `score`.

    `score` defaults to `expect.min_return`, if all the presets that set it have the same value.
    """
    settings = [[compared_settings(run) for run in group.runs] for group in groups]
    of_all_runs = [each for of_group in settings for each in of_group]
    if score is None:
        expected = [each.get("expect.min_return") for each in of_all_runs]
        numbers = {value for value in expected if isinstance(value, int | float)}
        score = numbers.pop() if len(numbers) == 1 else None
    keys = differing(of_all_runs)
    kpis = last_kpis([run for group in groups for run in group.runs])
    results = [_of_group(*pair, keys, score, kpis) for pair in zip(groups, settings, strict=True)]
    opponents = [_opponent_of(group) for group in groups]
    for result, opponent in zip(results, opponents, strict=True):
        if len(set(opponents)) > 1:
            result.notes.append(
                f"{result.name}: its return is against {opponent or 'no opponent'}, but other groups differ."
            )
    return Comparison(score, results)


def _opponent_of(group: Group) -> str | None:
    return next((last.opponent for run in group.runs if (last := run.summary.last_evaluation)), None)


def _of_run(run: Run, score: float | None, kpis: dict[str, float]) -> RunResult:
    summary, last = run.summary, run.summary.last_evaluation
    steps, seconds = None, None
    evaluations = score is not None and read_episodes(run).get(TEST_RETURN)
    if evaluations and len(hits := np.flatnonzero(evaluations.value >= score)):
        steps, seconds = int(evaluations.step[hits[0]]), float(evaluations.time[hits[0]])
    elif summary.last_reaches(score):
        log.warning("%s reached the score but is not counted: metrics.csv lacks that evaluation.", run.name)
    return RunResult(
        run.name,
        summary.status,
        summary.stop_reason,
        summary.steps,
        summary.wall_time,
        run.last_return,
        steps,
        seconds,
        kpis,
        last.cut_episodes if last else 0,
    )


def _over_seeds(values: list[float]) -> dict[str, Any]:
    estimate = interquartile_mean(np.array(values)) if values else (None, None, None)
    figures = (None if value is None else float(value) for value in estimate)
    return dict(zip(("iqm", "low", "high"), figures, strict=True))


def _of_group(
    group: Group,
    settings: list[Settings],
    keys: list[str],
    score: float | None,
    kpis_by_run: dict[Path, dict[str, float]],
) -> GroupResult:
    runs = [_of_run(run, score, kpis_by_run[run.path]) for run in group.runs]
    whole = [run for run in runs if run.status == "finished" and not run.cut_episodes]
    returns = [run.mean_return for run in whole if run.mean_return is not None]
    kpis: dict[str, list[float]] = {}
    for run in whole:
        for name, mean in run.kpis.items():
            kpis.setdefault(name, []).append(mean)
    mixed = differing(settings)
    shared = {key: value for each in settings for key, value in each.items()}
    shared |= {key: [each.get(key) for each in settings] for key in mixed}

    notes = [note for run in runs if (note := _why_unscored(run))]
    if len(returns) == 1:
        notes.append(f"{group.name}: {ONE_SEED}")
    if mixed:
        notes.append(f"{group.name}: its seeds differ in {', '.join(mixed)}.")
    if (
        score is not None
        and shared.get("schedule.evaluate_every") == 0
        and any(run.steps_to_score for run in runs)
    ):
        notes.append(f"{group.name}: evaluated only at the end, so it may have reached {score:g} sooner.")
    if any(run.stop_reason == "stop_at_return" for run in runs):
        notes.append(
            f"{group.name}: stop_at_return ends a run on a high evaluation, so its return is optimistic."
        )
    return GroupResult(
        name=group.name,
        path=str(group.path),
        seeds=len(runs),
        scored=len(returns),
        **_over_seeds(returns),
        reached=None if score is None else sum(run.steps_to_score is not None for run in runs),
        steps_to_score=_median_cost(run.steps_to_score for run in runs),
        seconds_to_score=_median_cost(run.seconds_to_score for run in runs),
        settings={key: shared[key] for key in keys if key in shared},
        notes=notes,
        runs=runs,
        kpis={name: _over_seeds(means) for name, means in kpis.items()},
    )


def _median_cost(costs: Iterable[float | None]) -> float | None:
    """Returns the seeds' median steps or seconds to reach the score, or None unless most seeds reached it."""
    median = statistics.median(math.inf if cost is None else cost for cost in costs)
    return median if math.isfinite(median) else None


def _why_unscored(run: RunResult) -> str | None:
    if run.status == "finished" and run.mean_return is None:
        return f"{run.name}: finished without an evaluation, so it has no return."
    if run.status == "finished" and not run.cut_episodes:
        return None
    reason = f" ({run.stop_reason})" if run.stop_reason else ""
    latest = "" if run.mean_return is None else f", last evaluation {run.mean_return:.5g}"
    if run.cut_episodes:
        latest += f" with {run.cut_episodes:,} of its episodes cut off before the end"
    saved = f"saved at step {run.steps:,}" if run.steps else "nothing saved"
    return f"{run.name}: {run.status}{reason}, {saved}{latest}; left out of the return."


def print_comparison(comparison: Comparison, out: TextIO) -> None:
    width = None if out.isatty() else 10_000  # do not wrap rows in a file or a pipe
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
        # The table is transposed if that makes it narrower.
        console.line()
        console.print(_table(grid if len(groups) > max(len(keys), 4) else list(zip(*grid, strict=True))))

    if notes := _notes(groups):
        console.line()
        console.print(*map(printable, notes), sep="\n", soft_wrap=True)


def _notes(groups: Sequence[GroupResult]) -> list[str]:
    """Returns the notes of all the groups.

    If more than three groups have the note `ONE_SEED`, as a study's trials do, those notes are merged.
    """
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
