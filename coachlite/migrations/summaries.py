"""Finding which evaluations an earlier release cut off at 10,000 steps, since it did not record that."""

import contextlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError
from coachlite.migrations.presets import EARLIER_STEP_LIMIT

# A row of metrics.csv whose episode had 10,000 steps or more: its step, phase and length.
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
    """Returns the steps of the evaluations that were cut off, but that metrics.csv logs as plain `test`."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        if _counts_no_cuts(json.loads((run_dir / "summary.json").read_bytes())["last_evaluation"]):
            return list(_cuts_by_step(run_dir))
    return []


def is_trial_score_cut(run_dir: Path) -> bool:
    """Returns whether a trial's last evaluation was cut off. Earlier releases still scored such a trial."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        summary = upgrade_summary(json.loads((run_dir / "summary.json").read_bytes()), run_dir)
        return bool(summary["last_evaluation"]["cut_episodes"])
    return False


def _counts_no_cuts(evaluation: dict[str, Any]) -> bool:
    """Whether the evaluation predates `cut_episodes`. The same release added `distinct_episodes`."""
    return evaluation.get("distinct_episodes") is None


def _cuts_by_step(run_dir: Path) -> Counter[int]:
    """Counts the cut episodes of each evaluation, by its step, from the episode lengths in metrics.csv."""
    with contextlib.suppress(OSError, PresetError):
        rows = _LONG_EPISODE.findall((run_dir / "metrics.csv").read_bytes())
        tested = [(int(step), int(length)) for step, phase, length in rows if phase == b"test"]
        uncapped = {step for step, length in tested if length > EARLIER_STEP_LIMIT}
        cuts = Counter(step for step, _ in tested if step not in uncapped)
        # Training episodes were never cut, so one of exactly that length shows the environment's own limit.
        is_own_limit = any(
            phase != b"test" and int(length) == EARLIER_STEP_LIMIT for _, phase, length in rows
        )
        if cuts and not is_own_limit:
            preset = read_document(run_dir / "preset.yaml")
            had_limit = preset.value("schedule.evaluation_step_limit") in (None, EARLIER_STEP_LIMIT)
            if had_limit and not preset.value("env.max_episode_steps"):
                return cuts
    return Counter()
