"""A run's preset, summary and policy as they may leave the machine."""

from collections.abc import Sequence
from typing import Any

from coachlite.config.env import EnvSettings
from coachlite.config.filters import WrapperSettings
from coachlite.config.imports import is_path, module_name
from coachlite.config.withholding import shareable, shareable_text
from coachlite.environments.types import ENV_TYPES
from coachlite.memories.registry import MEMORIES
from coachlite.policy.exploration.registry import EXPLORATIONS

Data = dict[str, Any]


def shareable_preset(preset: Data, disclose: Sequence[str]) -> Data:
    """Files in `imports` are named as modules, which a program that has them can still import."""
    shared = shareable(preset, disclose, _own_settings(preset))
    if isinstance(entries := preset.get("imports"), list) and "imports" not in disclose:
        shared["imports"] = [module_name(entry) if is_path(entry) else entry for entry in map(str, entries)]
    return shared


def _own_settings(preset: Data) -> list[str]:
    """The keys that the user's own types add, which are as free as `kwargs`."""
    keys = []
    for name, registry in ("env", ENV_TYPES), ("exploration", EXPLORATIONS), ("memory", MEMORIES):
        section = preset.get(name)
        if isinstance(section, dict) and section.get("type") not in (None, *registry.built_in):
            common = EnvSettings.model_fields if name == "env" else ("type",)
            searched = (key.split(".") for key in preset.get("search") or ())
            given = [*section, *(path[1] for path in searched if path[0] == name and path[1:])]
            keys += [f"{name}.{key}" for key in given if key not in common]
    return keys


def shareable_summary(summary: Data, disclose: Sequence[str]) -> Data:
    """The reason for a failure is an error's message, which may quote anything."""
    private = ["summary.stop_reason"] if summary.get("status") == "failed" else []
    return shareable(summary, disclose, private, at="summary")


def shareable_policy(policy: Data, shared_preset: Data, disclose: Sequence[str]) -> Data:
    """A checkpoint's policy, which acts as before."""
    shared = dict(policy)
    for key, at in ("settings", ""), ("agent_settings", "agent"), ("evaluation", "summary.best_evaluation"):
        if key in policy:
            shared[key] = shareable(policy[key], disclose, at=at)
    if "teams" in policy:
        teams = policy["teams"].items()
        shared["teams"] = {name: shareable_policy(own, shared_preset, disclose) for name, own in teams}
    elif description := policy.get("description"):
        wrappers = (shared_preset.get("env") or {}).get("wrappers", ())
        settings = description["settings"] | {
            "wrappers": tuple(str(WrapperSettings.model_construct(**wrapper)) for wrapper in wrappers),
            "gymnasium_id": shareable_text(description["settings"].get("gymnasium_id")),
        }
        shared["description"] = description | {"settings": settings}
    return shared
