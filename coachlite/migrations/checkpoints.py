"""Upgrading the two files of a checkpoint, one format at a time, as they are read.

A step is a function that changes the state in place. It works on plain data and imports nothing from
above this package, so that it stays right when the classes change.
"""

from pathlib import Path
from typing import Any

State = dict[str, Any]

FORMAT = 3


def upgrade_policy(policy: State, stored_format: int, run_dir: Path) -> State:
    if stored_format < 3:
        from coachlite.migrations import format_1, format_2_keys, format_2_policy

        if "description" not in policy:  # format 2 also stored copies of policies that had format 1
            policy["description"] = format_1.describe(policy, run_dir)
        format_2_keys.complete_policy(policy, run_dir)
        format_2_policy.upgrade(policy)
    return policy


def upgrade_training(training: State, stored_format: int, run_dir: Path) -> State:
    if stored_format < 3:
        from coachlite.migrations import (
            format_1,
            format_2_environments,
            format_2_evaluation,
            format_2_keys,
            format_2_kpis,
            format_2_training,
        )

        if stored_format < 2:
            format_1.upgrade_training(training)
        format_2_keys.complete_training(training, run_dir)
        format_2_kpis.upgrade(training)
        format_2_environments.upgrade(training)
        format_2_evaluation.upgrade(training)
        format_2_training.upgrade(training)
    return training
