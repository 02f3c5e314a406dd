"""The commands that train nothing: `check`, `list`, `init` and `schema`."""

import json
from pathlib import Path
from typing import Any

import click

from coachlite.cli.common import Output, command, json_option, set_option
from coachlite.errors import PresetError, UserCodeError, install_advice

_SECTION_OF = {"agents": "agent", "envs": "env", "exploration": "exploration", "memories": "memory"}
_KINDS = ("presets", *_SECTION_OF)


@command("check", "coachlite check preset.yaml --set agent.learning_rate=1e-3")
@click.argument("preset")
@set_option
@json_option
def check(out: Output, preset: str, overrides: dict[str, Any]) -> None:
    """Validate a preset, play a few random steps, and print it with every default filled in."""
    from coachlite.config.yaml_files import to_yaml
    from coachlite.environments.probe import dry_run
    from coachlite.loading.load import load_preset

    try:
        parameters = load_preset(preset, overrides=overrides)
    except UserCodeError as error:
        # The environment failed while `Auto` probed it. For `check`, that counts as bad input.
        raise PresetError(str(error)) from error
    dry_run(parameters)
    resolved = parameters.to_preset()
    out.result(resolved, to_yaml(resolved).removesuffix("\n"))


@command("list", "coachlite list agents")
@click.argument("kind", required=False, type=click.Choice(_KINDS, case_sensitive=False))
@json_option
def list_(out: Output, kind: str | None) -> None:
    """Show the presets, agents, environments, exploration types and memories that are available."""
    listed = {name: _entries(name) for name in ([kind] if kind else _KINDS)}
    lines = []
    for of, entries in listed.items():
        width = max(map(len, entries), default=0)
        rows = [f"{name:<{width}}  {entry['description']}{_status(entry)}" for name, entry in entries.items()]
        lines += rows if kind else [f"{of}:", *(f"  {row}" for row in rows)]
    data = [{"name": name, "kind": of, **entry} for of in listed for name, entry in listed[of].items()]
    out.result(data, "\n".join(lines))


def _entries(kind: str) -> dict[str, dict[str, Any]]:
    if kind == "presets":
        from coachlite.config.presets import bundled_presets

        # A bundled preset opens with a comment that describes it.
        return {
            name: {"description": path.read_text("utf-8").partition("\n")[0].lstrip("# ")}
            for name, path in bundled_presets().items()
        }
    from coachlite.loading.auto.planning import SUMMARY
    from coachlite.loading.describe import summary
    from coachlite.loading.registries import AUTO, usable_classes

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
def init(out: Output, agent: str, level: str | None, output: Path | None) -> None:
    """Print a commented starter preset."""
    from coachlite.loading.describe import starter_preset

    text = starter_preset(agent, level, output.parent if output else Path())
    if output is None:
        out.stream.write(text)
        return
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if error.filename is None:  # the file was created, but writing to it failed
            output.unlink()
        raise PresetError(f"Cannot create {output}: {error.strerror}.") from None


@command("schema", "coachlite schema > preset.schema.json")
def schema(out: Output) -> None:
    """Print the JSON Schema of presets, for completion in an editor."""
    from coachlite.loading.describe import preset_schema

    out.print(json.dumps(preset_schema(), indent=2))
