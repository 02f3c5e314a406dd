"""Upgrading the state of the environments from format 2 to format 3."""

from typing import Any

State = dict[str, Any]


def upgrade(training: State) -> None:
    """Changes `training.npz` in place, while it has the outer keys of format 2."""
    if collector := training["practice"].get("collector"):
        for vector in collector["environments"].get("groups", [collector["environments"]]):
            vector["inputs"] = vector.pop("situation")
