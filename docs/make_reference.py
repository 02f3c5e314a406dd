"""Writes docs/reference.md from the settings models: python docs/make_reference.py"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from coachlite.config import sections
from coachlite.config.agent import ReplayAgentSettings
from coachlite.config.dataset import DatasetSettings
from coachlite.config.settings import Schedule, Settings, models_in
from coachlite.loading.checks import example_spaces
from coachlite.loading.describe import description, inline, summary
from coachlite.loading.registries import REGISTRIES, class_named
from coachlite.system.process import prepare_for_libraries

PAGE = Path(__file__).with_name("reference.md")
HEAD = """\
# Preset reference

This page lists every preset key and its default. [Writing a preset](presets.md) explains the format, and
`coachlite check PRESET` prints a preset with its defaults filled in. `python docs/make_reference.py`
generates this page from the code.
"""
Models = dict[str, type[Settings]]


def shown(value: Any) -> str:
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_defaults=isinstance(value, Schedule))
    return inline(int(value) if isinstance(value, float) and value.is_integer() else value)


def default_of(model: type[Settings], key: str) -> str:
    field = model.model_fields[key]
    return "required" if field.is_required() else shown(field.default)


def table(rows: list[tuple[str, str, str]]) -> Iterator[str]:
    if rows:
        yield "\n| Key | Default | Meaning |\n|---|---|---|"
    for key, default, meaning in rows:
        yield f"| `{key}` | {default if default == 'required' else f'`{default}`'} | {meaning} |"


def rows_of(model: type[Settings], key: str, default: str | None = None) -> list[tuple[str, str, str]]:
    """The key's row, and those of any keys inside it."""
    field = model.model_fields[key]
    rows = [(field.alias or key, default or default_of(model, key), description(model, key))]
    for inner in set(models_in(field.annotation)) - {Schedule}:
        rows += [(f"{key}.{name}", *rest) for name, *rest in all_rows(inner)]
    return rows


def all_rows(model: type[Settings]) -> list[tuple[str, str, str]]:
    return [row for key in model.model_fields for row in rows_of(model, key)]


def built_in(section: str) -> dict[str, Any]:
    return {name: class_named(section, name) for name in REGISTRIES[section].built_in}


def plain_section(title: str, model: type[Settings]) -> Iterator[str]:
    yield f"\n## {title}\n\n{summary(model)}"
    yield from table(all_rows(model))


def shared_keys(models: Models, at_least: int) -> dict[tuple[str, str], type[Settings]]:
    """The keys that so many types have, with one meaning. For each, a model that has it."""
    holders: dict[tuple[str, str], list[type[Settings]]] = {}
    for model in models.values():
        for key in model.model_fields:
            if key != "type":
                holders.setdefault((key, description(model, key)), []).append(model)
    return {meaning: holding[0] for meaning, holding in holders.items() if len(holding) >= at_least}


def typed_section(section: str, introduction: str) -> Iterator[str]:
    classes = built_in(section)
    shared = shared_keys({name: cls.Settings for name, cls in classes.items()}, len(classes))
    yield f"\n## {section}\n\n{introduction}"
    yield from table([row for (key, _), model in shared.items() for row in rows_of(model, key)])
    inner_rows: set[tuple[str, str, str]] = set()  # such as those of `filters`, which are listed once
    for name, cls in classes.items():
        model = cls.Settings
        own = [
            key
            for key in model.model_fields
            if key != "type"
            and default_of(model, key) != _default_in(shared.get((key, description(model, key))), key)
        ]
        yield f"\n### {name}\n\n{summary(cls)}"
        rows = [row for key in own for row in rows_of(model, key)]
        yield from table([row for row in rows if row not in inner_rows])
        inner_rows |= {row for row in rows if "." in row[0]}


def _default_in(model: type[Settings] | None, key: str) -> str | None:
    return default_of(model, key) if model else None


def defaults_of(cls: Any) -> dict[str, dict[str, Any]]:
    spaces = example_spaces(cls)
    own, scaled = cls.defaults(spaces), {} if cls.learns_offline else cls.normalized_defaults(spaces)
    return {section: own.get(section, {}) | scaled.get(section, {}) for section in own | scaled}


def raw_defaults(cls: Any) -> Iterator[str]:
    """Those that differ in a preset that works in raw units."""
    raw = cls.defaults(example_spaces(cls))
    models = {"agent": cls.Settings, "network": cls.NetworkSettings, "schedule": sections.ScheduleSettings}
    for section, model in models.items():
        own = raw.get(section, {})
        for key, value in defaults_of(cls).get(section, {}).items():
            if (default := shown(own[key]) if key in own else default_of(model, key)) != shown(value):
                yield f"`{section}.{key}: {default}`"


