"""Upgrading the state of the trainer from format 2 to format 3."""

from typing import Any

State = dict[str, Any]


def upgrade(training: State) -> None:
    """Changes `training.npz` in place. It runs last, so it may rename the outer keys."""
