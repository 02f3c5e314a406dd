"""A run's preset, summary and policy, with private values withheld so that they can be shared."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from coachlite.config.document import leaves
from coachlite.config.env import EnvSettings, WrapperSettings
from coachlite.config.imports import is_path, module_name
from coachlite.config.sections import TuningParameters
from coachlite.config.teams import with_teams
from coachlite.config.withholding import shareable, shareable_text
from coachlite.config.yaml_files import read_document, to_yaml
from coachlite.environments.factory import ENV_TYPES
from coachlite.memories.replay import MEMORIES
from coachlite.policy.exploration.registry import EXPLORATIONS
from coachlite.runs.archive import write_archive
from coachlite.runs.checkpoints import POLICY, policies_by_team
from coachlite.runs.files import write_bytes, write_record
from coachlite.runs.folder import RunFolder

Data = dict[str, Any]

# The bundled agents' settings whose values are text. These hold no secrets, so they can be shared.
_CHOICES = {"type", "policy_value", "shape"}


def shareable_preset(preset: Data, disclose: Sequence[str]) -> Data:
    """Returns the preset with its private values withheld.

    File paths in `imports` are replaced by module names, so that they do not reveal the user's folders.
    """
    shared = shareable(preset, disclose, [*_own_settings(preset), *_own_agents_text(preset)])
    if isinstance(entries := preset.get("imports"), list) and "imports" not in disclose:
        shared["imports"] = [module_name(entry) if is_path(entry) else entry for entry in map(str, entries)]
    return shared


def _own_settings(preset: Data) -> list[str]:
    """Returns the preset keys that are specific to a user-defined environment, exploration or memory.

    Their values are withheld, as they may hold secrets.
    """
    keys = []
    for name, registry in ("env", ENV_TYPES), ("exploration", EXPLORATIONS), ("memory", MEMORIES):
        section = preset.get(name)
        if isinstance(section, dict) and section.get("type") not in (None, *registry.built_in):
            common = EnvSettings.model_fields if name == "env" else ("type",)
            searched = (key.split(".") for key in preset.get("search") or ())
            given = [*section, *(path[1] for path in searched if path[0] == name and path[1:])]
            keys += [f"{name}.{key}" for key in given if key not in common]
    return keys


def _own_agents_text(preset: Data) -> list[str]:
    """Returns the keys of a user-defined agent's settings that contain text, which may be secret."""
    agents = (holder.get("agent") for holder in with_teams(preset))
    texts = (path for agent in agents for path, value in leaves(agent) if isinstance(value, str))
    return [f"agent.{path[0]}" for path in texts if path and _CHOICES.isdisjoint(path)]


def disclosed_keys(parameters: TuningParameters) -> list[str]:
    """Returns the preset keys whose values may be shared.

    They are the keys in `visualization.disclose`, and agent settings whose value is a `Literal` option.
    """
    agents = {f"teams.{name}.agent": learner.agent for name, learner in parameters.learners.items()}
    keys = list(parameters.visualization.disclose)
    for at, agent in ({"agent": parameters.agent} | agents).items():
        fields = type(agent).model_fields.items() if agent else ()
        keys += [f"{at}.{key}" for key, field in fields if getattr(agent, key) in _words_of(field.annotation)]
    return keys


def _words_of(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [word for argument in get_args(annotation) for word in _words_of(argument)]


def shareable_summary(summary: Data, disclose: Sequence[str]) -> Data:
    """Withholds a summary's private values, and the reason for a failure, which may quote a secret."""
    private = ["summary.stop_reason"] if summary.get("status") == "failed" else []
    return shareable(summary, disclose, private, at="summary")


def shareable_policy(policy: Data, shared_preset: Data, disclose: Sequence[str]) -> Data:
    """Returns a copy of a checkpoint's policy with private text withheld. Its actions are unaffected."""
    shared = copy.deepcopy(policy)
    if "evaluation" in shared:
        shared["evaluation"] = shareable(shared["evaluation"], disclose, at="summary.best_evaluation")
    wrappers = (shared_preset.get("env") or {}).get("wrappers", ())
    for own in policies_by_team(shared).values():
        for key, at in ("settings", ""), ("agent_settings", "agent"):
            if key in own:
                own[key] = shareable(own[key], disclose, at=at)
        if own["description"]:
            settings = own["description"]["settings"]
            settings["wrappers"] = tuple(str(WrapperSettings.model_construct(**each)) for each in wrappers)
            settings["gymnasium_id"] = shareable_text(settings["gymnasium_id"])
    return shared


def write_uploads(run_dir: Path, target: Path, disclose: Sequence[str]) -> dict[str, Path]:
    """Writes the files to upload to MLflow or W&B into `target`, and maps their relative names to paths.

    The files are laid out as a run folder, so that `load_policy` can open them once they are downloaded.
    """
    run, summary = RunFolder(run_dir), run_dir / "summary.json"
    if not (run.preset.exists() and summary.exists()):
        return {}
    preset = shareable_preset(read_document(run.preset).data, disclose)
    write_bytes(target / run.preset.name, to_yaml(preset).encode())
    write_record(target / summary.name, shareable_summary(json.loads(summary.read_bytes()), disclose))
    for checkpoint in (*run.checkpoints.newest_first()[:1], run.checkpoints.best):
        if (file := checkpoint / POLICY).exists():
            policy = shareable_policy(run.checkpoints.load_policy(str(checkpoint)), preset, disclose)
            write_archive(target / file.relative_to(run.path), policy)
    return {file.relative_to(target).as_posix(): file for file in sorted(target.rglob("*")) if file.is_file()}
