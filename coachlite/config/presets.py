"""Finding a preset's file, and following its `extends` chain."""

import filecmp
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coachlite.config.document import Document, KeyPath, Problem, SameType
from coachlite.config.imports import is_file, located
from coachlite.config.search import join_nested_keys
from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError, suggest

log = logging.getLogger(__name__)

MAX_EXTENDS = 20
_PACKAGE = Path(__file__).parent.parent
# A wheel carries the presets inside the package; in a clone they stand beside it.
BUNDLED = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"


def bundled_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def find_preset(source: str | Path, folder: Path = Path()) -> Path:
    """A file, relative to `folder`, or else a bundled preset."""
    path = folder / Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return path
    bundled = bundled_presets()
    if str(source).lower() in bundled:
        return bundled[str(source).lower()]
    beside = [
        str(Path(source).with_name(file.name)) for file in path.parent.glob("*.y*ml") if Path(source).name
    ]
    raise PresetError(
        f"there is no preset file or bundled preset {str(source)!r}{suggest(source, [*bundled, *beside])}"
    )


def preset_name(source: object) -> str:
    """Names the folder of a preset's runs."""
    if not isinstance(source, str | Path):
        return "preset"
    path = Path(source)
    if path.is_dir() and (path / "preset.yaml").is_file():
        return path.resolve().name
    return find_preset(source).stem


def read_preset(path: Path, same_type: SameType) -> Document:
    return with_bases(read_document(path), same_type, (path.resolve(),))


def with_bases(document: Document, same_type: SameType, chain: tuple[Path, ...] = ()) -> Document:
    """The document over all that it extends."""
    _anchor_imports(document)
    join_nested_keys(document)
    base_name = document.data.pop("extends", None)
    if base_name is None:
        return document
    try:
        if not isinstance(base_name, str):
            raise PresetError(f"expected one preset's path or name, not {base_name!r}")
        path = find_preset(base_name, document.origin(("extends",)).folder)
        if path.resolve() in chain:
            raise PresetError(f"a cycle: {' extends '.join(link.name for link in (*chain, path))}")
        if len(chain) > MAX_EXTENDS:
            raise PresetError(f"a chain may be at most {MAX_EXTENDS} presets long")
    except PresetError as error:
        raise document.error([Problem(("extends",), str(error))]) from None
    return layered(with_bases(read_document(path), same_type, (*chain, path.resolve())), document, same_type)


def layered(lower: Document, upper: Document, same_type: SameType) -> Document:
    """Like any merge, but `imports` add up: what is inherited still needs its own."""
    merged = lower.under(upper, same_type)
    inherited, own = lower.data.get("imports"), upper.data.get("imports")
    if isinstance(inherited, list) and isinstance(own, list):
        merged.data["imports"] = inherited + own
        sources = [(lower, index) for index in range(len(inherited))] + [
            (upper, index) for index in range(len(own))
        ]
        for position, (document, index) in enumerate(sources):
            merged.origins["imports", position] = document.origin(("imports", index))
    return merged


def _anchor_imports(document: Document) -> None:
    """Makes file imports absolute, and adds the files beside the preset that its references name."""
    folder = document.origin(()).folder
    entries = document.data.get("imports") or []
    entries = [entries] if isinstance(entries, str) else entries
    if not (isinstance(entries, list | tuple) and all(isinstance(entry, str) for entry in entries)):
        return  # validation will say what is wrong
    anchored = [_anchor(entry, folder) for entry in entries]
    for path, module in _referenced_modules(document.data, ()):
        file = _anchor(module, folder)
        if is_file(file) and Path(file).stem not in (Path(entry).stem for entry in anchored):
            document.origins["imports", len(anchored)] = document.origin(path)
            anchored.append(file)
    document.data["imports"] = anchored


def _anchor(entry: str, folder: Path) -> str:
    if not is_file(entry):
        beside = folder / f"{entry}.py"
        return str(beside.resolve()) if beside.is_file() else entry
    path = (folder / Path(entry).expanduser()).resolve()
    copy = folder / "code" / path.name  # a run folder's
    if Path(entry).is_absolute() and copy.is_file() and copy.resolve() != path:
        if not located(path).is_file():
            log.warning("%s is gone; using the run's copy of it.", path)
            return str(copy.resolve())
        _notice_changes(path.parent, copy.parent)
    return str(path)


def _notice_changes(originals: Path, copies: Path) -> None:
    for copy in sorted(copies.rglob("*.py")):
        original = originals / copy.relative_to(copies)
        if original.is_file() and not filecmp.cmp(original, copy, shallow=False):
            log.warning("%s has changed since the run began; its first version is %s.", original, copy)


def _referenced_modules(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, str):
        module, colon, _ = value.partition(":")
        if colon and module.isidentifier():
            yield path, module
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not str(key).endswith("kwargs"):
                yield from _referenced_modules(item, (*path, key))
