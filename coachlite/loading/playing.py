"""Loading a preset without its agent, for a person or a trained policy to play."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coachlite.config.document import Document
from coachlite.config.env import EnvSettings
from coachlite.config.sections import SECTIONS, Command, ScheduleSettings, TuningParameters
from coachlite.config.settings import validate
from coachlite.environments.spaces.game import require_single_agent, stored_spaces
from coachlite.errors import PresetError
from coachlite.loading import teams
from coachlite.loading.load import load_preset
from coachlite.loading.policies import open_run
from coachlite.loading.reading import Source, overridden, read_source, read_to_play
from coachlite.loading.resolve import read_environment
from coachlite.loading.validation import Validator
from coachlite.runs.folder import RunFolder, explaining_missing_files

# If one of these is overridden, the agent is needed: the policy may change, or the value be invalid.
_KEYS_FOR_THE_AGENT = (
    "agent",
    "network",
    "exploration",
    "memory",
    "dataset",
    "normalization",
    "search",
    "env.normalize_observation",
)


def asks_for_keyboard(source: Source, overrides: Mapping[str, Any]) -> bool:
    """Whether `env.human_control` is on. A faulty preset is left for `load_preset` to report."""
    try:
        env = overridden(read_source(source), overrides).data.get("env") if source else None
    except PresetError:
        return False
    given = env.get("human_control") if isinstance(env, dict) else None
    settings = validate(EnvSettings, {"human_control": given}, (), [])
    return settings is not None and settings.human_control


def load_for_playing(source: Source, overrides: Mapping[str, Any]) -> TuningParameters:
    """The preset for a person at the keyboard. Only its `env` and top-level keys are used."""
    document = overridden(read_source(source), overrides)
    document.data = {
        key: value for key, value in document.data.items() if key == "env" or key not in SECTIONS
    }
    document.data |= {"schedule": {"evaluate_every": 0}, "visualization": {"render": True}}
    validator = Validator(document, Command(evaluate=True))
    parameters = read_environment(validator)
    validator.raise_problems()
    require_single_agent(parameters.spaces, "`play` is for a single agent, and this environment has several.")
    return parameters


def load_for_evaluating(run_dir: Path, overrides: Mapping[str, Any], checkpoint: str) -> TuningParameters:
    """Leaves out the agent's sections if the checkpoint's policy can play without the agent."""
    run = RunFolder(run_dir)
    state = run.checkpoints.load_policy(checkpoint)
    if state["description"] and run.preset.is_file():
        stored = read_to_play(run_dir)
        as_trained = copy.deepcopy(_values_for_the_agent(stored))
        document = overridden(stored, overrides)
        if _values_for_the_agent(document) == as_trained:
            command = Command(
                name=run_dir.resolve().name,
                run_dir=run_dir,
                evaluate=True,
                checkpoint=checkpoint,
                open_run=open_run,
            )
            with explaining_missing_files(run_dir):
                return _without_agent(Validator(document, command), stored_spaces(state["spaces"]))
    return load_preset(None, overrides=overrides, run_dir=run_dir, evaluate=True, checkpoint=checkpoint)


def _values_for_the_agent(document: Document) -> list[Any]:
    wants_gpu = str(document.value("compute.device")).lower() == "gpu"
    return [*map(document.value, _KEYS_FOR_THE_AGENT), wants_gpu]


def _without_agent(validator: Validator, spaces: Any) -> TuningParameters:
    draft = teams.with_teams(validator, read_environment(validator, spaces))
    schedule = validator.settings("schedule", ScheduleSettings)
    validator.raise_problems()
    assert schedule
    return draft.replace(schedule=schedule.completed(draft.env.num_envs if draft.env else 1))
