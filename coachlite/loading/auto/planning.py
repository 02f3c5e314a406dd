"""Runs `Auto`: surveys the environment, gets a plan from `rules`, and merges the plan with the preset."""

import contextlib
import dataclasses
import logging
import math
import sys
import time
from typing import Any

from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.document import Document, Sections, merge
from coachlite.config.presets import layered
from coachlite.config.sections import LONGEST_EPISODE, ScheduleSettings, TuningParameters
from coachlite.config.yaml_files import document_from
from coachlite.environments.factory import EnvFactory
from coachlite.environments.given import given_instance
from coachlite.environments.shared_state import can_be_sent, finding
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import FLAT_TORSOS
from coachlite.errors import PresetError
from coachlite.loading.auto import rules
from coachlite.loading.auto.survey import Allowance, Survey, survey
from coachlite.loading.checks import can_act
from coachlite.loading.defaults import chosen_torso, steps_needed
from coachlite.loading.environment_limits import copy_limits, defaults_without_end
from coachlite.loading.registries import AUTO, asks_for_auto, class_named, same_type
from coachlite.loading.stored import StartingPoint
from coachlite.system.resources import usable_cores
from coachlite.training.budget import LEAVING_SECONDS, seconds_for_verdict, warn_if_over_budget

log = logging.getLogger(__name__)

SUMMARY = "Chooses the agent and its settings to suit the environment, and the time or steps available."
_IMPORTING_SECONDS, _COMPILING_SECONDS = 2.0, 3.0  # TensorFlow's start-up costs before the first update
_SLOW_RESET_SECONDS = 0.5
# Shares of the time budget: for timing the environment, and for playing on to the end of a long episode.
_SURVEY_SHARE, _SEARCH_SHARE = 0.02, 0.1
# Random play that looks for the end of an episode stops after this many times the run's total steps.
_SEARCH_STEPS_FACTOR = 10
# Testing whether copies of the environment share state opens about `_TRIAL_OPENINGS` copies. The test is
# skipped if opening them would take more than `_TRIAL_SHARE` of the time budget.
_TRIAL_OPENINGS, _TRIAL_SHARE = 7, 0.3
# On real hardware the time of a step is only a guess. `total_steps` is multiplied by this, so that the run
# does not end early if the hardware is faster.
_SPARE_FOR_A_GUESS = 100
_WITH_SCHEDULES = ("agent", "exploration", "memory")


def without_auto(document: Document) -> Document:
    """Returns the document without `agent.type` and without sections that are null.

    A null section would erase that section of Auto's plan when the document is merged over the plan.
    """
    agent = {key: value for key, value in (document.data.get("agent") or {}).items() if key != "type"}
    origins = {path: origin for path, origin in document.origins.items() if path != ("agent", "type")}
    data = {name: section for name, section in document.data.items() if section is not None}
    return Document(data | {"agent": agent}, origins)


def copies_for_workers(document: Document) -> dict[str, Any]:
    """Returns a provisional `env.num_envs`, so that the user's `num_workers` is valid before Auto plans."""
    workers = document.value("env.num_workers")
    if not (asks_for_auto(document) and type(workers) is int and workers > 1):
        return {}
    return {"type": document.value("env.type") or "Gym", "num_envs": workers}


