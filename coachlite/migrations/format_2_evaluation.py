"""Upgrading the state of evaluation from format 2 to format 3."""

from typing import Any

State = dict[str, Any]


def upgrade(training: State) -> None:
    """Changes `training.npz` in place, while it has the outer keys of format 2."""
