"""Turns a preset's `Document` into `TuningParameters`.

The environment is resolved first, because the other sections depend on its spaces.
"""

import contextlib
import logging
from typing import Any

from coachlite.config.document import Document, Problem
from coachlite.config.objects import PythonObject
from coachlite.config.presets import layered
from coachlite.config.sections import (
    PLAIN_SECTIONS,
    Command,
    Found,
    Preset,
    ScheduleSettings,
    TuningParameters,
)
from coachlite.config.settings import validate
from coachlite.config.yaml_files import document_from
from coachlite.environments.batched import implied_by
from coachlite.environments.factory import EnvFactory
from coachlite.environments.given import given_instance, instance_problems, missing_objects
from coachlite.environments.probe import try_environment
from coachlite.errors import PresetError
from coachlite.loading import teams
from coachlite.loading.auto.planning import copies_for_workers, planned
from coachlite.loading.environment_limits import copies_to_try, found_episode_length, safe_copies
from coachlite.loading.learner import read_data
from coachlite.loading.registries import asks_for_auto, class_named, same_type
from coachlite.loading.validation import Validator
from coachlite.runs.folder import RunFolder
from coachlite.system.signals import noticing_compiled_hangs

log = logging.getLogger(__name__)


def resolve(
    document: Document, command: Command, spaces: Any = None, *, trains: bool = False, probes: bool = True
) -> TuningParameters:
    """Validates the document and fills in its defaults.

    Without `spaces`, the environment is made in order to read them. Passing `spaces` implies a stored run,
    so the checks that matter only for training are skipped, unless `trains` is set.
    Without `probes`, the dataset is not read and no episode is played.
    """
    trains = trains or not (spaces or command.evaluate)
    validator = Validator(document, command)
    draft = teams.assign_teams(validator, read_environment(validator, spaces))
    if document.data.get("dataset") is not None:
        is_needed = (trains and draft.spaces) or not (draft.spaces or _needs_env(document))
        draft = draft.replace(**read_data(validator, draft.spaces, loads=probes and bool(is_needed)))
    if asks_for_auto(document):
        validator.raise_problems()
        validator.document = planned(validator.document, draft, validator.start)
        env, self_play = validator.typed_settings("env"), validator.top_level_value("self_play")
        draft = teams.assign_teams(validator, draft.replace(env=env or draft.env, self_play=self_play))
    parameters = teams.resolve_teams(validator, draft, trains=trains)

    if trains and probes and parameters.env:
        acts = not class_named("agent", parameters.agent.type).learns_offline
        is_new = not (command.run_dir and RunFolder(command.run_dir).holds_run())
        if acts and is_new:
            found = found_episode_length(EnvFactory.of(parameters), parameters.schedule, parameters.agent)
            parameters = parameters.updated(found)
        if acts and (with_more_copies := _with_more_copies(parameters, validator.document)):
            return with_more_copies
        changes = safe_copies(EnvFactory.of(parameters), parameters.schedule, validator.document, trains=acts)
        parameters = parameters.updated(changes)
    for level, message in dict.fromkeys(validator.notices) if trains else ():
        log.log(level, "%s", message)
    return parameters


def read_environment(validator: Validator, spaces: Any = None) -> TuningParameters:
    """Returns parameters without the agent's sections. Makes the environment unless `spaces` are given."""
    top_level, given = validator.top_level(), validator.document.data.get("env")
    sections: dict[str, Any] = {
        name: validator.settings(name, model) or model()
        for name, model in PLAIN_SECTIONS.items()
        if name != "schedule"
    }
    if not spaces and isinstance(given, dict):
        if teams.retyped_as_game(validator):
            return read_environment(validator)
        is_gym = same_type("env", "Gym", given.get("type", "Gym"))
        validator.defaults["env"] |= copies_for_workers(validator.document)
        validator.defaults["env"] |= implied_by(given.get("level")) if is_gym else {}
    env = validator.typed_settings("env") if _needs_env(validator.document) else None
    can_be_made = env and not spaces and _has_its_objects(validator, env)
    # Some environments read the `schedule` section, so validate a provisional one now. The final one depends
    # on the agent's defaults, which are not known yet.
    schedule = validate(ScheduleSettings, validator.section("schedule"), (), []) or ScheduleSettings()
    preset = Preset(**top_level, **sections, env=env, schedule=schedule.completed())
    draft = TuningParameters(preset, validator.command, Found(spaces=spaces))
    if can_be_made:
        with noticing_compiled_hangs():
            spaces, problems = try_environment(EnvFactory.of(draft))
        if teams.retyped_as_game(validator, problems):
            return read_environment(validator)
        validator.problems += problems
    return draft.replace(spaces=spaces)


def _needs_env(document: Document) -> bool:
    return document.data.get("env") is not None or document.data.get("dataset") is None


def _has_its_objects(validator: Validator, env: Any) -> bool:
    """Checks that any Python objects in `env` are present and suit its settings. Returns whether they do."""
    data = validator.document.data
    problems = [*missing_objects(env, for_evaluation=False), *missing_objects(env, for_evaluation=True)]
    if isinstance(validator.section("env").get("level"), PythonObject) and type(env.level) is str:
        problems = [Problem.at("env.level", f"env.type {env.type} takes a name here, not an object")]
    schedule = data.get("schedule") or {}
    if given_instance(env.level) is not None and isinstance(schedule, dict):
        problems += instance_problems(env, schedule)
        if not problems:
            data["schedule"] = schedule | {"evaluate_every": 0}
    validator.problems += problems
    return not problems


def _with_more_copies(parameters: TuningParameters, document: Document) -> TuningParameters | None:
    """Resolves the preset again with a larger `env.num_envs` if long episodes need it, or returns None."""
    for values in copies_to_try(EnvFactory.of(parameters), parameters.schedule, parameters.agent, document):
        found = {"seed": parameters.seed, "env.episode_steps": parameters.env.episode_steps}
        with_values = layered(document, document_from(values | found, "the default"), same_type)
        with contextlib.suppress(PresetError):
            more = resolve(with_values, parameters.command, parameters.spaces, trains=True)
            log.info(
                "Episodes are long, so env.num_envs is %d. With one copy, each update would see only "
                "one part of an episode.",
                more.env.num_envs,
            )
            return more
    return None
