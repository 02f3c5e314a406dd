"""The commands that train nothing: `check`, `list`, `init` and `schema`."""

import os
from pathlib import Path
from typing import Any, TextIO

import click

from coachlite.cli.common import command, json_option, overrides_from, print_json, set_option
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.extras import install_advice

_SECTION_OF = {"agents": "agent", "envs": "env", "exploration": "exploration", "memories": "memory"}
_KINDS = ("presets", *_SECTION_OF)


@command("check", "coachlite check preset.yaml --set agent.learning_rate=1e-3")
@click.argument("preset")
@set_option
@json_option
def check(out: TextIO, preset: str, assignments: tuple[str, ...], as_json: bool) -> None:
    """Validate a preset, play a few random steps, and print it with every default filled in."""
    from coachlite.config.yaml_files import to_yaml
    from coachlite.environments.dry_run import dry_run
    from coachlite.loading.load import load_preset

    try:
        parameters = load_preset(preset, overrides=overrides_from(assignments))
    except UserCodeError as error:  # from `Auto`'s random play. To this command, any fault is bad input
        raise PresetError(str(error)) from error
    dry_run(parameters)
    resolved = parameters.to_preset()
    if as_json:
        print_json(out, resolved)
    else:
        out.write(to_yaml(resolved))


@command("list", "coachlite list agents")
@click.argument("kind", required=False, type=click.Choice(_KINDS, case_sensitive=False))
@json_option
def list_(out: TextIO, kind: str | None, as_json: bool) -> None:
    """Show what is available."""
    listed = {name: _entries(name) for name in ([kind] if kind else _KINDS)}
    if as_json:
        print_json(
            out, [{"name": name, "kind": of, **listed[of][name]} for of in listed for name in listed[of]]
        )
        return
    for of, entries in listed.items():
        width = max(map(len, entries), default=0)
        if not kind:
            print(f"{of}:", file=out)
        for name, entry in entries.items():
            print(f"{'' if kind else '  '}{name:<{width}}  {entry['description']}{_status(entry)}", file=out)


def _entries(kind: str) -> dict[str, dict[str, Any]]:
    if kind == "presets":
        from coachlite.config.presets import bundled_presets

        # A bundled preset opens with a comment that describes it.
        return {
            name: {"description": path.read_text("utf-8").partition("\n")[0].lstrip("# ")}
            for name, path in bundled_presets().items()
        }
    from coachlite.loading.auto.planning import AUTO, SUMMARY
    from coachlite.loading.describe import summary
    from coachlite.loading.registries import usable_classes

    return ({AUTO: {"description": SUMMARY}} if kind == "agents" else {}) | {
        name: {"description": summary(cls), **(_installation(cls._needed_package) if kind == "envs" else {})}
        for name, cls in usable_classes(_SECTION_OF[kind]).items()
    }


def _installation(simulator: Any) -> dict[str, Any]:
    return {"installed": simulator is None or simulator.is_installed, "extra": simulator and simulator.extra}


def _status(entry: dict[str, Any]) -> str:
    if not entry.get("extra"):
        return ""
    return (
        " Installed." if entry["installed"] else f" Not installed: it needs {install_advice(entry['extra'])}."
    )


@command("init", "coachlite init --agent SAC --level Pendulum-v1 -o preset.yaml")
@click.option("--agent", default="Auto", show_default=True, help="A name from `coachlite list agents`.")
@click.option("--level", help="A Gymnasium id, or module:Class. By default, one that suits the agent.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write to this new file.")
def init(out: TextIO, agent: str, level: str | None, output: Path | None) -> None:
    """Print a commented starter preset."""
    from coachlite.loading.auto.planning import is_auto_name
    from coachlite.loading.describe import auto_starter_preset, starter_preset
    from coachlite.loading.load import load_starter

    parameters = load_starter(agent, level)
    text = (auto_starter_preset if is_auto_name(agent) else starter_preset)(
        parameters, [os.path.relpath(file, output and output.parent) for file in parameters.imports]
    )
    if output is None:
        out.write(text)
        return
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if error.filename is None:  # the file was made, and writing failed
            output.unlink()
        raise PresetError(f"Cannot create {output}: {error.strerror}.") from None


@command("schema", "coachlite schema > preset.schema.json")
def schema(out: TextIO) -> None:
    """Print the JSON Schema of presets, for completion in an editor."""
    from coachlite.loading.describe import preset_schema

    print_json(out, preset_schema(), indent=2)
