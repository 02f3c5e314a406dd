"""Upgrading a checkpoint from format 2 to format 3.

Later releases added keys to format 2 without changing its number. The upgrade adds any of those keys that a
file lacks, with the value None for state that was not recorded.
"""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError
from coachlite.migrations.summaries import upgrade_evaluation, upgrade_summary

State = dict[str, Any]

_ONLY_TEAM = "agent"
_EXPLORER_KEYS = "heatup", "exploration", "recurrent_states"


def upgrade_policy(policy: State, run_dir: Path) -> None:
    upgrade_evaluation(policy.get("evaluation"), run_dir)
    for own in policy["teams"].values() if "teams" in policy else [policy]:
        _add(own, agent_settings={})
        _add(own["spaces"], unfiltered=None, mask_in_observation=False)
        if own["normalizer"]:
            _add(own["settings"], normalization="absolute")
        if own["description"]:
            settings = own["description"]["settings"]
            # `fixed_width` is true only for a user's agent, and format 2 stored no `description` for those.
            settings["fixed_width"] = False
            if "frame_skip" not in settings:
                settings["frame_skip"] = _frame_skip(run_dir)


def _frame_skip(run_dir: Path) -> int | None:
    with contextlib.suppress(PresetError):  # a policy must load even if its preset.yaml is gone
        return read_document(run_dir / "preset.yaml").value("env.frame_skip")
    return None


def upgrade_training(training: State, run_dir: Path) -> None:
    upgrade_summary(training["summary"], run_dir)
    _add(training, lacking=None, follows=None, amid_step=False, amid_callback=False)
    _add(training, budget_seconds=None, evaluation_cap=None, seed_check=None)
    practice = training["practice"]
    if training["evaluator"]:
        upgrade_copies(training["evaluator"]["simulators"])
    if "collector" in practice:
        _upgrade_environments(practice["collector"]["environments"])
    for team in practice.get("seats", {}).values():
        # Format 2 has one recurrent state for a team. Format 3 has one for heat-up, and one for training.
        recurrent = team.pop("recurrent_state")
        team["recurrent_states"] = [recurrent, None if recurrent is None else recurrent.copy()]
    for snapshot in (practice.get("pool") or {}).get("snapshots", ()):
        upgrade_policy(snapshot, run_dir)
    split_practice(training)


def _upgrade_environments(environments: State) -> None:
    for vector in environments.get("groups", [environments]):
        vector["inputs"] = vector.pop("situation")
        if "simulators" in vector:  # separate copies of the environment, not one batched environment
            _add(vector, cut=[], amid_step=False)
            upgrade_copies(vector["simulators"])
        else:
            _add(vector, check=None)


def upgrade_copies(copies: list[State | None]) -> None:
    """Converts the KPI totals of each copy of the environment to arrays.

    An array has an entry for each player of a multi-agent game, and otherwise a single entry.
    """
    for copy in filter(None, copies):
        kpis = copy.get("kpis") or {}
        # Only a multi-agent game has the key `record`. The oldest checkpoints of games have no KPIs for each
        # player (`seats`), so their KPIs are dropped.
        if "record" in copy:
            _add(copy.get("own"), ledger=None)
            copy["kpis"] = kpis | {"seats": _as_batch(kpis["seats"])} if "seats" in kpis else None
        elif kpis:
            copy["kpis"] = _as_batch([kpis])


def _as_batch(episodes: list[State]) -> State:
    batch = {}
    for name, rule in episodes[0]["rules"].items():
        totals, counts = zip(*(each["totals"].get(name, (0.0, 0)) for each in episodes), strict=True)
        batch[name] = {"rule": rule, "totals": np.array(totals, float), "counts": np.array(counts)}
    return batch


def split_practice(training: State) -> None:
    """Splits the checkpoint's `practice` entry (format 2) into `actor` and `learners` (format 3).

    `practice` has one layout for a single agent and another for a multi-agent game. Format 3 stores state by
    team in both cases.
    """
    old, parts = training.pop("practice"), training.pop("parts")
    if "teams" in old:
        teams, seats = old.pop("teams"), old.pop("seats")
        for own in teams.values():
            own["experience"]["recent"] = own.pop("waiting") | {"period_began": own.pop("period_began")}
        old["open_transitions"] = {team: own["open"] for team, own in seats.items()}
        # `seating` is whatever remains of `old` once `collector` has been popped from it below.
        seating = old
    else:
        teams, seats, parts, seating = {_ONLY_TEAM: old}, {_ONLY_TEAM: old}, {_ONLY_TEAM: parts}, {}
    training["actor"] = None
    if collector := old.pop("collector", None):
        collector["began_at"], collector["starts"] = collector.pop("starts"), collector.pop("spread", None)
        explorers = {team: {key: own.pop(key) for key in _EXPLORER_KEYS} for team, own in seats.items()}
        training["actor"] = {"collector": collector, "explorers": explorers, "seating": seating}
    training["learners"] = {team: _learner(own, team) | {"parts": parts[team]} for team, own in teams.items()}


def _learner(old: State, team: str) -> State:
    old["signals"]["count"] = old["signals"].pop("lessons")
    if experience := old.pop("experience", {}):
        _add(old, evidence=None)
        _add(experience.get("reward_scaler"), least_unit=0.0)
        experience["pending"] = experience.pop("recent")
        if (memory := experience.get("memory")) is not None:
            _add(memory, recorded_rows=experience.pop("recorded_rows", 0), success_ends=None)
            _rename_tables(memory, f"learners/{team}/memory")
    return old | experience


def _rename_tables(value: Any, path: str) -> None:
    """Renames each replay table to its path within the format 3 state.

    The next checkpoint can then reuse the files that already hold the table's rows.
    """
    if hasattr(value, "chunks"):
        object.__setattr__(value, "name", path)  # the table is a frozen dataclass
    elif isinstance(value, dict):
        for key, item in value.items():
            _rename_tables(item, f"{path}/{key}")


def _add(state: State | None, **defaults: Any) -> None:
    if state is not None:
        state |= {key: value for key, value in defaults.items() if key not in state}
