"""All that knows how earlier releases stored their data, which is upgraded as it is read.

A checkpoint is upgraded one format at a time. Each step changes plain data in place, and imports nothing from
above this package, so that it stays right when the classes change. The steps are imported only for an older
checkpoint, which keeps `load_policy` quick to start.
"""

from pathlib import Path
from typing import Any

State = dict[str, Any]

FORMAT = 3


def upgrade_policy(policy: State, stored_format: int, run_dir: Path) -> State:
    if stored_format < 3:
        from coachlite.migrations import format_1, format_2

        if "description" not in policy:  # format 2 also stored copies of policies that had format 1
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
