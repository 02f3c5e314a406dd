"""Upgrades the preset stored with a run, so that new defaults and moved classes do not change that run."""

from pathlib import Path
from typing import Any

from coachlite.config.document import Document
from coachlite.config.yaml_files import read_document

# By default, earlier releases cut an evaluation episode short after this many steps.
EARLIER_STEP_LIMIT = 10_000

# Settings that later releases added, with the values that reproduce the earlier behaviour. If a stored preset
# lacks one of these settings, it gets the value here. Add a new setting to this table if its default changes
# how runs behave.
_ADDED_KEYS: dict[str, dict[str, Any]] = {
    "network": {"torso": "dense", "torso_layer_norm": False},
    "exploration.distillation": {"convolutional": False},
    "env": {
        "action_mask": "info",
        "check_spaces": False,
        "strict": False,
        "indirect_masks": False,
        "episode_steps": 0,
    },
    "dataset": {"check_order": False, "literal": True, "strict": False, "check_masks": False, "policy": "*"},
    "schedule": {
        "evaluation_envs": 1,
        "evaluation_share": None,
        "evaluation_seeds": "fresh",
        "verdict": False,
    },
}

# Modules that a stored preset may still name, each mapped to the module that now holds its classes.
MOVED = {
    "environments.bit_flip": "environments.tasks",
    "environments.chain": "environments.tasks",
    "environments.hiding": "environments.wrappers.keep_entries",
    "environments.tasks.bit_flip": "environments.tasks",
    "environments.tasks.chain": "environments.tasks",
    "environments.tasks.energy": "environments.tasks",
    "environments.tasks.inventory": "environments.tasks",
    "environments.tasks.maintenance": "environments.tasks",
    "environments.tasks.pricing": "environments.tasks",
    "environments.tasks.process_control": "environments.tasks",
    "environments.tasks.queueing": "environments.tasks",
    "environments.tasks.routing": "environments.tasks",
}


def read_stored_preset(path: Path, *, as_base: bool = False) -> Document:
    """Reads and upgrades a preset that a run or a tuning study wrote.

    Set `as_base` if a new run's preset names this file in `extends`.
    """
    document = read_document(path)
    if "extends" in document.data:  # coachlite never writes `extends`, so this file is a user's own
        return document
    # If these two settings are missing, the upgrade turns them off so that old runs still load. With
    # `as_base`, they are removed again, so that the new run gets the current defaults.
    unwritten = [key for key in ("strict", "indirect_masks") if document.value(f"env.{key}") is None]
    upgrade_preset(document)
    if as_base and isinstance(env := document.data.get("env"), dict):
        for key in unwritten:
            del env[key]
    return document


def checks_for_new_log(*, strict: bool) -> dict[str, bool]:
    """Returns the `dataset` checks to turn back on when an old run is used with a different dataset.

    `upgrade_preset` turns these checks off only so that the run can still read the dataset it trained on.
    """
    return {} if strict else {"strict": True, "check_masks": True, "check_order": True}


def upgrade_preset(stored: Document) -> Document:
    if stored.value("schedule.verdict") is None and (
        stored.value("schedule.evaluation_step_limit") == EARLIER_STEP_LIMIT
    ):
        # Remove the old default limit, because cutting long episodes short gave wrong scores.
        stored.data["schedule"]["evaluation_step_limit"] = None
    stored.data.setdefault("normalization", "absolute")
    for name, keys in _ADDED_KEYS.items():
        if isinstance(section := stored.value(name), dict):
            section |= {key: value for key, value in keys.items() if key not in section}
    if stored.value("env.type") == "ControlSuite":
        stored.data["env"].setdefault("infinite_bounds", False)
    stored.data = with_moved_classes(stored.data)
    return stored


def with_moved_classes(value: Any) -> Any:
    """Returns a copy of a preset's data, with references to coachlite's moved modules updated."""
    if isinstance(value, dict):
        return {
            key: item if str(key).endswith("kwargs") else with_moved_classes(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [with_moved_classes(item) for item in value]
    if isinstance(value, str) and value.startswith("coachlite."):
        module = value.removeprefix("coachlite.").partition(":")[0]
        return value.replace(module, MOVED[module], 1) if module in MOVED else value
    return value
