"""Laying `Auto`'s plan under what the user wrote."""

import contextlib
import logging
import time
from typing import Any

from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.document import Document
from coachlite.config.presets import layered
from coachlite.config.sections import TuningParameters
from coachlite.config.yaml_files import document_from
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError
from coachlite.loading.auto import rules
from coachlite.loading.auto.survey import survey
from coachlite.loading.fit import can_act
from coachlite.loading.registries import class_named, same_type
from coachlite.loading.stored import Sections
from coachlite.system.resources import usable_cores

log = logging.getLogger(__name__)

AUTO = "Auto"
SUMMARY = "Chooses the agent and its settings for the environment, and for the time or steps that there are."
_COMPILING_SECONDS = 3.0
_SURVEY_SHARE = 0.02  # of the time


def is_auto_name(name: Any) -> bool:
    return isinstance(name, str) and name.lower() == AUTO.lower()


def asks_for_auto(document: Document) -> bool:
    """An `agent` section with no `type` does too, unless the type is only misspelt."""
    agent = document.data.get("agent") or {}
    if not isinstance(agent, dict) or document.data.get("env") is None:
        return False
    return is_auto_name(agent.get("type")) or not any(str(key).lower().startswith("typ") for key in agent)


def without_auto(document: Document) -> Document:
    agent = {key: value for key, value in (document.data.get("agent") or {}).items() if key != "type"}
    origins = {path: origin for path, origin in document.origins.items() if path != ("agent", "type")}
    return Document(document.data | {"agent": agent}, origins)


def planned(document: Document, draft: TuningParameters, spaces: Spaces, torso: str, start: Any) -> Document:
    """`start` is the `StartingPoint` of `--init-from`, if any."""
    document = without_auto(document)
    steps = draft.schedule.total_steps if document.value("schedule.total_steps") is not None else None
    budget = draft.schedule.budget_seconds or (None if steps else rules.DEFAULT_SECONDS)
    seen = survey(draft, spaces, _SURVEY_SHARE * (budget or rules.DEFAULT_SECONDS))
    spent = time.monotonic() - draft.started_at + _COMPILING_SECONDS
    is_counted = document.value("env.num_envs") is not None or draft.env.num_envs > 1
    plan = rules.plan(
        rules.Request(
            spaces=spaces,
            survey=seen,
            seconds=budget and max(budget - spent, budget / 10),
            steps=steps,
            agents=_fitting_agents(document, spaces, start),
            num_envs=draft.env.num_envs if is_counted else None,
            is_batched=draft.env.batched,
            has_torso=torso != "dense",
            cores=usable_cores(),
        )
    )
    sections = plan.sections
    sections["schedule"]["budget_seconds"] = budget
    if start:  # its weights decide the network
        sections.pop("network", None)
        sections["schedule"].pop("heatup_steps", None)
        if start.offline_policy(sections["agent"]["type"]):  # and a cloned policy needs its gentler rates
            sections["agent"].pop("learning_rate")
            sections["schedule"]["critic_warmup_steps"] = plan.steps // 10
    _give_way(sections, document, draft)
    merged = layered(document_from(sections, AUTO), document, _keeps_plan)

    episodes = (
        f"random episodes last {seen.episode_length:,.0f}" if seen.episode_length else "no episode ended"
    )
    how_long = f"{budget:g} s, or about {plan.steps:,} steps" if budget else f"{plan.steps:,} steps"
    workers = merged.value("env.num_workers")
    log.info(
        "Auto: a step takes %s, and %s. It plans for %s.\n"
        "It chose %s, since %s: %s side by side%s, and batches of %s.",
        f"{seen.step_seconds * 1e6:,.0f} µs",
        episodes,
        how_long,
        merged.value("agent.type"),
        plan.reason,
        f"{merged.value('env.num_envs')} of the environment",
        f" in {workers} workers" if workers else "",
        merged.value("agent.batch_size"),
    )
    return merged


def _keeps_plan(section: str, planned_type: Any, given_type: Any) -> bool:
    """Any memory has a capacity, but another exploration has other keys."""
    return section != "exploration" or same_type(section, "EGreedy", given_type)


def _give_way(sections: Sections, document: Document, draft: TuningParameters) -> None:
    """Drops what the user's own keys rule out."""
    if draft.normalization == "absolute":
        sections["env"].pop("sparse_observation")
    if "hindsight" in str(document.value("memory.type")).lower():
        sections["agent"].pop("n_step", None)
    if document.value("schedule.evaluate_every") is not None or draft.schedule.stop_at_return is not None:
        sections["schedule"].pop("evaluation_share")
    if draft.schedule.stop_at_return is not None and not sections["schedule"]["evaluate_every"]:
        sections["schedule"].pop("evaluate_every")


def _fitting_agents(document: Document, spaces: Spaces, start: Any) -> list[str]:
    def fits(name: str) -> bool:
        agent_class = class_named("agent", name)
        needs_replay = document.data.get("memory") or document.data.get("dataset")
        if needs_replay and not issubclass(agent_class.Settings, ReplayAgentSettings):
            return False
        models = {"agent": agent_class.Settings, "network": agent_class.NetworkSettings}
        if exploration := _exploration_class(document, agent_class, spaces):
            if not issubclass(agent_class.output_kind(spaces), exploration.accepts):
                return False
            models["exploration"] = exploration.Settings
        given = {section: document.data.get(section) for section in models}
        return can_act(agent_class, spaces) and all(
            keys.keys() <= models[section].model_fields.keys()
            for section, keys in given.items()
            if isinstance(keys, dict)
        )

    names = [*filter(fits, rules.AGENTS)]
    if start:
        same = [name for name in names if name == start.agent_type]
        return same or [name for name in names if name in ("PPO", "SAC")]  # which have an actor
    return names


def _exploration_class(document: Document, agent_class: Any, spaces: Spaces) -> Any:
    """None for a name that is unknown, which is reported later."""
    name = document.value("exploration.type") or agent_class.defaults(spaces)["exploration"]["type"]
    with contextlib.suppress(PresetError):
        return class_named("exploration", name)
