"""Groups side by side: final scores, the cost of reaching a score, and the settings that differ."""

import logging
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.experiments.results.estimates import interquartile_mean
from coachlite.experiments.results.groups import Group, Run, last_kpis
from coachlite.experiments.results.logs import TEST_RETURN, read_episodes
from coachlite.experiments.results.settings import compared_settings, differing

log = logging.getLogger(__name__)

ONE_SEED = "one seed gives no interval."


@dataclass(frozen=True)
class RunResult:
    name: str
    status: str
    stop_reason: str | None
    steps: int
    seconds: float
    mean_return: float | None  # of its last evaluation
    steps_to_score: int | None
    seconds_to_score: float | None
    kpis: dict[str, float]  # of that evaluation too
    cut_episodes: int  # of that evaluation. With any, the run is left out of its group's figures


@dataclass(frozen=True)
class GroupResult:
    name: str
    path: str
    seeds: int
    scored: int  # the seeds in `iqm`: those that finished, with an evaluation that was not cut
    iqm: float | None
    low: float | None
    high: float | None
    reached: int | None
    steps_to_score: float | None  # this and the time are medians over all seeds
    seconds_to_score: float | None
    settings: dict[str, Any]  # those that differ between the groups
    notes: list[str]
    runs: list[RunResult]
    kpis: dict[str, dict[str, float | None]]  # `iqm`, `low` and `high` of each, as for the return


@dataclass(frozen=True)
class Comparison:
    score: float | None
    groups: list[GroupResult]


def compare(groups: Sequence[Group], score: float | None) -> Comparison:
    """Without `score`, the one to reach is the `expect.min_return` that the presets agree on, if any."""
    settings = [[compared_settings(run) for run in group.runs] for group in groups]
    everyones = [each for of_group in settings for each in of_group]
    if score is None:
        expected = [each.get("expect.min_return") for each in everyones]
        numbers = {value for value in expected if isinstance(value, int | float)}
        score = numbers.pop() if len(numbers) == 1 else None
    keys = differing(everyones)
    kpis = last_kpis([run for group in groups for run in group.runs])
    results = [_of_group(*pair, keys, score, kpis) for pair in zip(groups, settings, strict=True)]
    opponents = [_opponent_of(group) for group in groups]
    for result, opponent in zip(results, opponents, strict=True):
        if len(set(opponents)) > 1:
            result.notes.append(
                f"{result.name}: its return is against {opponent or 'no opponent'}, unlike some others'."
            )
    return Comparison(score, results)


def _opponent_of(group: Group) -> str | None:
    return next((last.opponent for run in group.runs if (last := run.summary.last_evaluation)), None)


def _of_run(run: Run, score: float | None, kpis: dict[str, float]) -> RunResult:
    summary, steps, seconds = run.summary, None, None
    evaluations = score is not None and read_episodes(run).get(TEST_RETURN)
    if evaluations and len(hits := np.flatnonzero(evaluations.value >= score)):
        steps, seconds = int(evaluations.step[hits[0]]), float(evaluations.time[hits[0]])
    elif summary.last_reaches(score):
        log.warning("%s reached the score but is not counted: metrics.csv lacks that evaluation.", run.name)
    last = summary.last_evaluation.mean_return if summary.last_evaluation else None
    mean_return = last if last is not None and math.isfinite(last) else None
    return RunResult(
        run.name,
        summary.status,
        summary.stop_reason,
        summary.steps,
        summary.wall_time,
        mean_return,
        steps,
        seconds,
        kpis,
        summary.last_evaluation.cut_episodes if summary.last_evaluation else 0,
    )


def _over_seeds(values: list[float]) -> dict[str, Any]:
    estimate = interquartile_mean(np.array(values)) if values else (None, None, None)
    figures = (None if value is None else float(value) for value in estimate)
    return dict(zip(("iqm", "low", "high"), figures, strict=True))


def _of_group(
    group: Group,
    settings: list[dict[str, Any]],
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
            f"{group.name}: stop_at_return ends a run on a high evaluation, which flatters its return."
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
    """A seed that never got there counts as slower than all that did, so over half must have."""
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
