"""Finds runs, groups their seeds, and lists the settings in which runs differ."""

import contextlib
import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, get_origin

from coachlite.config.sections import PLAIN_SECTIONS, Preset
from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError
from coachlite.loading.stored import read_preset_file
from coachlite.runs.folder import SEEDS_FILE, RunFolder
from coachlite.runs.results import Summary

_SEED_FOLDER = re.compile(r"seed-\d+")
# The sections whose keys the user chooses, such as `search`.
_OPEN_SECTIONS = {field.name for field in fields(Preset) if get_origin(field.type) is dict}

Settings = dict[str, Any]  # the keys have the form `agent.discount`


@dataclass(frozen=True)
class Run:
    """A run folder with its summary.

    `Run.at` can set two statuses that summary.json never holds: `pruned`, and `unfinished` for a run that has
    not ended but is not training either.
    """

    name: str
    path: Path
    summary: Summary

    @classmethod
    def at(cls, path: Path, name: str) -> "Run":
        folder = RunFolder(path)
        # Test the folder's lock both before and after reading the summary. With a single test, a run that
        # starts or ends at this moment could be mistaken for a killed run.
        was_training = folder.is_training()
        summary = folder.read_summary() or Summary(path)
        if summary.status == "running" and not (was_training or folder.is_training()):
            summary.status = "unfinished"
        if summary.stop_reason == "pruned":
            summary.status, summary.stop_reason = "pruned", None
        return cls(name, path, summary)

    def settings(self) -> Settings:
        """Returns the settings in the run's preset.yaml, exactly as stored."""
        preset = RunFolder(self.path).preset
        return by_dotted_key(read_document(preset).data if preset.exists() else {})

    @property
    def last_return(self) -> float | None:
        """The last evaluation's mean return, or None if it is missing or not finite."""
        last = self.summary.last_evaluation
        return finite(last.mean_return) if last else None

    @cached_property
    def summed_kpis(self) -> set[str]:
        with contextlib.suppress(PresetError):
            return {name for name, rule in self.settings().get("env.kpis", {}).items() if rule == "sum"}
        return set()


@dataclass(frozen=True)
class Group:
    """The runs that are reported together: the seeds in one folder, or a single run."""

    name: str
    path: Path
    runs: list[Run]


def by_dotted_key(preset: dict[str, Any]) -> Settings:
    """Returns the preset's settings under keys such as `agent.discount`. The seed is left out."""
    flat: Settings = {}
    for key, value in preset.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        elif key != "seed":
            flat[key] = value
    return json.loads(json.dumps(flat), parse_constant=str)  # strict JSON has no infinity


def find_groups(sources: Sequence[str]) -> list[Group]:
    """Finds the groups of runs in `sources`.

    A source is a run, a folder with runs at any depth, or a preset. A preset selects its newest run.
    """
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
    # A group's name is its path without the parent folders that all the groups share.
    shared = Path(os.path.commonpath([path.parent for path in members if path not in presets] or [Path("/")]))
    return [
        _group(path, runs, presets.get(path) or path.relative_to(shared)) for path, runs in members.items()
    ]


def groups_under(folder: Path) -> list[Group]:
    """Finds the groups of runs under `folder`.

    Each group is named by its path relative to `folder`, so that adding a run does not rename the others.
    """
    folder = folder.resolve()
    return [
        _group(path, runs, folder.name if path == folder else path.relative_to(folder))
        for path, runs in _walk(folder)
    ]


def last_kpis(runs: Sequence[Run]) -> dict[Path, dict[str, float]]:
    """Returns the KPIs of each run's last evaluation.

    If a run never reported a KPI whose rule is `sum`, that KPI counts as 0, provided that another run did
    report it.
    """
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


