"""Upgrading a checkpoint's policy from format 2 to format 3."""

from typing import Any

State = dict[str, Any]


def upgrade(policy: State) -> None:
    """Changes `policy.npz` in place. A game has one such state for each of its `teams`."""
    for own in policy["teams"].values() if "teams" in policy else [policy]:
        if own["description"]:
            own["description"]["settings"]["fixed_width"] = False  # only bundled agents were described
