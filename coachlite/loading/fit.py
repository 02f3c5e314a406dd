"""Whether an agent fits an environment's actions, and an exploration policy and a memory fit the agent."""

import logging
from collections.abc import Iterator
from typing import Any

import gymnasium

from coachlite.config.agent import collection_period, heatup_steps
from coachlite.config.document import Problem
from coachlite.config.sections import LearnerSettings, TuningParameters
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import ItemSet, key_of
from coachlite.loading.registries import usable_classes
from coachlite.memories.hindsight import HindsightSettings

log = logging.getLogger(__name__)


def example_spaces(agent_class: Any) -> Spaces:
    """Spaces that suit the agent, for when there is no environment to ask."""
    box = gymnasium.spaces.Box(-1, 1, (1,))
    actions = gymnasium.spaces.Discrete(2) if "discrete" in agent_class.action_kinds else box
    return Spaces(Observations.of(box), Actions.of(actions))


def can_act(agent_class: Any, spaces: Spaces) -> bool:
    if spaces.actions.kind not in agent_class.action_kinds:
        return False
    if spaces.actions.selects is not None and not agent_class.selects_items:
        return False
    return not agent_class.needs_bounded_actions or getattr(spaces.actions, "is_bounded", True)


def action_misfits(name: str, agent_class: Any, spaces: Spaces, whose: str) -> Iterator[Problem]:
    if can_act(agent_class, spaces):
        return
    if spaces.actions.kind in agent_class.action_kinds and spaces.actions.selects is not None:
        fault = f"{name} has no network that scores each item, which env.action_selects needs"
    elif spaces.actions.kind in agent_class.action_kinds:
        fault = (
            f"{name} needs finite bounds, but the actions are {spaces.actions}. "
            "Give the action space the bounds that the simulator really has"
        )
    else:
        fault = f"{name} cannot take {whose} {spaces.actions.kind} actions"
        fault += ", which have discrete and continuous parts" * (spaces.actions.kind == "hybrid")
    able = [
        known
        for known, cls in usable_classes("agent").items()
        if can_act(cls, spaces) and cls.learns_offline == agent_class.learns_offline
    ]
    yield Problem.at("agent.type", f"{fault}. Agents that can: {', '.join(able)}.")


def exploration_misfits(name: str, output: Any, exploration_class: Any) -> Iterator[Problem]:
    if not issubclass(output, exploration_class.accepts):
        able = [
            known for known, cls in usable_classes("exploration").items() if issubclass(output, cls.accepts)
        ]
        yield Problem.at(
            "exploration.type",
            f"{name} gives {output.meaning}, which this cannot explore with. "
            f"Those that can: {', '.join(able)}.",
        )


def greedy_misfits(agent_class: Any, learner: LearnerSettings) -> Iterator[Problem]:
    if agent_class.needs_sampled_actions and learner.exploration.type == "Greedy":
        yield Problem.at(
            "exploration.type",
            f"{learner.agent.type} learns from actions that are drawn from its policy, and Greedy draws "
            f"none; use {agent_class.defaults(learner.spaces)['exploration']['type']}",
        )


def memory_misfits(agent_class: Any, parameters: TuningParameters) -> Iterator[Problem]:
    if agent_class.learns_from_real_returns and isinstance(parameters.memory, HindsightSettings):
        yield Problem.at(
            "memory.type",
            f"{parameters.agent.type} learns from the returns that episodes really had, which do not hold "
            "for a goal chosen in hindsight; use Uniform or Prioritized, or the agent DDQN",
        )


def warn_if_nothing_explores(parameters: TuningParameters) -> None:
    exploration = parameters.exploration
    is_noisy = getattr(parameters.network, "noisy", False)
    if exploration and exploration.type == "Greedy" and not (is_noisy or exploration.distillation):
        log.warning(
            "With exploration.type Greedy and no noisy layers, %s explores only during heat-up.",
            parameters.agent.type,
        )


def unselected_set(spaces: Spaces) -> ItemSet | None:
    """One that the action might be an index into."""
    has_choice = any(leaf.kind == "discrete" for _, leaf in spaces.actions.leaves)
    sets = spaces.observations.sets
    return sets[0] if sets and has_choice and spaces.actions.selects is None else None


def tell_of_unselected_sets(parameters: TuningParameters) -> None:
    """An index into a set cannot be learned without the key, and nothing would show why."""
    if unselected := unselected_set(parameters.spaces):
        log.info(
            "The agent does not see the order of %s. If the action is an index into it, set "
            "env.action_selects to %s.",
            unselected.name,
            key_of(unselected.part["path"]),
        )


def warn_of_length(parameters: TuningParameters) -> None:
    if parameters.exploration is None:  # it learns from a dataset, and every step is an update
        return
    schedule, num_envs = parameters.schedule, parameters.env.num_envs
    period = collection_period(parameters.agent, num_envs)
    periods = -(-schedule.total_steps // period)  # in whole numbers, which stay exact
    steps = -(-periods * period // num_envs) * num_envs
    if steps > 1.1 * schedule.total_steps:
        key = "train_every" if hasattr(parameters.agent, "train_every") else "rollout_steps_per_env"
        log.warning(
            "This run takes %s steps, though schedule.total_steps is %s, since it ends only after a whole "
            "collection period. For fewer, lower agent.%s or env.num_envs.",
            f"{steps:,}",
            f"{schedule.total_steps:,}",
            key,
        )
    elif steps > schedule.total_steps and not schedule.budget_seconds:
        log.info("schedule.total_steps is rounded up to %s, to end a collection period.", f"{steps:,}")
    if heatup_steps(parameters.agent, num_envs, schedule.heatup_steps) >= periods * period:
        log.warning(
            "schedule.heatup_steps fills the whole run, so it ends with no update: nothing will be learned."
        )
