"""Upgrading a checkpoint's policy from format 2 to format 3."""

from typing import Any

State = dict[str, Any]


def upgrade(policy: State) -> None:
    """Changes `policy.npz` in place. A game has one such state for each of its `teams`."""
