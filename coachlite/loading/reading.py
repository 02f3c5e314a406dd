"""Finds and reads a preset from its source: a file, a bundled name, a mapping, a run folder or a level."""

import logging
import time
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
from coachlite.loading.stored import read_as_base, read_preset_file
from coachlite.runs.folder import RunFolder

log = logging.getLogger(__name__)

# How long `evaluate --forever` waits for a run to appear, in case training was started at the same time.
STARTING_SECONDS = 20.0
_POLL_SECONDS = 0.2

Source = str | Path | Mapping[str, Any] | None


def overridden(base: Document, overrides: Mapping[str, Any]) -> Document:
    """Returns `base` with the overrides applied. They map dotted keys to values, as `--set` does."""
    changes = name_objects(document_from(overrides, "--set"))
    if "extends" in changes.data:
        raise PresetError("--set: extends: only a preset can extend another; write this in its file.")
    return layered(base, with_bases(changes, same_type, read_as_base), same_type)


def find_run(source: Source) -> RunFolder | None:
    """Returns the run in a folder, or a preset's newest run. With no source, returns the newest of all."""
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
            # The preset's file is not in the current folder, but a run has the preset's name.
            return run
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
    return with_bases(read_preset_file(path), same_type, read_as_base, (path.resolve(),))


def on_any_device(document: Document) -> Document:
    """Removes `compute.device` from a run's preset, so that a policy trained on a GPU plays without one."""
    if isinstance(compute := document.data.get("compute"), dict):
        compute.pop("device", None)
    return document


def run_to_evaluate(source: str | None, checkpoint: str, *, wait: bool) -> Path:
    """Returns the folder of the run that `source` names. With `wait`, first waits for its checkpoint."""
    if source is None and checkpoint not in ("last", "best"):
        source = next(
            (str(parent) for parent in Path(checkpoint).absolute().parents if RunFolder(parent).holds_run()),
            None,
        )
    deadline = time.monotonic() + STARTING_SECONDS * wait
    if wait and _find(source) is None:
        log.info("There is no run yet. Waiting %.0f s for one to start.", STARTING_SECONDS)
    while (folder := _find(source)) is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if folder is None:
        where = (
            "under ./experiments"
            if source is None
            else f"at {source}, nor of such a preset under ./experiments"
        )
        raise PresetError(f"There is no run {where}. Train one first.")
    if source and RunFolder(Path(source)).holds_seeds():
        log.warning(
            "Of the seeds in %s, this takes only %s. `compare` sums up all.", source, folder.path.name
        )
    elif source is None or Path(source).absolute() != folder.path:
        log.info("Using the run %s", folder.path)
    if wait and checkpoint in ("last", "best") and not folder.checkpoints.version(checkpoint):
        log.info("Waiting for the run's first checkpoint.")
        while folder.is_training() and not folder.checkpoints.version(checkpoint):
            time.sleep(_POLL_SECONDS)
    folder.checkpoints.load_policy(checkpoint)  # raises for a bad checkpoint before any slow import
    return folder.path


def _find(source: str | None) -> RunFolder | None:
    try:
        return find_run(source)
    except PresetError:
        return None
