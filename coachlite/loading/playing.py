"""Presets that are only played, by a person or by a trained policy, and so need less than training does."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coachlite.config.document import Document
from coachlite.config.env import EnvSettings
from coachlite.config.presets import layered, with_bases
from coachlite.config.sections import PLAIN_SECTIONS, Command, Found, Preset, TuningParameters
from coachlite.config.settings import validate
from coachlite.config.yaml_files import document_from
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import Game, stored_spaces
from coachlite.errors import PresetError
from coachlite.loading.environment import try_environment
from coachlite.loading.load import load_preset
from coachlite.loading.reading import Source, overridden, read_source
from coachlite.loading.registries import same_type
from coachlite.loading.resolve import Resolver
from coachlite.loading.teams import with_teams
from coachlite.runs.folder import RunFolder, explaining_missing_files

# An override of one of these may change how the policy acts, or be one that only the agent can refuse.
_AGENTS_SECTIONS = ("agent", "network", "exploration", "memory", "dataset", "normalization", "search")


def _document(source: Source, overrides: Mapping[str, Any]) -> Document:
    return layered(read_source(source), with_bases(document_from(overrides, "--set"), same_type), same_type)


def asks_for_keyboard(source: Source, overrides: Mapping[str, Any]) -> bool:
    """Whether `env.human_control` is on. A faulty preset is left for `load_preset` to report."""
    try:
        env = _document(source, overrides).data.get("env") if source else None
    except PresetError:
        return False
    given = env.get("human_control") if isinstance(env, dict) else None
    settings = validate(EnvSettings, {"human_control": given}, (), [])
    return settings is not None and settings.human_control


def load_for_playing(source: Source, overrides: Mapping[str, Any]) -> TuningParameters:
    return _PlayingResolver(_document(source, overrides), Command(evaluate=True)).resolve_environment()


def load_for_evaluating(run_dir: Path, overrides: Mapping[str, Any], checkpoint: str) -> TuningParameters:
    """Without the agent's sections, and so without TensorFlow, if the checkpoint can play by itself."""
    run = RunFolder(run_dir)
    state = run.checkpoints.load_policy(checkpoint)
    if state["description"] and run.preset.is_file():
        stored = _stored(run_dir)
        as_trained = copy.deepcopy(_for_the_agent(stored))
        document = overridden(stored, overrides)
        if _for_the_agent(document) == as_trained:
            with explaining_missing_files(run_dir):
                resolver = _PlayingResolver(document, _command(run_dir, checkpoint))
                return resolver.resolve_without_agent(stored_spaces(state["spaces"]))
    return load_preset(None, overrides=overrides, run_dir=run_dir, evaluate=True, checkpoint=checkpoint)


def _for_the_agent(document: Document) -> list[Any]:
    def value(section: str, key: str) -> Any:
        return keys.get(key) if isinstance(keys := document.data.get(section), dict) else None

    return [
        *map(document.data.get, _AGENTS_SECTIONS),
        value("env", "normalize_observation"),
        str(value("compute", "device")).lower() == "gpu",
    ]


def _stored(run_dir: Path) -> Document:
    if not RunFolder(run_dir).preset.is_file():
        raise PresetError(f"{run_dir} has no preset.yaml.")
    document = read_source(run_dir)
    if isinstance(compute := document.data.get("compute"), dict):
        compute.pop("device", None)  # a policy that was trained on a GPU plays anywhere
    return document


def _command(run_dir: Path, checkpoint: str) -> Command:
    return Command(name=run_dir.resolve().name, run_dir=run_dir, evaluate=True, checkpoint=checkpoint)


class _PlayingResolver(Resolver):
    def resolve_without_agent(self, spaces: Spaces) -> TuningParameters:
        self._refuse_unknown_keys()
        general, data = self._general(), self.document.data
        env = self._typed("env")[1] if data.get("env") is not None or data.get("dataset") is None else None
        sections: dict[str, Any] = {
            name: validate(model, data.get(name), (name,), self.problems)
            for name, model in PLAIN_SECTIONS.items()
        }
        if self.problems:
            raise self.document.error(self.problems)
        sections["schedule"] = sections["schedule"].completed(env.num_envs if env else 1)
        parameters = TuningParameters(
            Preset(**general, **sections, env=env), self.command, Found(spaces=spaces)
        )
        return with_teams(parameters, spaces, self.document) if isinstance(spaces, Game) else parameters

    def resolve_environment(self) -> TuningParameters:
        self._refuse_unknown_keys()
        general, env = self._general(), self._typed("env")[1]
        if not self.problems:
            shown: dict[str, Any] = {"schedule": {"evaluate_every": 0}, "visualization": {"render": True}}
            sections: dict[str, Any] = {
                name: model(**shown.get(name, {})) for name, model in PLAIN_SECTIONS.items()
            }
            parameters = TuningParameters(Preset(**general, **sections, env=env), self.command)
            spaces, self.problems = try_environment(parameters)
            if isinstance(spaces, Game):
                raise PresetError("`play` is for a single agent, and this environment has several.")
            if spaces:
                return parameters.replace(spaces=spaces)
        raise self.document.error(self.problems)