def finite(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def printable(text: object) -> str:
    """Replaces control characters, which a terminal would act on and an SVG file cannot hold."""
    return "".join(character if character.isprintable() else "?" for character in str(text))


def _group(path: Path, runs: list[Path], name: Path | str) -> Group:
    return Group(
        printable(name), path, [Run.at(run, printable(name / run.relative_to(path))) for run in runs]
    )


def _is_run(path: Path) -> bool:
    """Returns whether the folder holds a run.

    Logs alone are enough, since a user may copy only those. So are a summary and a preset, since a run may
    fail before it logs anything.
    """
    files = set(listing(path)[1])
    return bool(files & {"metrics.csv", "signals.csv"}) or files >= {"summary.json", "preset.yaml"}


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """Lists the names of the subfolders and of the files. An unreadable folder gives two empty lists."""
    return next(os.walk(folder), ("", [], []))[1:]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[tuple[Path, list[Path]]]:
    """Yields each group's folder with its runs. Symbolic links are followed, except in a cycle."""
    if _is_run(folder):
        yield folder, [folder]
    elif (real := folder.resolve()) not in above:
        names = {name for name in listing(folder)[0] if not name.startswith(".")} | _planned_seeds(folder)
        children = [folder / name for name in sorted(names, key=_in_natural_order)]
        seeds = [child for child in children if _SEED_FOLDER.fullmatch(child.name)]
        if any(map(_is_run, seeds)):
            yield folder, seeds
            children = [child for child in children if child not in seeds]
        for child in children:
            yield from _walk(child, above | {real})


def _planned_seeds(folder: Path) -> set[str]:
    """Returns the folder name of each seed in seeds.json, even if the seed has no folder yet."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return {f"seed-{seed:d}" for seed in json.loads((folder / SEEDS_FILE).read_bytes())["seeds"]}
    return set()


def _in_natural_order(name: str) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _newest_of_preset(source: str) -> Path:
    """Returns the folder of the preset's newest run, or the parent folder if that run is a `seed-N`."""
    from coachlite.loading.reading import find_run

    advice = f"There is no run at {source}, nor of such a preset under ./experiments"
    try:
        run = find_run(source)
    except PresetError as error:
        raise PresetError(f"{advice}: {error}") from None
    if run is None or not _is_run(run.path):
        raise PresetError(f"{advice}.")
    return run.path.parent if _SEED_FOLDER.fullmatch(run.path.name) else run.path


def extended_preset(run: Run) -> dict[str, Any]:
    """Returns the run's preset, plus `init_from`, checksums of data and code, and coachlite's version."""
    file, summary = RunFolder(run.path).preset, run.summary
    if not file.exists():
        return {}
    known = {
        "dataset_checksum": summary.dataset_checksum,
        "code_checksum": _code_checksum(run.path / "code"),
        "coachlite": (summary.versions or {}).get("coachlite"),
    }
    extras = {"init_from": summary.init_from} | {key: value for key, value in known.items() if value}
    return read_preset_file(file).data | extras


def compared_settings(run: Run) -> Settings:
    return by_dotted_key(extended_preset(run))


def scope_of(key: str, settings: Settings) -> str:
    """Returns a setting's scope: the name and the `type` of its section, such as "agent PPO".

    Two runs of the same coachlite release have the same keys in any scope that they share.
    """
    section, dot, _ = key.partition(".")
    if section in _OPEN_SECTIONS:
        return key
    if not dot or section in PLAIN_SECTIONS:
        return ""
    return f"{section} {settings.get('agent.type' if section == 'network' else f'{section}.type')}"


def differing(runs: list[Settings]) -> list[str]:
    """Returns the keys whose values differ between the runs, or that only some runs have.

    There is one exception. If all the runs have the same type of section (see `scope_of`) but some lack one
    of its keys, a later release must have added that key, so its absence is not a difference.
    """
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
    """Returns a checksum of the run's latest copy of the user's Python files."""
    files = [
        file for file in folder.rglob("*.py") if not str(file.relative_to(folder)).startswith("earlier-")
    ]
    with contextlib.suppress(OSError):
        if files:
            return f"{zlib.crc32(b''.join(map(Path.read_bytes, sorted(files)))):08x}"
    return None
