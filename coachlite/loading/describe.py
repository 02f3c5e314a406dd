"""Generates the starter preset for `coachlite init`, and the JSON Schema for editors."""

import inspect
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic.json_schema import models_json_schema

from coachlite.config.dataset import DatasetSettings
from coachlite.config.sections import (
    PLAIN_SECTIONS,
    SECTIONS,
    Command,
    GeneralSettings,
    TuningParameters,
)
from coachlite.config.settings import Settings
from coachlite.config.yaml_files import to_yaml
from coachlite.loading import sets
from coachlite.loading.auto.rules import DEFAULT_SECONDS, ON_POLICY
from coachlite.loading.reading import read_source
from coachlite.loading.registries import REGISTRIES, class_named, is_auto_name, usable_classes
from coachlite.loading.resolve import resolve

# Editors parse `100_000`, and sometimes `1e-4`, as a string, so the schema accepts such strings as numbers.
_NUMBER_AS_TEXT = r"^[-+]?[0-9][0-9_]*\.?[0-9_]*([eE][-+]?[0-9]+)?$"


def summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").partition("\n")[0]


def description(model: type[Settings], key: str) -> str:
    return " ".join((model.model_fields[key].description or "").split())


def inline(value: Any) -> str:
    """Formats a value as YAML on a single line."""
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{inline(key)}: {inline(item)}" for key, item in value.items() if item is not None)
            + "}"
        )
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inline, value))}]"
    return to_yaml({"value": value}).removeprefix("value:").strip()


def load_starter(agent: str, level: str | None) -> TuningParameters:
    """Resolves the defaults for `coachlite init`. An offline agent gets a placeholder for its dataset."""
    # Auto's starter preset shows only the `env` section, so any real agent can stand in for Auto here.
    agent = ON_POLICY if is_auto_name(agent) else agent
    spec = class_named("agent", agent)
    level = level or ("CartPole-v1" if "discrete" in spec.action_kinds else "Pendulum-v1")
    dataset = {"dataset": {"path": "log.csv"}} if spec.learns_offline else {}
    document = read_source({"env": {"level": level}, **dataset, "agent": {"type": agent}})
    return resolve(document, Command(), probes=False)


def starter_preset(agent: str, level: str | None, folder: Path) -> str:
    """Returns the text of a preset to save in `folder`. Optional keys are comments that show defaults."""
    parameters = load_starter(agent, level)
    imports = [os.path.relpath(file, folder) for file in parameters.imports]
    if is_auto_name(agent):
        return _auto_starter_preset(parameters.env, parameters.spaces, imports)
    lines = [
        f"# {parameters.agent.type} on {parameters.env.level or parameters.env.type}.",
        "# Remove the # before a setting to change it from its default.",
        "# If you set a key in the reward's units, such as v_min or a temperature, set normalize_* too.",
        "",
        "# seed: 0",
        *([f"imports: {inline(imports)}"] if imports else []),
    ]
    for name in SECTIONS:
        if (settings := getattr(parameters, name)) is not None:
            lines += ["", f"{name}:", *_starter_lines(settings)]
    return "\n".join(lines) + "\n"


def _auto_starter_preset(env: Any, spaces: Any, imports: list[str]) -> str:
    """Returns the starter preset for Auto. It lists no defaults, since Auto chooses them when it plans."""
    lines = [
        "# Auto chooses the agent and its settings. Any key that you add wins.",
        "# `coachlite check` on this file shows its choices, and every key.",
        *([f"imports: {inline(imports)}"] if imports else []),
        *_env_lines(env, spaces),
        "agent: {type: Auto}",
        f"schedule: {inline({'budget_seconds': round(DEFAULT_SECONDS)})}",
    ]
    return "\n".join(lines) + "\n"


def _env_lines(env: Any, spaces: Any) -> list[str]:
    if env.type != "Gym":
        return [f"env: {inline({'type': env.type, 'level': env.level})}"]
    if comment := sets.selection_comment(spaces):
        return ["env:", f"  level: {inline(env.level)}", f"  {comment}"]
    return [f"env: {inline({'level': env.level})}"]


def _starter_lines(settings: Settings) -> Iterator[str]:
    for key, value in settings.model_dump().items():
        is_live = key in ("type", "level", "path", "total_steps") and value is not None
        line = f"  {'' if is_live else '# '}{key}: {inline(value)}"
        first, *rest = textwrap.wrap(description(type(settings), key), 72) or [""]
        yield f"{line:<36}  # {first}".removesuffix("# ").rstrip()
        yield from (f"{'':<36}  # {more}" for more in rest)


def preset_schema() -> dict[str, Any]:
    classes = {section: usable_classes(section) for section in REGISTRIES}
    networks = list(dict.fromkeys(agent.NetworkSettings for agent in classes["agent"].values()))
    typed = [cls.Settings for by_name in classes.values() for cls in by_name.values()]
    models: dict[type[Settings], None] = dict.fromkeys(
        [GeneralSettings, DatasetSettings, *PLAIN_SECTIONS.values(), *networks, *typed]
    )
    references, schema = models_json_schema([(model, "validation") for model in models])
    definitions = _with_numbers_as_text(schema["$defs"])

    def reference(model: type[Settings]) -> dict[str, Any]:
        return references[model, "validation"]

    for model in (*typed, DatasetSettings):  # no key is required, since `extends` or a default may supply it
        definitions[reference(model)["$ref"].rpartition("/")[2]].pop("required", None)
    properties = definitions.pop("GeneralSettings")["properties"]
    properties["extends"] = {"type": "string", "description": "Another preset, by path or bundled name."}
    properties["imports"] = {"anyOf": [properties["imports"], {"type": "string"}]}
    properties["callbacks"]["items"] = {"anyOf": [{"type": "string"}, properties["callbacks"]["items"]]}
    sections = {name: reference(model) for name, model in PLAIN_SECTIONS.items()}
    sections["dataset"] = reference(DatasetSettings)
    sections["network"] = {"anyOf": [reference(model) for model in networks]}
    for section, by_name in classes.items():
        spellings = {
            name: [name, *(a for a, known in REGISTRIES[section].aliases.items() if known == name)]
            for name in by_name
        }
        sections[section] = {
            "type": "object",
            # The types are only examples, since a preset's imports may register more types.
            "properties": {"type": {"type": "string", "examples": list(by_name)}},
            "allOf": [
                {"if": _has_type(spellings[name], by_default=name == "Gym"), "then": reference(cls.Settings)}
                for name, cls in by_name.items()
            ],
            # If the section names no type, accept any key that at least one of the types has.
            "if": {"required": ["type"]},
            "else": {
                "propertyNames": {
                    "enum": sorted({key for cls in by_name.values() for key in cls.Settings.model_fields})
                }
            },
        }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "coachlite preset",
        "type": "object",
        "properties": properties
        | {name: {"anyOf": [section, {"type": "null"}]} for name, section in sections.items()},
        "additionalProperties": False,
        "$defs": definitions,
    }


def _with_numbers_as_text(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_numbers_as_text(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") in ("integer", "number"):
        return schema | {"type": [schema["type"], "string"], "pattern": _NUMBER_AS_TEXT}
    return {key: _with_numbers_as_text(value) for key, value in schema.items()}


def _has_type(spellings: list[str], *, by_default: bool) -> dict[str, Any]:
    any_case = [
        "".join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in word)
        for word in (*spellings, "Agent")
    ]
    pattern = f"^({'|'.join(any_case[:-1])})({any_case[-1]})?$"
    return {"properties": {"type": {"pattern": pattern}}, "required": [] if by_default else ["type"]}
