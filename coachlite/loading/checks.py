"""Checks that an agent suits the environment and the rest of the preset. Yields errors and log notices."""

import itertools
from collections.abc import Iterator
from logging import INFO, WARNING
from pathlib import Path
from typing import Any

import gymnasium

from coachlite.config.agent import ReplayAgentSettings, RolloutAgentSettings, collection_period, heatup_steps
from coachlite.config.document import Document, Problem
from coachlite.config.network import LEAST_WIDTH_TO_REDUCE
from coachlite.config.registry import is_bundled
from coachlite.config.sections import LearnerSettings, Preset, ScheduleSettings
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.loading import sets
from coachlite.loading.registries import usable_classes
from coachlite.loading.validation import Validator
from coachlite.memories.hindsight import HindsightSettings

Notices = Iterator[tuple[int, str]]  # log levels and messages
# Each pair holds preset keys, such as "env.max_items network.item_hidden", and the reason they have no
# effect.
Reasons = Iterator[tuple[str, str]]


def example_spaces(spec: Any) -> Spaces:
    """Returns small spaces that the agent accepts, for use when the real spaces are not available."""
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
    """Reports sections that the agent needs but the preset lacks, and sections that the agent cannot use."""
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
    """Reports settings that are valid on their own but conflict with another section."""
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


def exploration_notices(learner: LearnerSettings) -> Notices:
    exploration, is_noisy = learner.exploration, getattr(learner.network, "noisy", False)
    if exploration and exploration.type == "Greedy" and not (is_noisy or exploration.distillation):
        reason = "With exploration.type Greedy and no noisy layers"
        yield WARNING, f"{reason}, {learner.agent.type} explores only during heat-up."


