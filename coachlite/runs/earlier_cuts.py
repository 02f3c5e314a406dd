"""Finding the cut episodes of a run from a release that cut them at 10,000 steps and did not record it."""

import contextlib
import dataclasses
import re
from collections import Counter
from pathlib import Path

from coachlite.config.sections import SHORT_CAP
from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError
from coachlite.runs.results import Evaluation

# A row of metrics.csv whose episode had 10,000 steps or more: its step, phase and length.
_LONG_EPISODE = re.compile(rb"^(\d+),[^,]*,(\w+),[^,]*,(\d{5,})\r?$", re.MULTILINE)


def is_from_before_cuts_were_counted(evaluation: Evaluation | None) -> bool:
    return evaluation is not None and evaluation.distinct_episodes is None


def with_earlier_cuts(evaluation: Evaluation | None, run_dir: Path) -> Evaluation | None:
    if not (evaluation and is_from_before_cuts_were_counted(evaluation)):
        return evaluation
    if round((evaluation.mean_length or 0) * evaluation.episodes) < SHORT_CAP:
        return evaluation
    return dataclasses.replace(evaluation, cut_episodes=earlier_cuts(run_dir)[evaluation.step])


def earlier_cuts(run_dir: Path) -> Counter[int]:
    """How many episodes were cut, by the evaluation's step."""
    with contextlib.suppress(OSError, PresetError):
        rows = _LONG_EPISODE.findall((run_dir / "metrics.csv").read_bytes())
        tested = [(int(step), int(length)) for step, phase, length in rows if phase == b"test"]
        uncapped = {step for step, length in tested if length > SHORT_CAP}
        cuts = Counter(step for step, _ in tested if step not in uncapped)
        # Training has no cap, so an episode of just that length met the environment's own limit.
        if cuts and not any(phase != b"test" and int(length) == SHORT_CAP for _, phase, length in rows):
            preset = read_document(run_dir / "preset.yaml")
            had_cap = preset.value("schedule.evaluation_step_limit") in (None, SHORT_CAP)
            if had_cap and not preset.value("env.max_episode_steps"):
                return cuts
    return Counter()
