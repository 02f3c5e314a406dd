"""Finding runs, grouping their seeds, and reading their settings."""

import contextlib
import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from coachlite.config.sections import PLAIN_SECTIONS
from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError
from coachlite.loading.stored import read_with_newer_keys
from coachlite.runs.folder import SEEDS_FILE, RunFolder
from coachlite.runs.results import Summary

_SEED_FOLDER = re.compile(r"seed-\d+")


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    summary: Summary

    @classmethod
    def at(cls, path: Path, name: str) -> "Run":
        folder = RunFolder(path)
        # The lock is tried before and after, or a run that ends or begins just now would look killed.
        was_training = folder.is_training()
        summary = folder.read_summary() or Summary(path)
        if summary.status == "running" and not (was_training or folder.is_training()):
            summary.status = "unfinished"
        if summary.stop_reason == "pruned":
            summary.status, summary.stop_reason = "pruned", None
        return cls(name, path, summary)

    def settings(self) -> dict[str, Any]:
        """By dotted key, without the seed."""
        preset = RunFolder(self.path).preset
        return by_dotted_key(read_document(preset).data if preset.exists() else {})

    @cached_property
    def summed_kpis(self) -> set[str]:
        with contextlib.suppress(PresetError):
            return {name for name, rule in self.settings().get("env.kpis", {}).items() if rule == "sum"}
        return set()


@dataclass(frozen=True)
class Group:
    """The seeds in one folder, or a run on its own."""

    name: str
    path: Path
    runs: list[Run]


def by_dotted_key(preset: dict[str, Any]) -> dict[str, Any]:
    """Without the seed."""
    flat: dict[str, Any] = {}
    for key, value in preset.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        elif key != "seed":
            flat[key] = value
    return json.loads(json.dumps(flat), parse_constant=str)  # strict JSON has no infinity


def find_groups(sources: Sequence[str]) -> list[Group]:
    """A source is a run, a folder with runs at any depth, or a preset for its newest run."""
    members: dict[Path, list[Path]] = {}
    presets: dict[Path, str] = {}
    for source in sources:
        path = Path(os.path.normpath(Path(source).absolute()))
        if path.name == "preset.yaml" and _is_run(path.parent):
            path = path.parent
        if not (found := dict(_walk(path))):
            found = dict(_walk(newest := _newest_of_preset(source)))
            presets[newest] = path.stem
        members |= found
    # Names leave out the folders that all of them share.
    shared = Path(os.path.commonpath([path.parent for path in members if path not in presets] or [Path("/")]))
    return [
        _group(path, runs, presets.get(path) or path.relative_to(shared)) for path, runs in members.items()
    ]


def groups_under(folder: Path) -> list[Group]:
    """Named from `folder`, so that no name changes when another run begins. There may be none."""
    folder = folder.resolve()
    return [
        _group(path, runs, folder.name if path == folder else path.relative_to(folder))
        for path, runs in _walk(folder)
    ]


def last_kpis(runs: Sequence[Run]) -> dict[Path, dict[str, float]]:
    """Of each run's last evaluation. An event that only other runs have met has a sum of 0 in this one."""
    means = [run.summary.last_evaluation.kpis if run.summary.last_evaluation else {} for run in runs]
    seen = {name for own in means for name, mean in own.items() if mean is not None}
    return {
        run.path: {
            name: mean or 0.0
            for name, mean in own.items()
            if (name in seen and name in run.summed_kpis if mean is None else math.isfinite(mean))
        }
        for run, own in zip(runs, means, strict=True)
    }


def printable(text: object) -> str:
    """Without what a terminal would obey, or an image file cannot hold."""
    return "".join(character if character.isprintable() else "?" for character in str(text))


def _group(path: Path, runs: list[Path], name: Path | str) -> Group:
    return Group(
        printable(name), path, [Run.at(run, printable(name / run.relative_to(path))) for run in runs]
    )


def _is_run(path: Path) -> bool:
    """One that failed as it began has no logs, and one that was handed on may have nothing else."""
    files = set(_listing(path)[1])
    return bool(files & {"metrics.csv", "signals.csv"}) or files >= {"summary.json", "preset.yaml"}


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    """Its folders and its files; none if it has gone or cannot be read."""
    return next(os.walk(folder), ("", [], []))[1:]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[tuple[Path, list[Path]]]:
    """Each group's folder with its runs. Links are followed, but not in circles."""
    if _is_run(folder):
        yield folder, [folder]
    elif (real := folder.resolve()) not in above:
        names = {name for name in _listing(folder)[0] if not name.startswith(".")} | _planned_seeds(folder)
        children = [folder / name for name in sorted(names, key=_in_natural_order)]
        seeds = [child for child in children if _SEED_FOLDER.fullmatch(child.name)]
        if any(map(_is_run, seeds)):
            yield folder, seeds
            children = [child for child in children if child not in seeds]
        for child in children:
            yield from _walk(child, above | {real})


def _planned_seeds(folder: Path) -> set[str]:
    """Those that have not begun have no folder yet, and count all the same."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return {f"seed-{seed:d}" for seed in json.loads((folder / SEEDS_FILE).read_bytes())["seeds"]}
    return set()


def _in_natural_order(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _newest_of_preset(source: str) -> Path:
    """The folder of its newest run or, if that is one of several seeds, of them all."""
    from coachlite.loading.reading import find_run

    advice = f"There is no run at {source}, nor of such a preset under ./experiments"
    try:
        run = find_run(source)
    except PresetError as error:
        raise PresetError(f"{advice}: {error}") from None
    if run is None or not _is_run(run.path):
        raise PresetError(f"{advice}.")
    return run.path.parent if _SEED_FOLDER.fullmatch(run.path.name) else run.path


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