def length_notices(learner: LearnerSettings, schedule: ScheduleSettings) -> Notices:
    """Warns if the run will overshoot `total_steps`, or will end before its first update.

    This is only for a single agent. In a game, the interval between updates is counted in the team's moves
    and not in environment steps.
    """
    if learner.exploration is None:  # an offline agent, for which every step is an update
        return
    agent, num_envs = learner.agent, learner.env.num_envs
    period = collection_period(agent, num_envs)
    periods = -(-schedule.total_steps // period)  # ceiling division, without a float's rounding
    steps = -(-periods * period // num_envs) * num_envs
    if steps > 1.1 * schedule.total_steps:
        key = "train_every" if hasattr(agent, "train_every") else "rollout_steps_per_env"
        message = (
            f"This run takes {steps:,} steps, though schedule.total_steps is {schedule.total_steps:,}, since "
            f"it ends only after a whole collection period. For fewer, lower agent.{key} or env.num_envs."
        )
        yield WARNING, message
    elif steps > schedule.total_steps and not schedule.budget_seconds:
        yield INFO, f"schedule.total_steps is rounded up to {steps:,}, to end a collection period."
    if heatup_steps(agent, num_envs, schedule.heatup_steps) >= periods * period:
        message = (
            "schedule.heatup_steps fills the whole run, so it ends with no update: nothing will be learned."
        )
        yield WARNING, message


def unused_key_notices(validator: Validator, spec: type, learner: LearnerSettings, preset: Preset) -> Notices:
    """Warns of each key that the preset changes from its default, but that has no effect in this run."""
    # Only bundled agents are checked, since a user's agent may give a key another meaning.
    reasons = [*_unused_by_agent(learner), *_unused_precision(learner)] if is_bundled(spec) else []
    if preset.normalization == "absolute":
        reasons.append(("env.sparse_observation", "normalization is absolute"))
    reasons += sets.unused_keys(learner.spaces)
    if preset.dataset and preset.env:
        reasons.append(("dataset.actions dataset.action_low dataset.action_high", "env decides the actions"))
    if preset.dataset and Path(preset.dataset.path).is_dir():
        keys = "dataset.columns dataset.decimal dataset.ending dataset.reused_ids"
        reasons.append((keys, "the data is no CSV file"))
    if preset.env is None:
        keys = "schedule.evaluation_episodes schedule.evaluation_step_limit visualization.record_video_every"
        reasons.append((f"{keys} visualization.render", "there is no env"))
    elif not preset.schedule.evaluation_episodes:
        reasons.append(("expect.min_return", "schedule.evaluation_episodes is 0"))
    if not preset.visualization.record_video_every:
        reasons.append(("visualization.video_path", "visualization.record_video_every is 0"))

    for keys, reason in reasons:
        for key in keys.split():
            section, name = key.split(".")
            settings, defaults = getattr(preset, section), validator.defaults.get(section, {})
            if validator.document.value(key) is not None and not _is_default(settings, name, defaults):
                yield WARNING, f"{key} has no effect, since {reason}."


def _is_default(settings: Any, name: str, defaults: dict[str, Any]) -> bool:
    if settings is None or name not in type(settings).model_fields:
        return True
    usual = defaults.get(name, type(settings).model_fields[name].default)
    return getattr(settings, name) == usual or settings.model_dump()[name] == usual


def _unused_by_agent(learner: LearnerSettings) -> Reasons:
    agent, network, memory = learner.agent, learner.network, learner.memory
    if not learner.spaces.actions.continuous:
        keys = "initial_log_std bound_weight action_samples initial_temperature target_entropy_per_dimension"
        yield " ".join(f"agent.{key}" for key in keys.split()), "the actions are discrete"
    elif not learner.spaces.actions.is_bounded:
        yield "agent.bound_weight", "not all of the actions are bounded"
    if not getattr(network, "recurrent", True):
        yield "network.recurrent_size network.sequence_steps", "network.recurrent is false"
    if not (network.hidden or getattr(network, "critic_hidden", None)) and network.torso == "dense":
        keys = "network.activation network.layer_norm network.critic_layer_norm network.critic_dropout"
        yield keys, "there is no hidden layer"
    elif network.layer_norm:
        yield "network.critic_layer_norm", "network.layer_norm covers the critics too"
    if isinstance(agent, RolloutAgentSettings) and agent.batch_size:
        rollout = collection_period(agent, learner.env.num_envs)
        if agent.batch_size > rollout:
            yield "agent.batch_size", f"a whole rollout has only {rollout:,} steps"
    if getattr(agent, "neighbors", 0) > getattr(agent, "entries_per_action", 0):
        yield "agent.neighbors", "there are fewer entries_per_action"
    if getattr(memory, "priority_exponent", None) == 0:
        yield "memory.importance_exponent", "memory.priority_exponent is 0"
    if getattr(memory, "relabel_probability", None) == 0:
        yield "memory.strategy", "memory.relabel_probability is 0"


def _unused_precision(learner: LearnerSettings) -> Reasons:
    agent, network, spaces = learner.agent, learner.network, learner.spaces
    if network.torso != "dense":
        return
    if getattr(network, "noisy", False):
        yield "compute.precision", "noisy layers always work in float32"
        return
    # The numbers of inputs and outputs are overestimated, so that the warning is never a false alarm.
    inputs = spaces.observations.shape[0] + spaces.actions.size + spaces.measurements_size
    for_each_action = [getattr(agent, key, 2) for key in ("atoms", "quantiles", "heads", "key_size")]
    for_each_action.append(len(getattr(agent, "offsets", ())) * max(spaces.measurements_size, 1))
    outputs = spaces.actions.size * max(*for_each_action, spaces.actions.size)
    stacks: list[Any] = [list(network.hidden), list(getattr(network, "critic_hidden", None) or ())]
    if getattr(network, "dueling", False) or hasattr(agent, "offsets"):
        stacks[0][-1] *= 2  # the last hidden layer holds both the value and the advantage stream
    layers = (pair for hidden in stacks for pair in itertools.pairwise([inputs, *hidden, outputs]))
    if all(min(pair) < LEAST_WIDTH_TO_REDUCE for pair in layers):
        yield "compute.precision", f"no layer has {LEAST_WIDTH_TO_REDUCE} inputs and as many outputs"
