"""Finding and reading what a preset is given as: a file, a bundled name, a mapping, a run or a level."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coachlite.config.document import Document
from coachlite.config.objects import name_objects
from coachlite.config.presets import find_preset, is_level, layered, preset_name, with_bases
from coachlite.config.yaml_files import document_from
from coachlite.environments.factory import ENV_TYPES
from coachlite.environments.levels import simulator_of
from coachlite.errors import PresetError
from coachlite.loading.registries import same_type
from coachlite.loading.stored import read_as_base, read_with_newer_keys
from coachlite.runs.folder import RunFolder

Source = str | Path | Mapping[str, Any] | None


def overridden(base: Document, overrides: Mapping[str, Any]) -> Document:
    """`overrides` maps dotted keys to values, as `--set` does."""
    changes = name_objects(document_from(overrides, "--set"))
    if "extends" in changes.data:
        raise PresetError("--set: extends: only a preset can extend another; write this in its file.")
    return layered(base, with_bases(changes, same_type, read_as_base), same_type)


def find_run(source: Source) -> RunFolder | None:
    """The run that a folder holds, or a preset's newest; with no source, the newest of all."""
    if isinstance(source, str | Path):
        path = Path(source)
        if path.name == "preset.yaml" and RunFolder(path.parent).holds_run():
            return RunFolder(path.parent)
        if path.is_dir() and RunFolder(path).holds_run():
            return RunFolder(path)
        if run := RunFolder.newest(under=path) if path.is_dir() else None:
            return run
        is_name = not (path.exists() or is_level(source)) and len(path.parts) == 1
        if is_name and (run := RunFolder.newest(path.stem)):
            return run  # the name of a preset whose file is in another folder
    return RunFolder.newest(None if source is None else preset_name(source))


def read_source(source: Source) -> Document:
    if isinstance(source, Mapping):
        return with_bases(name_objects(document_from(source, "preset")), same_type, read_as_base)
    assert source is not None
    if is_level(source):
        simulator = simulator_of(str(source))
        own_type = {"type": simulator.name} if simulator and ENV_TYPES.canonical(simulator.name) else {}
        return with_bases(document_from({"env": own_type | {"level": source}}, str(source)), same_type)
    inside = Path(source) / "preset.yaml"
    path = inside if inside.is_file() else find_preset(source)
    return with_bases(read_with_newer_keys(path), same_type, read_as_base, (path.resolve(),))


def read_to_play(source: Source) -> Document:
    """A run's preset without `compute.device`, so that a policy trained on a GPU plays anywhere."""
    document = read_source(source)
    if isinstance(compute := document.data.get("compute"), dict):
        compute.pop("device", None)
    return document
