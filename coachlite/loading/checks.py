"""Whether an agent suits the environment's actions and the other sections of the preset."""

from collections.abc import Iterator
from typing import Any

import gymnasium

from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.document import Document, Problem
from coachlite.config.sections import LearnerSettings, ScheduleSettings
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.loading import sets
from coachlite.loading.registries import usable_classes
from coachlite.memories.hindsight import HindsightSettings


def example_spaces(spec: Any) -> Spaces:
    """Spaces that suit the agent, for when there is no environment to ask."""
    box = gymnasium.spaces.Box(-1, 1, (1,))
    actions = gymnasium.spaces.Discrete(2) if "discrete" in spec.action_kinds else box
    return Spaces(Observations.of(box), Actions.of(actions))


def can_act(spec: Any, spaces: Spaces) -> bool:
    return _action_fault(spec, spaces) is None


def _action_fault(spec: Any, spaces: Spaces, source: str = "environment") -> str | None:
    actions = spaces.actions
    if actions.kind not in spec.action_kinds:
        parts = ", which have discrete and continuous parts" if actions.kind == "hybrid" else ""
        return f"cannot take this {source}'s {actions.kind} actions{parts}"
    if fault := sets.selection_fault(spec, spaces):
        return fault
    if spec.needs_bounded_actions and not getattr(actions, "is_bounded", True):
        return (
            f"needs finite bounds, but the actions are {actions}. "
            "Give the action space the bounds that the simulator really has"
        )
    return None


def action_problems(name: str, spec: Any, spaces: Spaces, document: Document) -> Iterator[Problem]:
    if not (fault := _action_fault(spec, spaces, "environment" if document.data.get("env") else "dataset")):
        return
    able = [
        known
        for known, cls in usable_classes("agent").items()
        if can_act(cls, spaces) and cls.learns_offline == spec.learns_offline
    ]
    yield Problem.at("agent.type", f"{name} {fault}. Agents that can: {', '.join(able)}.")


def exploration_problems(name: str, output: Any, exploration_class: Any) -> Iterator[Problem]:
    if not issubclass(output, exploration_class.accepts):
        able = [
            known for known, cls in usable_classes("exploration").items() if issubclass(output, cls.accepts)
        ]
        yield Problem.at(
            "exploration.type",
            f"{name} gives {output.meaning}, which this cannot explore with. "
            f"Those that can: {', '.join(able)}.",
        )


def section_problems(name: str, spec: Any, preset: dict[str, Any]) -> Iterator[Problem]:
    """Sections that the agent needs and the preset lacks, or that the agent has no use for."""
    has_dataset = preset.get("dataset") is not None
    if spec.learns_offline:
        if not has_dataset:
            yield Problem.at("dataset.path", f"{name} learns from recorded episodes, so this is required")
        for section in ("exploration", "memory"):
            if preset.get(section):
                yield Problem.at(
                    section, f"{name} learns from the dataset alone; remove this, or set it to null"
                )
    elif not issubclass(spec.Settings, ReplayAgentSettings):
        if has_dataset:
            yield Problem.at(
                "dataset", f"{name} keeps no replay that a dataset could fill. {_offline_agents()}"
            )
        if preset.get("memory"):
            yield Problem.at(
                "memory",
                f"{name} learns from its latest rollout and keeps no replay; remove this, or set it to null",
            )
    elif has_dataset and preset.get("env") is None:
        yield Problem.at("env", f"{name} learns by acting, so this is required. {_offline_agents()}")


def _offline_agents() -> str:
    names = [name for name, cls in usable_classes("agent").items() if cls.learns_offline]
    return f"Agents that learn from a dataset alone: {', '.join(names)}."


def conflicts(
    spec: Any, learner: LearnerSettings, schedule: ScheduleSettings, *, evaluates: bool
) -> Iterator[Problem]:
    """Problems between sections that are each valid."""
    name = learner.agent.type
    yield from spec.conflicts(learner)
    if spec.needs_sampled_actions and learner.exploration.type == "Greedy" and not evaluates:
        yield Problem.at(
            "exploration.type",
            f"{name} learns from actions that are drawn from its policy, and Greedy draws none; "
            f"use {spec.defaults(learner.spaces)['exploration']['type']}",
        )
    if spec.learns_from_real_returns and isinstance(learner.memory, HindsightSettings):
        yield Problem.at(
            "memory.type",
            f"{name} learns from the returns that episodes really had, which do not hold "
            "for a goal chosen in hindsight; use Uniform or Prioritized, or the agent DDQN",
        )
    if spec.learns_offline and schedule.heatup_steps:
        yield Problem.at("schedule.heatup_steps", f"{name} never acts, so this must be 0")
    if learner.env is None and schedule.stop_at_return is not None:
        yield Problem.at("schedule.stop_at_return", "there is no env, and so no return to stop at")
