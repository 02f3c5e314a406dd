"""Whether a preset speaks in the environment's own units, which normalising by default would change."""

from collections.abc import Iterator
from typing import Any

from coachlite.config.document import Document
from coachlite.config.registry import is_bundled
from coachlite.loading.stored import Sections

# Each key, with the values that say nothing of units.
_IN_RAW_UNITS: dict[str, tuple[Any, ...]] = {
    "env.filters.reward_scale": (1,),
    "env.filters.reward_clip": (),
    "agent.v_min": (),
    "agent.v_max": (),
    "agent.initial_temperature": (),
    "agent.prior_scale": (0,),
    "exploration.temperature": (),
    "exploration.distillation.weight": (0, 1),  # off, and how it is turned on
}


def only_in_reward_units(defaults: Sections) -> Sections:
    return {
        name: {key: value for key, value in section.items() if f"{name}.{key}" in _IN_RAW_UNITS}
        for name, section in defaults.items()
    }


def reasons_for_raw_units(
    document: Document, agent_class: type, defaults: Sections, torso: str
) -> Iterator[str]:
    if not is_bundled(agent_class):
        yield "the agent is your own"
    if ":" in torso:
        yield "network.torso is your own"
    if document.value("agent.batch_transform") is not None:
        yield "agent.batch_transform works on raw values"
    keys = _IN_RAW_UNITS
    standardizes = document.value("agent.normalize_advantage")
    if not (
        defaults.get("agent", {}).get("normalize_advantage", True) if standardizes is None else standardizes
    ):
        keys = keys | {"agent.entropy_weight": (0,)}  # it is weighed against the advantages
    for key, neutral in keys.items():
        if document.value(key) not in (None, *neutral) or _is_searched(document, key):
            yield f"{key} is in the reward's units"


def is_chosen(document: Document, key: str) -> bool:
    return document.value(key) is not None or _is_searched(document, key)


def _is_searched(document: Document, key: str) -> bool:
    search = document.data.get("search")
    return isinstance(search, dict) and any(f"{name}.".startswith(f"{key}.") for name in search)
