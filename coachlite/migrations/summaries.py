"""Earlier releases cut evaluation episodes short at 10,000 steps, and did not record when they did.

This module works out which evaluations were affected.
"""

import contextlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError
from coachlite.migrations.presets import EARLIER_STEP_LIMIT

# Matches a row of metrics.csv for an episode of 10,000 steps or more. The groups are step, phase and length.
_LONG_EPISODE = re.compile(rb"^(\d+),[^,]*,(\w+),[^,]*,(\d{5,})\r?$", re.MULTILINE)


def upgrade_summary(summary: dict[str, Any], run_dir: Path) -> dict[str, Any]:
    for name in ("last_evaluation", "best_evaluation"):
        upgrade_evaluation(summary.get(name), run_dir)
    return summary


def upgrade_evaluation(evaluation: dict[str, Any] | None, run_dir: Path) -> None:
    if evaluation and _counts_no_cuts(evaluation):
        steps_played = round((evaluation["mean_length"] or 0) * evaluation["episodes"])
        if steps_played >= EARLIER_STEP_LIMIT:
            evaluation["cut_episodes"] = _cuts_by_step(run_dir)[evaluation["step"]]


def steps_with_unmarked_cuts(run_dir: Path) -> list[int]:
    """Returns the training steps at which an evaluation cut an episode short without recording it.

    metrics.csv logs those evaluations with the phase `test` instead of `test_cut`.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if _counts_no_cuts(json.loads((run_dir / "summary.json").read_bytes())["last_evaluation"]):
            return list(_cuts_by_step(run_dir))
    return []


def is_trial_score_cut(run_dir: Path) -> bool:
    """Returns whether the last evaluation of a tuning trial cut an episode short.

    Earlier releases gave such a trial a score anyway.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        summary = upgrade_summary(json.loads((run_dir / "summary.json").read_bytes()), run_dir)
        return bool(summary["last_evaluation"]["cut_episodes"])
    return False


def _counts_no_cuts(evaluation: dict[str, Any]) -> bool:
    """Returns whether the evaluation was written by a release that did not yet count `cut_episodes`.

    This checks for `distinct_episodes`, which was added in the same release as `cut_episodes`.
    """
    return evaluation.get("distinct_episodes") is None


def _cuts_by_step(run_dir: Path) -> Counter[int]:
    """Returns {an evaluation's step: the number of its episodes that were cut short}.

    The counts are inferred from the episode lengths in metrics.csv.
    """
    with contextlib.suppress(OSError, PresetError):
        rows = _LONG_EPISODE.findall((run_dir / "metrics.csv").read_bytes())
        tested = [(int(step), int(length)) for step, phase, length in rows if phase == b"test"]
        uncapped = {step for step, length in tested if length > EARLIER_STEP_LIMIT}
        cuts = Counter(step for step, _ in tested if step not in uncapped)
        # coachlite never cut training episodes short. So if one lasted exactly `EARLIER_STEP_LIMIT` steps,
        # that is the environment's own time limit.
        is_own_limit = any(
            phase != b"test" and int(length) == EARLIER_STEP_LIMIT for _, phase, length in rows
        )
        if cuts and not is_own_limit:
            preset = read_document(run_dir / "preset.yaml")
            had_limit = preset.value("schedule.evaluation_step_limit") in (None, EARLIER_STEP_LIMIT)
            if had_limit and not preset.value("env.max_episode_steps"):
                return cuts
    return Counter()
