"""Presets for a person to play, of which only the environment matters."""

from collections.abc import Mapping
from typing import Any

from coachlite.config.document import Document
from coachlite.config.env import EnvSettings
from coachlite.config.presets import layered, with_bases
from coachlite.config.sections import PLAIN_SECTIONS, TuningParameters
from coachlite.config.settings import validate
from coachlite.config.yaml_files import document_from
from coachlite.errors import PresetError
from coachlite.loading.load import Source, _read
from coachlite.loading.registries import same_type
from coachlite.loading.resolve import Resolver


def _document(source: Source, overrides: Mapping[str, Any]) -> Document:
    return layered(_read(source), with_bases(document_from(overrides, "--set"), same_type), same_type)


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
    return _PlayingResolver(_document(source, overrides), {"evaluate": True}).resolve_environment()


class _PlayingResolver(Resolver):
    def resolve_environment(self) -> TuningParameters:
        self._refuse_unknown_keys()
        general, env = self._general(), self._typed("env")[1]
        if not self.problems:
            shown: dict[str, Any] = {"schedule": {"evaluate_every": 0}, "visualization": {"render": True}}
            sections: dict[str, Any] = {
                name: model(**shown.get(name, {})) for name, model in PLAIN_SECTIONS.items()
            }
            parameters = TuningParameters(**general, **sections, env=env, **self.invocation)
            if spaces := self._read_spaces(parameters):
                return parameters.replace(spaces=spaces)
        raise self.document.error(self.problems)
