"""Resolves one team's agent, network, exploration and memory. A single agent counts as one team."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from coachlite.agents.registry import AGENTS
from coachlite.config import imports
from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.dataset import DatasetSettings
from coachlite.config.document import Document, Problem
from coachlite.config.network import LARGE_CNNS
from coachlite.config.sb3_names import sb3_keys_within
from coachlite.config.search import search_problems, settings_by_key
from coachlite.config.sections import ScheduleSettings, TuningParameters
from coachlite.datasets.dataset import Dataset, load_dataset, locate
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError
from coachlite.loading import checks, sets
from coachlite.loading.defaults import Defaults, chosen_torso, compute_defaults, torso_problems, with_frames
from coachlite.loading.footprint import footprint_problems
from coachlite.loading.validation import Validator
from coachlite.system.process import load_tensorflow, refuse_other_backend


def read_data(validator: Validator, spaces: Spaces | None, *, loads: bool) -> dict[str, Any]:
    """Returns the validated `dataset` section. With `loads`, also reads and returns `data` and `spaces`."""
    settings = validator.settings("dataset", DatasetSettings)
    if settings and loads:
        with validator.reporting_at("dataset", "path"):
            framed = partial(with_frames, validator.document, start=validator.start)
            settings, data = load_data(settings, validator.document, spaces, framed)
            return {"dataset": settings, "data": data, "spaces": data.spaces}
    return {"dataset": settings}


def load_data(
    settings: DatasetSettings, document: Document, spaces: Spaces | None, framed: Callable[[Spaces], Spaces]
) -> tuple[DatasetSettings, Dataset]:
    """Reads the dataset. The returned settings have an absolute path, so they work from any folder."""
    folder = document.origin(("dataset", "path")).folder
    path = (folder / settings.path).absolute()
    # On a cluster node, `readable` is the copy of the dataset that was sent to the node.
    readable = imports.located(path)
    if not readable.exists():
        path = readable = locate(settings.path, folder)
    dataset = load_dataset(settings.model_copy(update={"path": str(readable)}), spaces, adapt=framed)
    if not len(dataset.transition_rows(settings.held_out)[0]):
        raise PresetError(f"with held_out at {settings.held_out}, no transition is left to learn from")
    found: dict[str, Any] = {"path": str(path.resolve())}
    # The columns are recorded so that `coachlite estimate` reads another log's columns in the same order.
    if dataset.observation_columns:
        found["columns"] = settings.columns.model_copy(update={"observation": dataset.observation_columns})
    return settings.model_copy(update=found), dataset


def capacity_problems(
    settings: DatasetSettings | None, data: Dataset | None, memory: Any
) -> Iterator[Problem]:
    """Reports a replay memory that is too small for the dataset that will fill it."""
    if settings and data and memory:
        needed = len(data.transition_rows(settings.held_out)[0])
        if needed > memory.capacity:
            message = f"the dataset's {needed:,} transitions do not fit into {memory.capacity:,}"
            yield Problem.at("memory.capacity", message)


def resolve_learner(validator: Validator, draft: TuningParameters, *, trains: bool) -> TuningParameters:
    """Returns `draft` with the agent's sections added, or raises if the preset has any problem.

    `draft` is the parameters as resolved so far, which include the team's `env` section and spaces.
    """
    document, sections = validator.document, {}
    torso = chosen_torso(document, draft.spaces, validator.start)
    _prepare_for_keras(document.value("agent.type"), torso)
    if spec := validator.class_of("agent"):
        name, spaces = validator.type_of("agent"), draft.spaces
        if spaces:
            validator.problems += checks.action_problems(name, spec, spaces, document)
            validator.problems += torso_problems(torso, spaces, draft.env)
        if not (spaces and checks.can_act(spec, spaces)):  # use stand-in spaces, to check the other sections
            spaces = checks.example_spaces(spec)
        defaults = Defaults(validator, spec, draft.env, spaces, torso, draft.normalization)
        sections = _agent_sections(validator, spec, spaces, defaults, torso)
    schedule = validator.settings("schedule", ScheduleSettings)
    validator.raise_problems()

    assert schedule
    env = sections["env"]
    parameters = draft.replace(**sections, schedule=schedule.completed(env.num_envs if env else 1))
    learner = parameters.learner
    validator.problems += checks.conflicts(spec, learner, parameters.schedule, evaluates=draft.evaluate)
    validator.problems += capacity_problems(parameters.dataset, parameters.data, learner.memory)
    if trains and parameters.search:
        validator.problems += search_problems(parameters.search, settings_by_key(parameters.preset))
    if trains:
        validator.problems += footprint_problems(learner, parameters.schedule, document)
    if learner.memory:
        validator.problems += validator.class_of("memory").conflicts(parameters)
    validator.raise_problems()

    if trains:
        validator.notices += checks.exploration_notices(learner)
        validator.notices += [(logging.INFO, advice) for advice in sets.selection_advice(learner.spaces)]
        validator.notices += checks.unused_key_notices(validator, spec, learner, parameters.preset)
    return parameters.replace(**compute_defaults(learner, parameters.compute))


def _prepare_for_keras(agent_type: Any, torso: str) -> None:
    """Starts TensorFlow if the preset has a user's agent or torso, since validating those imports Keras."""
    refuse_other_backend()
    if ":" in torso or AGENTS.canonical(agent_type) not in (None, *AGENTS.built_in):
        load_tensorflow(for_convolutions=torso in LARGE_CNNS)


def _agent_sections(
    validator: Validator, spec: Any, spaces: Spaces, defaults: Defaults, torso: str
) -> dict[str, Any]:
    data, name = validator.document.data, validator.type_of("agent")
    validator.defaults |= defaults.sections
    sections = {
        "env": defaults.env,
        "agent": validator.typed_settings("agent"),
        "network": validator.settings("network", spec.NetworkSettings, torso=torso),
    }
    if sections["agent"] and sections["agent"].batch_transform and not validator.command.evaluate:
        with validator.reporting_at("agent", "batch_transform"):
            if not callable(imports.resolve(sections["agent"].batch_transform)):
                raise PresetError("expected a function f(batch, rng)")
    validator.problems += checks.section_problems(name, spec, data)

    if not spec.learns_offline:
        exploration = validator.typed_settings("exploration")
        sections["exploration"] = exploration and defaults.fitted_exploration(exploration)
        if exploration_class := validator.class_of("exploration"):
            validator.problems += checks.exploration_problems(
                name, spec.output_kind(spaces), exploration_class
            )
        if issubclass(spec.Settings, ReplayAgentSettings):
            sections["memory"] = validator.typed_settings("memory")
    elif data.get("env") is None:  # an offline agent needs no env, so drop the problems about a missing env
        validator.problems = [problem for problem in validator.problems if problem.path[:1] != ("env",)]
    for refused in {"exploration", "memory"} - sections.keys():
        validator.problems += sb3_keys_within((refused,), data.get(refused))
    return sections