def planned(document: Document, draft: TuningParameters, start: StartingPoint | None) -> Document:
    """Returns Auto's plan with the document merged over it. A game is planned for its first learning team."""
    factory, env, schedule = EnvFactory.of(draft), draft.env, draft.schedule
    teams, seats = rules.learning_teams(draft.spaces)
    torso = chosen_torso(document, teams[0], start)
    document = without_auto(document)
    steps = schedule.total_steps if document.value("schedule.total_steps") is not None else None
    budget = schedule.budget_seconds
    if not (budget or steps or schedule.max_seconds):
        budget = rules.DEFAULT_SECONDS
    seconds = budget or (None if steps else schedule.max_seconds)
    started_at = draft.started_at or time.monotonic()
    seen = survey(factory, _allowance(seconds, steps, started_at + (budget or math.inf)))
    spent = _COMPILING_SECONDS
    if budget:
        costs = _seconds_besides_training(schedule, seen, started_at, counts_import=bool(draft.started_at))
        warn_if_over_budget(draft.started_at, budget, costs | {"to save": LEAVING_SECONDS})
        spent += sum(costs.values()) + seconds_for_verdict(budget) * schedule.verdict
    is_counted = document.value("env.num_envs") is not None or given_instance(env.level) is not None
    hidden, self_play = document.value("network.hidden"), document.value("self_play")
    fitting = [_fitting_agents(document, spaces, start) for spaces in teams]
    request = rules.Request(
        spaces=teams[0],
        seats=seats,
        self_play=seen.is_zero_sum if self_play is None else self_play is not False,
        survey=seen,
        seconds=seconds and max(seconds - spent, seconds / 10),
        steps=steps,
        agents=[name for name in fitting[0] if all(name in names for names in fitting)],
        num_envs=env.num_envs if is_counted else None,
        is_batched=env.batched,
        has_torso=torso not in FLAT_TORSOS,
        cores=usable_cores(),
        num_workers=None if document.value("env.num_workers") is None else env.num_workers,
        hidden=hidden if isinstance(hidden, list) and all(type(width) is int for width in hidden) else None,
    )
    plan = rules.plan(request)
    if "num_workers" in plan.sections["env"] and request.num_workers is None and not can_be_sent(env):
        plan = rules.plan(request := dataclasses.replace(request, num_workers=0))
    if fitted := _with_copy_limits(request, plan, factory, schedule):
        request, shared_state = fitted
        plan = rules.plan(request)
        plan.sections["env"]["shared_state"] = shared_state
    sections = plan.sections
    if not seen.episode_length and "episode_steps" in sections["env"] and env.episode_steps is None:
        sections = merge(sections, defaults_without_end(draft.env, draft.schedule, seen.steps_played))
    sections["schedule"]["budget_seconds"] = budget
    if env.resume == "restart" and not steps:
        sections["schedule"]["total_steps"] *= _SPARE_FOR_A_GUESS
    if start:  # the weights from `--init-from` decide the network
        sections.pop("network", None)
        sections["schedule"].pop("heatup_steps", None)
        # Fine-tuning an offline policy has its own, lower default learning rates.
        if start.offline_policy(sections["agent"]["type"]):
            sections["agent"].pop("learning_rate")
            sections["schedule"]["critic_warmup_steps"] = plan.steps // 10
    _drop_conflicts(sections, document, schedule, draft.normalization)
    _fit_sizes(sections["agent"], sections["env"]["num_envs"] * (request.seats or 1), document)
    merged = layered(document_from(sections, AUTO), document, _keeps_plan)
    if not steps:
        _end_schedules_at(plan.steps, merged)

    how_long = f"{seconds:g} s, or about {plan.steps:,} steps" if seconds else f"{plan.steps:,} steps"
    copies, workers = merged.value("env.num_envs"), merged.value("env.num_workers")
    log.info(
        "Auto: %s. It plans for %s.\nIt chose %s, since %s: %s of the environment%s, and batches of %s.",
        _survey_summary(seen, env),
        how_long,
        plan.name,
        plan.reason,
        "1 copy" if copies == 1 else f"{copies} copies",
        f" in {workers} worker{'s' * (workers != 1)}" if workers else "",
        merged.value("agent.batch_size"),
    )
    return merged


def _allowance(seconds: float | None, steps: int | None, deadline: float) -> Allowance:
    most_steps = min(_SEARCH_STEPS_FACTOR * (steps or LONGEST_EPISODE), LONGEST_EPISODE)
    search_seconds = _SEARCH_SHARE * seconds if seconds else rules.DEFAULT_SECONDS / 2
    return Allowance(_SURVEY_SHARE * (seconds or rules.DEFAULT_SECONDS), search_seconds, most_steps, deadline)


def _seconds_besides_training(
    schedule: ScheduleSettings, seen: Survey, started_at: float, *, counts_import: bool
) -> dict[str, float]:
    """Returns the seconds that the command needs besides training, keyed by a description of each cost."""
    length = min(seen.episode_length or 0, schedule.evaluation_step_limit or math.inf)
    return {
        "so far": time.monotonic() - started_at,
        "to import TensorFlow": _IMPORTING_SECONDS if counts_import and "keras" not in sys.modules else 0,
        "to make and reset the environment": seen.opening_seconds,
        "to evaluate one episode": length
        * rules.evaluation_step_seconds(seen)
        * bool(schedule.evaluation_episodes),
    }


def _with_copy_limits(
    request: rules.Request, plan: rules.Plan, factory: EnvFactory, schedule: ScheduleSettings
) -> tuple[rules.Request, str | None] | None:
    """Tests how many copies of the environment can run together.

    Returns the request with that limit applied, and the value for `env.shared_state`. Returns None if no test
    is needed, or if the user asked for several copies, since `safe_copies` checks that case.
    """
    wanted, seen = plan.sections["env"]["num_envs"], request.survey
    is_alone = wanted == 1 and not plan.sections["schedule"]["evaluate_every"]
    if is_alone or not seen.can_be_copied or (request.num_envs or 1) > 1:
        return None
    began = time.monotonic()
    shared_state: str | None
    if request.seconds and _TRIAL_OPENINGS * seen.opening_seconds > _TRIAL_SHARE * request.seconds:
        log.info("A copy takes %.1f s to make and reset, so Auto takes only one.", seen.opening_seconds)
        shared_state, most = factory.settings.shared_state, 1
    else:
        shared_state, most = copy_limits(factory, schedule, wanted)
    needs_workers = shared_state == "process" and not request.is_batched
    if needs_workers and most > 1:
        workers_pay = seen.step_seconds > rules.ROUND_TRIP_SECONDS
        workers = request.num_workers if request.num_workers is not None else most * workers_pay
        if (most := min(most, workers + 1)) == 1:
            log.warning("%s Auto takes one copy, which needs no worker.", finding("process"))
    request = dataclasses.replace(
        request,
        seconds=request.seconds and max(request.seconds - (time.monotonic() - began), request.seconds / 2),
        most_copies=None if request.is_batched else max(most - 1, 1),
        has_process_for_each=needs_workers and most > 1,
        evaluates_beside=most > 1,
    )
    return request, shared_state


