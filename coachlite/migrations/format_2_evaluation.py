"""Upgrading the state of evaluation from format 2 to format 3."""

from typing import Any

State = dict[str, Any]


def upgrade(training: State) -> None:
    """Changes `training.npz` in place, while it has the outer keys of format 2."""
    # A team's recurrent state moved onto its two explorations: that of heat-up, and the one after it.
    for team in training["practice"].get("seats", {}).values():
        memory = team.pop("recurrent_state")
        team["recurrent_states"] = [memory, None if memory is None else memory.copy()]
