"""Loads a stored run's preset in order to build its agent without making the environment.

The run may come from an untrusted source, so only the user code that the networks need is imported.
A bundled agent needs no user code.
"""

import importlib.util
import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from coachlite.config.document import Document, Problem
from coachlite.config.env import EnvSettings
from coachlite.config.imports import import_entry, is_path, located, module_name
from coachlite.config.objects import missing_in
from coachlite.config.presets import anchor_imports, is_gone, read_preset
from coachlite.config.sections import Command, TuningParameters
from coachlite.config.teams import section_of, with_teams
from coachlite.config.withholding import is_withheld
from coachlite.environments.spaces.game import stored_spaces
from coachlite.errors import PresetError
from coachlite.loading.reading import on_any_device, overridden
from coachlite.loading.registries import REGISTRIES, same_type
from coachlite.loading.resolve import resolve
from coachlite.loading.stored import read_preset_file
from coachlite.runs.folder import RunFolder, explaining_missing_files

log = logging.getLogger(__name__)


def load_for_acting(
    run_dir: Path, checkpoint: str, *, may_run_copies: bool, overrides: Mapping[str, Any] | None = None
) -> TuningParameters:
    """Returns the parameters that rebuild the run's agent from a checkpoint.

    With `may_run_copies`, a user's agent may be imported from the copy in the run's `code/` folder.
    """
    run = RunFolder(run_dir)
    document, entries = _read_without_imports(run)
    holders = with_teams(document.data)
    has_own_agent = any(_has_own_type(holder, "agent") for holder in holders)
    if has_own_agent:
        needed = entries
    else:
        torsos = [str((holder.get("network") or {}).get("torso")) for holder in holders]
        packages = {_package(torso.partition(":")[0]) for torso in torsos if ":" in torso}
        needed = [entry for entry in entries if _package(module_name(entry)) in packages]
        _drop_own_types(document, holders)
    document.data["imports"], absent = _find_imports(needed, document, run, has_own_agent and may_run_copies)
    document = overridden(document, overrides or {})
    if problems := list(_withheld_from_agent(document)):
        raise document.error(problems)

    spaces = stored_spaces(run.checkpoints.load_policy(checkpoint)["spaces"])
    command = Command(name=run_dir.resolve().name, run_dir=run_dir, evaluate=True, checkpoint=checkpoint)
    try:
        with explaining_missing_files(run_dir):
            parameters = resolve(document, command, spaces)
    except PresetError as error:
        if not absent:
            raise
        raise PresetError(f"{_code_advice(run, absent)}\n{error}") from None
    return parameters.replace(imports=tuple(entries), configures_tensorflow=False)


def try_own_imports(run_dir: Path) -> None:
    """Runs those of the preset's `imports` that exist on this machine.

    The copies of that code in the run folder are never imported. A policy can act without these imports, so a
    missing simulator is only logged.
    """
    run = RunFolder(run_dir)
    try:
        document, entries = _read_without_imports(run)
        present, absent = _find_imports(entries, document, run, may_run_copies=False)
        for entry in present:
            import_entry(entry)
        if absent:
            log.info("The policy does without the preset's imports that are not here: %s", ", ".join(absent))
    except PresetError as error:
        log.info("The policy does without the preset's imports: %s", error)


def _read_without_imports(run: RunFolder) -> tuple[Document, list[str]]:
    """Returns the run's preset without its `imports`, and separately the unprocessed list of `imports`."""
    if not run.preset.is_file():
        raise PresetError(f"{run.path} has no preset.yaml.")
    entries: list[str] = []

    def read(path: Path) -> Document:
        document = read_preset_file(path)
        written = document.data.pop("imports", None) or []
        entries.extend(map(str, written if isinstance(written, list) else [written]))
        return document

    document = read_preset(run.preset, same_type, read)
    # Acting does not need `search`, and its values may have been withheld if the preset was sent to an
    # experiment tracker.
    document.data.pop("search", None)
    return on_any_device(document), entries


def _withheld_from_agent(document: Document) -> Iterator[Problem]:
    """Reports `agent` and `network` values that were replaced by a placeholder when the run was shared.

    The policy cannot be rebuilt correctly without those values.
    """
    for path, record in missing_in(document.data, ()):
        if section_of(path) in ("agent", "network") and is_withheld(record):
            yield Problem(path, "this value was withheld when the run was shared. Write it in here")


def _has_own_type(holder: dict[str, Any], section: str) -> bool:
    """Returns whether the section names a user's class. `holder` is the preset or one of its teams."""
    name, registry = (holder.get(section) or {}).get("type"), REGISTRIES[section]
    return name is not None and registry.canonical(name) not in registry.built_in


def _drop_own_types(document: Document, holders: list[dict[str, Any]]) -> None:
    """Removes the user's environment type, exploration and memory, which a bundled agent can act without."""
    if _has_own_type(document.data, "env"):
        env = {key: value for key, value in document.data["env"].items() if key in EnvSettings.model_fields}
        document.data["env"] = env | {"type": "Gym", "level": f"{env['type']}:{env.get('level')}"}
    for section in ("exploration", "memory"):
        if any(_has_own_type(holder, section) for holder in holders):
            for holder in holders:
                holder.pop(section, None)


def _find_imports(
    entries: list[str], document: Document, run: RunFolder, may_run_copies: bool
) -> tuple[list[str], list[str]]:
    """Returns the `imports` entries that can be imported on this machine, and the missing modules' names."""
    paths = [entry for entry in entries if is_path(entry) and (may_run_copies or _is_original(entry, run))]
    anchored = Document({"imports": paths}, dict(document.origins))
    anchor_imports(anchored)
    from_paths = set(map(module_name, paths))
    names = [module_name(entry) for entry in entries if entry not in paths]
    absent = [name for name in names if _package(name) not in from_paths and not _is_installed(name)]
    return [*anchored.data["imports"], *(name for name in names if name not in absent)], absent


def _is_original(entry: str, run: RunFolder) -> bool:
    """Returns whether the file or package that the run trained with is still at its original path."""
    path = located(Path(entry))
    is_copy = path.resolve().is_relative_to(run.path.resolve())
    return path.is_absolute() and not is_copy and not is_gone(Path(entry))


def _is_installed(module: str) -> bool:
    return _package(module) in sys.modules or importlib.util.find_spec(_package(module)) is not None


def _package(module: str) -> str:
    return module.partition(".")[0] or module


def _code_advice(run: RunFolder, modules: list[str]) -> str:
    copies = run.path / "code"
    remedy = (
        f"The copy in {copies} is not run unasked. If you trust it, add that folder to PYTHONPATH."
        if copies.is_dir()
        else "Install it, or add its folder to PYTHONPATH."
    )
    return f"This policy needs code that is not installed: {', '.join(modules)}. {remedy}"
