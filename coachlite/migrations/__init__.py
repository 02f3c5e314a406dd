"""Upgrades data that earlier releases stored, as it is read. No other package knows the older formats.

A checkpoint is upgraded one format at a time. Each upgrade changes plain data in place and uses none of the
trainer's classes, so it stays correct when those classes change. The upgrades are imported only for an older
checkpoint, so that `load_policy` starts quickly.
"""

from pathlib import Path
from typing import Any

State = dict[str, Any]

FORMAT = 3


def upgrade_policy(policy: State, stored_format: int, run_dir: Path) -> State:
    if stored_format < 3:
        from coachlite.migrations import format_1, format_2

        # Check for the key and not the format, because a format 2 checkpoint may hold a policy that was
        # copied unchanged from format 1.
        if "description" not in policy:
            policy["description"] = format_1.describe(policy, run_dir)
        format_2.upgrade_policy(policy, run_dir)
    return policy


def upgrade_training(training: State, stored_format: int, run_dir: Path) -> State:
    if stored_format < 3:
        from coachlite.migrations import format_1, format_2

        if stored_format < 2:
            format_1.upgrade_training(training)
        format_2.upgrade_training(training, run_dir)
    return training
