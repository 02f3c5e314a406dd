"""Holding a preset's results over several seeds against its `expect`."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coachlite.errors import PresetError
from coachlite.experiments.pool import Slots
from coachlite.experiments.scores import final_evaluation, require_return
from coachlite.experiments.seeds import train_seeds
from coachlite.loading.load import load_preset
from coachlite.runs.folder import RunFolder


@dataclass(frozen=True)
class Result:
    preset: str
    seeds: list[int]
    returns: list[float | None]  # each seed's final evaluation, or None if it failed or was cut
    median_return: float | None
    min_return: float | None
    passed: bool
    steps: int  # this and the time are medians over the seeds
    seconds: float
    run_dir: str
    cut_seeds: list[int]


def benchmark(
    presets: Sequence[str], overrides: Mapping[str, Any], seeds: Sequence[int], slots: Slots
) -> Iterator[Result]:
    if "seed" in overrides:
        raise PresetError("--set: one seed cannot be set for a benchmark. Name them with --seeds.")
    # All are validated before the first one trains.
    checked = [(preset, load_preset(preset, overrides=overrides)) for preset in presets]
    for preset, parameters in checked:
        require_return(preset, parameters)
    for _, parameters in checked:
        folder, returns, steps, seconds = RunFolder.new(parameters.name).path, dict.fromkeys(seeds), [], []
        cut_seeds = []
        for outcome in list(train_seeds(parameters.to_preset(), {}, seeds, folder, slots)):
            if evaluation := outcome.summary and final_evaluation(outcome.summary):
                returns[outcome.seed] = evaluation.score
                if evaluation.cut_episodes:
                    cut_seeds.append(outcome.seed)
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
            sorted(cut_seeds),
        )