def _survey_summary(seen: Survey, env: Any) -> str:
    if env.resume == "restart":
        return f"it does not move hardware to time it, and assumes {seen.step_seconds:g} s for a step"
    episodes = (
        f"random episodes last {seen.episode_length:,.0f}"
        if seen.episode_length
        else f"no episode ended in {seen.steps_played:,} steps"
    )
    are_resets_slow = seen.opening_seconds > _SLOW_RESET_SECONDS and seen.episode_length
    resets = " with its share of the resets" if are_resets_slow else ""
    return f"a step takes {seen.step_seconds * 1e6:,.0f} µs{resets}, and {episodes}"


def _end_schedules_at(steps: int, document: Document) -> None:
    """Makes each schedule that has no `steps` of its own, such as a decaying learning rate, end at `steps`.

    Such a schedule would otherwise span `total_steps`, which a run with a time limit does not reach.
    """
    for name in _WITH_SCHEDULES:
        if isinstance(section := document.data.get(name), dict):
            document.data[name] = {
                key: {"steps": steps} | value if isinstance(value, dict) and "to" in value else value
                for key, value in section.items()
            }


def _keeps_plan(section: str, planned_type: Any, given_type: Any) -> bool:
    """Returns whether a section of Auto's plan still applies when the user chooses that section's `type`.

    Only `exploration` may not apply, because its planned keys are for EGreedy.
    """
    return section != "exploration" or same_type(section, "EGreedy", given_type)


def _drop_conflicts(
    sections: Sections, document: Document, schedule: ScheduleSettings, normalization: str
) -> None:
    """Drops the plan's keys that would conflict with the user's."""
    if normalization == "absolute":
        sections["env"].pop("sparse_observation")
    if "hindsight" in str(document.value("memory.type")).lower():
        sections["agent"].pop("n_step", None)
    # The dataset fills replay, so no heat-up steps of random play are needed.
    if document.data.get("dataset"):
        sections["schedule"].pop("heatup_steps", None)
    if document.value("schedule.evaluate_every") is not None or schedule.stop_at_return is not None:
        sections["schedule"].pop("evaluation_share")
    if schedule.stop_at_return is not None and not sections["schedule"]["evaluate_every"]:
        sections["schedule"].pop("evaluate_every")


def _fit_sizes(agent: dict[str, Any], num_envs: int, document: Document) -> None:
    """Keeps the planned batch size, rollout length and update count consistent with the user's settings."""

    def given(key: str) -> int:
        return value if type(value := document.value(key)) is int and value > 0 else 0

    if "train_every" in agent:
        if period := given("agent.train_every"):
            ratio = agent["updates_per_train"] / agent["train_every"]
            agent["updates_per_train"] = max(round(period * ratio), 1)
        return
    agent["batch_size"] = max(agent["batch_size"], given("network.sequence_steps"))
    if steps := given("agent.rollout_steps_per_env"):
        agent["batch_size"] = min(agent["batch_size"], steps * num_envs)
    elif agent["rollout_steps_per_env"] < (needed := steps_needed(document, num_envs)):
        agent["rollout_steps_per_env"] = 2 ** (needed - 1).bit_length()


def _fitting_agents(document: Document, spaces: Spaces, start: Any) -> list[str]:
    def fits(name: str) -> bool:
        spec = class_named("agent", name)
        needs_replay = _named_keys(document, "memory") or any(map(document.data.get, ("memory", "dataset")))
        if needs_replay and not issubclass(spec.Settings, ReplayAgentSettings):
            return False
        models = {"agent": spec.Settings, "network": spec.NetworkSettings}
        if exploration := _exploration_class(document, spec, spaces):
            if not issubclass(spec.output_kind(spaces), exploration.accepts):
                return False
            models["exploration"] = exploration.Settings
        return can_act(spec, spaces) and all(
            _named_keys(document, section) <= model.model_fields.keys() for section, model in models.items()
        )

    names = [*filter(fits, rules.AGENTS)]
    if start:
        same = [name for name in names if name == start.agent_type]
        # Of Auto's agents, only PPO and SAC can start from the actor of a different agent.
        return same or [name for name in names if name in ("PPO", "SAC")]
    return names


def _named_keys(document: Document, section: str) -> set[Any]:
    """Returns the section's keys that the user set or listed under `search`."""
    given, search = (document.data.get(name) for name in (section, "search"))
    searched = [str(key).split(".") for key in search] if isinstance(search, dict) else []
    return {*(given if isinstance(given, dict) else ())} | {
        path[1] for path in searched if path[0] == section and path[1:]
    }


def _exploration_class(document: Document, spec: Any, spaces: Spaces) -> Any:
    """Returns the exploration class, or None for an unknown name, which validation reports later."""
    name = document.value("exploration.type") or spec.defaults(spaces)["exploration"]["type"]
    with contextlib.suppress(PresetError):
        return class_named("exploration", name)
