"""Looks up the class that a section's `type` names."""

import logging
from typing import Any

from coachlite.agents.registry import AGENTS, spec_of
from coachlite.config.document import Document
from coachlite.config.registry import Registry
from coachlite.environments.factory import ENV_TYPES, EnvTypes
from coachlite.errors import PresetError
from coachlite.memories.replay import MEMORIES
from coachlite.policy.exploration.registry import EXPLORATIONS

log = logging.getLogger(__name__)

REGISTRIES: dict[str, Registry] = {
    "env": ENV_TYPES,
    "agent": AGENTS,
    "exploration": EXPLORATIONS,
    "memory": MEMORIES,
}
AUTO = "Auto"  # an `agent.type` that names no class: planning replaces it with a real agent


def is_auto_name(name: Any) -> bool:
    return isinstance(name, str) and name.lower() == AUTO.lower()


def asks_for_auto(document: Document) -> bool:
    """Returns whether `agent.type` is Auto or is left out. A misspelt `type` does not count as left out."""
    agent = document.data.get("agent") or {}
    if not isinstance(agent, dict) or document.data.get("env") is None:
        return False
    return is_auto_name(agent.get("type")) or not any(str(key).lower().startswith("typ") for key in agent)


def same_type(section: str, inherited: Any, given: Any) -> bool:
    inherited = inherited or {"env": "Gym"}.get(section)
    return inherited is None or section not in REGISTRIES or REGISTRIES[section].same(inherited, given)


def class_named(section: str, name: Any) -> Any:
    """Returns the class with this name. For a bundled agent, returns its spec, which needs no TensorFlow."""
    if section == "env":
        return EnvTypes().verify(name)[1]
    return spec_of(name) if section == "agent" else REGISTRIES[section].find(name)[1]


def usable_classes(section: str) -> dict[str, Any]:
    """Returns the section's classes by name. A plug-in class that fails to load is skipped with a warning."""
    classes = {}
    for name in REGISTRIES[section].names():
        try:
            classes[name] = class_named(section, name)
        except PresetError as error:
            log.warning("%s cannot be used: %s", name, error)
    return classes
