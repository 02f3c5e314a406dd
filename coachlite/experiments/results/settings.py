"""The settings in which runs differ."""

import contextlib
import zlib
from pathlib import Path
from typing import Any

from coachlite.config.sections import PLAIN_SECTIONS
from coachlite.experiments.results.groups import Run, by_dotted_key
from coachlite.loading.stored import read_with_newer_keys
from coachlite.runs.folder import RunFolder

Settings = dict[str, Any]  # by dotted key


def extended_preset(run: Run) -> dict[str, Any]:
    """Its preset, with what else decides the result: the first weights, data, code and release."""
    file, summary = RunFolder(run.path).preset, run.summary
    if not file.exists():
        return {}
    known = {
        "dataset_checksum": summary.dataset_checksum,
        "code_checksum": _code_checksum(run.path / "code"),
        "coachlite": (summary.versions or {}).get("coachlite"),
    }
    extras = {"init_from": summary.init_from} | {key: value for key, value in known.items() if value}
    return read_with_newer_keys(file).data | extras


def compared_settings(run: Run) -> Settings:
    return by_dotted_key(extended_preset(run))


def scope_of(key: str, settings: Settings) -> str:
    """Runs of one release that share a scope have the same keys in it. A section's keys follow its type."""
    section, dot, _ = key.partition(".")
    if section in ("teams", "search"):
        return key
    if not dot or section in PLAIN_SECTIONS:
        return ""
    return f"{section} {settings.get('agent.type' if section == 'network' else f'{section}.type')}"


def differing(runs: list[Settings]) -> list[str]:
    """A key that a run lacks is a difference, unless the run has its scope and is just older than the key."""
    runs = [settings for settings in runs if settings]
    shared_scopes = set.intersection(*({scope_of(key, each) for key in each} for each in runs or [{}]))
    keys = []
    for key in dict.fromkeys(key for settings in runs for key in settings):
        first, *others = having = [settings for settings in runs if key in settings]
        is_lacking = len(having) < len(runs) and scope_of(key, first) not in shared_scopes
        if is_lacking or any(other[key] != first[key] for other in others):
            keys.append(key)
    return keys


def _code_checksum(folder: Path) -> str | None:
    """Of the user's files as they last trained."""
    files = [
        file for file in folder.rglob("*.py") if not str(file.relative_to(folder)).startswith("earlier-")
    ]
    with contextlib.suppress(OSError):
        if files:
            return f"{zlib.crc32(b''.join(map(Path.read_bytes, sorted(files)))):08x}"
    return None
