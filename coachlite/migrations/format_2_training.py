"""Upgrading the state of the trainer from format 2 to format 3.

Format 2 mixed the actor's and the learners' states under `practice`, in one layout for a single agent and in
another for games. Format 3 has `actor` and `learners`, by team in either case.
"""

from typing import Any

State = dict[str, Any]

_ONLY_TEAM = "agent"
_EXPLORER = "heatup", "exploration", "recurrent_states"


def upgrade(training: State) -> None:
    """Changes `training.npz` in place. It runs last, so it may rename the outer keys."""
    old, parts = training.pop("practice"), training.pop("parts")
    if "teams" in old:
        teams, seats = old.pop("teams"), old["seats"]
        for own in teams.values():
            own["experience"]["recent"] = own.pop("waiting") | {"period_began": own.pop("period_began")}
    else:
        teams, seats, parts = {_ONLY_TEAM: old}, {_ONLY_TEAM: old}, {_ONLY_TEAM: parts}
    training["actor"] = None
    if "collector" in old:
        collector = old.pop("collector")
        collector["began_at"], collector["starts"] = collector.pop("starts"), collector.pop("spread")
        explorers = {team: {key: own.pop(key) for key in _EXPLORER} for team, own in seats.items()}
        seating = _seating(old) if "seats" in old else {}
        training["actor"] = {"collector": collector, "explorers": explorers, "seating": seating}
    training["learners"] = {team: _learner(own, team) | {"parts": parts[team]} for team, own in teams.items()}


def _seating(old: State) -> State:
    old["open_transitions"] = {team: own["open"] for team, own in old.pop("seats").items()}
    return old


def _learner(old: State, team: str) -> State:
    old["signals"]["count"] = old["signals"].pop("lessons")
    if experience := old.pop("experience", None):
        experience["pending"] = experience.pop("recent")
        if "memory" in experience:
            experience["memory"]["recorded_rows"] = experience.pop("recorded_rows")
            _rename_tables(experience["memory"], f"learners/{team}/memory")
    return old | (experience or {})


def _rename_tables(value: Any, path: str) -> None:
    """A stored table is named by its path in the state. A later save finds its chunks by that name."""
    if hasattr(value, "chunks"):
        object.__setattr__(value, "name", path)  # the table is a frozen dataclass
    elif isinstance(value, dict):
        for key, item in value.items():
            _rename_tables(item, f"{path}/{key}")
