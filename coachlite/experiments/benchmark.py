"""Holding a preset's results over several seeds against its `expect`."""

import logging
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coachlite.errors import PresetError
from coachlite.experiments.run import run
from coachlite.experiments.seeds import train_seeds
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Evaluation, Summary
from coachlite.tuning.load import load_preset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    preset: str
    seeds: list[int]
    returns: list[float | None]  # each seed's final evaluation, or None if it failed
    median_return: float | None
    min_return: float | None
    passed: bool
    steps: int  # this and the time are medians over the seeds
    seconds: float
    run_dir: str


def _score(summary: Summary) -> Evaluation | None:
    if summary.stop_reason != "stop_at_return":
        return summary.last_evaluation
    # That evaluation is the last because it was high, so it flatters the policy.
    parameters = load_preset(None, run_dir=summary.run_dir, evaluate=True)
    return run(parameters, num_episodes=parameters.schedule.evaluation_episodes)


def benchmark(
    presets: Sequence[str], overrides: Mapping[str, Any], seeds: Sequence[int], jobs: int
) -> Iterator[Result]:
    if jobs > 1:
        overrides = {"compute.threads": 1, **overrides}
    # All are validated before the first one trains.
    checked = [(preset, load_preset(preset, overrides=overrides)) for preset in presets]
    for preset, parameters in checked:
        if not parameters.schedule.evaluation_episodes:
            raise PresetError(
                f"{preset}: schedule.evaluation_episodes is 0, so there would be no return to report."
            )
    for preset, parameters in checked:
        folder, returns, steps, seconds = RunFolder.new(parameters.name).path, dict.fromkeys(seeds), [], []
        for outcome in train_seeds(preset, overrides, seeds, folder, jobs):
            evaluation = outcome.summary and _score(outcome.summary)
            log.info("%s, seed %d: %s", parameters.name, outcome.seed, evaluation or "failed")
            if evaluation:
                returns[outcome.seed] = evaluation.mean_return
                steps.append(evaluation.step)
                seconds.append(outcome.seconds)
        scores = [score for score in returns.values() if score is not None]
        median, expected = statistics.median(scores) if scores else None, parameters.expect.min_return
        passed = median is not None and len(scores) == len(seeds) and (expected is None or median >= expected)
        typical_steps, typical_seconds = (statistics.median_low(values or [0]) for values in (steps, seconds))
        yield Result(
            parameters.name,
            list(seeds),
            list(returns.values()),
            median,
            expected,
            passed,
            int(typical_steps),
            round(typical_seconds, 1),
            str(folder),
        )