def agent_keys(cls: Any) -> dict[tuple[str, str], tuple[type[Settings], str]]:
    """By dotted key and meaning: the model that has the key, and this agent's default."""
    defaults = defaults_of(cls)
    keys = {}
    for section, model in (("agent", cls.Settings), ("network", cls.NetworkSettings)):
        for key in model.model_fields:
            given = defaults.get(section, {})
            if key != "type":
                default = shown(given[key]) if key in given else default_of(model, key)
                keys[f"{section}.{key}", description(model, key)] = model, default
    return keys


def agent_rows(key: str, model: type[Settings], default: str) -> list[tuple[str, str, str]]:
    section, _, name = key.partition(".")
    return [(f"{section}.{inner}", *rest) for inner, *rest in rows_of(model, name, default)]


def agents_section() -> Iterator[str]:
    classes = built_in("agent")
    keys = {name: agent_keys(cls) for name, cls in classes.items()}
    replay = [name for name, cls in classes.items() if issubclass(cls.Settings, ReplayAgentSettings)]
    offline = [name for name, cls in classes.items() if cls.learns_offline]
    groups = {
        "Every agent": list(classes),
        "Agents that learn from replay": replay,
        "Agents that learn from rollouts": [name for name in classes if name not in replay + offline],
        "Agents that learn from a dataset": offline,
    }
    yield (
        "\n## agent and network\n\n"
        'Each agent has the keys under "Every agent", the keys for the way it learns (from replay, rollouts '
        "or a dataset),\nand its own keys. An agent's entry may also have these lists:\n\n"
        '- "Defaults" gives the defaults that differ for this agent. If the agent supports several kinds of '
        "action, this page\n  shows its defaults for discrete actions.\n"
        '- "Keys as in" gives keys that are described under another agent, with this agent\'s defaults.\n'
        '- "Defaults without normalisation" apply instead if the preset is in '
        "[raw units](units.md#presets-in-raw-units).\n"
        "  They also apply if observations go to a CNN, except for keys that depend on the reward's scale, "
        "such as `v_min`.\n"
        "  SAC, TQC and CrossQ also take `network.hidden` from this list if the observation and the action "
        "have more than 16\n  entries in total."
    )
    usual: dict[str, dict[tuple[str, str], str]] = {name: {} for name in classes}
    for title, members in groups.items():
        rows = []
        for meaning, (model, _) in keys[members[0]].items():
            alike = [name for name in members if meaning in keys[name]]  # a few may describe the key anew
            all_have_it = all(any(key == meaning[0] for key, _ in keys[name]) for name in members)
            if all_have_it and len(alike) > 0.8 * len(members) and meaning not in usual[members[0]]:
                ((commonest, _),) = Counter(keys[name][meaning][1] for name in alike).most_common(1)
                rows += agent_rows(meaning[0], model, commonest)
                for name in alike:
                    usual[name][meaning] = commonest
        yield f"\n### {title}"
        yield from table(rows)
    first_with: dict[tuple[str, str], str] = {}
    for name, cls in classes.items():
        aliases = [alias for alias, known in REGISTRIES["agent"].aliases.items() if known == name]
        also = f" Also named {', '.join(aliases)}." if aliases else ""
        source = "replay" if name in replay else "a dataset" if name in offline else "rollouts"
        yield f"\n### {name}\n\n{summary(cls)}{also}"
        yield f"Learns from {source}. Actions: {', '.join(cls.action_kinds)}.\n"
        rows, by_label = [], {"Defaults": []}
        for meaning, (model, default) in keys[name].items():
            key = meaning[0]
            if meaning in usual[name]:
                by_label["Defaults"] += [f"`{key}: {default}`"] * (default != usual[name][meaning])
            elif (first := first_with.setdefault(meaning, name)) != name:
                label = f"Keys as in [{first}](#{first.lower()})"
                by_label.setdefault(label, []).append(f"`{key}: {default}`")
            else:
                rows += agent_rows(key, model, default)
        for section, values in defaults_of(cls).items():
            if section not in ("agent", "network"):
                by_label["Defaults"] += [
                    f"`{section}.{key}: {shown(value)}`" for key, value in values.items()
                ]
        by_label["Defaults without normalisation"] = list(raw_defaults(cls))
        yield from (f"- {label}: {', '.join(items)}" for label, items in by_label.items() if items)
        yield from table(rows)


def reference() -> str:
    extends = ("extends", "null", "The preset to inherit from, by name or by a path relative to this file.")
    lines = [
        HEAD,
        "## Top level",
        *table([extends, *all_rows(sections.GeneralSettings)]),
        *typed_section("env", "`type` defaults to Gym. The keys inside `filters` are listed under Gym."),
        *plain_section("dataset", DatasetSettings),
        *(line for name, model in sections.PLAIN_SECTIONS.items() for line in plain_section(name, model)),
        *plain_section("Schedules of rates", Schedule),
        *agents_section(),
        *typed_section("exploration", "The default `type` depends on the agent."),
        *typed_section("memory", "The replay buffer, for agents that have one. `type` defaults to Uniform."),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    prepare_for_libraries(verbose=False)
    PAGE.write_text(reference(), "utf-8")
