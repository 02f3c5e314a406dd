"""Finds a preset's file, the presets that it `extends`, and the Python files that it names."""

import filecmp
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coachlite.config.document import Document, KeyPath, Problem, SameType
from coachlite.config.imports import is_path, located, module_name
from coachlite.config.search import join_nested_keys
from coachlite.config.sources import enclosing_package, imports_in, module_file
from coachlite.config.yaml_files import read_document
from coachlite.errors import PresetError, suggest

MAX_EXTENDS = 20
_PACKAGE = Path(__file__).parent.parent
# In an installed wheel the presets are inside the package. In a git clone they are next to it.
BUNDLED = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"

log = logging.getLogger(__name__)


def bundled_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def find_preset(source: str | Path, folder: Path = Path()) -> Path:
    """Returns the file `source`, relative to `folder`, or else the bundled preset with that name."""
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


def is_level(source: object) -> bool:
    """Returns whether `source` names an environment, such as `LunarLander-v3` or `my_env:MyEnv`.

    Returns False if a file with that name exists.
    """
    return (
        isinstance(source, str)
        and bool(re.search(r":[\w./-]+$|-v\d+$", source))
        and not Path(source).exists()
    )


def preset_name(source: object) -> str:
    """Returns the name of the folder that holds the preset's runs."""
    if not isinstance(source, str | Path):
        return "preset"
    if is_level(source):
        return re.split("[:/]", str(source))[-1]
    path = Path(source)
    if path.is_dir() and (path / "preset.yaml").is_file():
        return path.resolve().name
    return find_preset(source).stem


def read_preset(
    path: Path,
    same_type: SameType,
    read: Callable[[Path], Document] = read_document,
    chain: tuple[Path, ...] = (),
) -> Document:
    return with_bases(read(path), same_type, read, (*chain, path.resolve()))


def with_bases(
    document: Document,
    same_type: SameType,
    read: Callable[[Path], Document] = read_document,
    chain: tuple[Path, ...] = (),
) -> Document:
    """Returns the document merged over every preset that it extends."""
    anchor_imports(document)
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
    return layered(read_preset(path, same_type, read, chain), document, same_type)


def layered(lower: Document, upper: Document, same_type: SameType) -> Document:
    """Merges `upper` over `lower`.

    Their `imports` lists are concatenated, since the keys inherited from `lower` still need its imports.
    """
    merged = lower.under(upper, same_type)
    budget, stop = "schedule.budget_seconds", "schedule.stop_at_step"
    if upper.value(budget) not in (None, lower.value(budget)) and lower.value(stop) and not upper.value(stop):
        # The inherited `stop_at_step` is where the old time budget ran out, so a new budget clears it.
        merged.data["schedule"]["stop_at_step"] = None
    inherited, own = lower.data.get("imports"), upper.data.get("imports")
    if isinstance(inherited, list) and isinstance(own, list):
        merged.data["imports"] = inherited + own
        sources = [(lower, index) for index in range(len(inherited))] + [
            (upper, index) for index in range(len(own))
        ]
        for position, (document, index) in enumerate(sources):
            merged.origins["imports", position] = document.origin(("imports", index))
    return merged


def anchor_imports(document: Document) -> None:
    """Makes the paths in `imports` absolute, and adds the local code of each `module:Name` to that list.

    A reference that contains a path, such as `envs/shop.py:Shop`, is rewritten to `shop:Shop`.
    """
    entries = document.data.get("imports") or []
    entries = [entries] if isinstance(entries, str) else entries
    if not (isinstance(entries, list | tuple) and all(isinstance(entry, str) for entry in entries)):
        return  # validation will say what is wrong
    anchored = _AnchoredImports(document)
    for index, entry in enumerate(entries):
        anchored.add_entry(entry, ("imports", index))
    for key, value in document.data.items():
        document.data[key] = anchored.with_references(value, (key,))
    document.data["imports"] = list(anchored.origins)
    for index, origin in enumerate(anchored.origins.values()):
        document.origins["imports", index] = origin


class _AnchoredImports:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.folder = document.origin(()).folder
        # Maps each entry of `imports`, in order, to the place where it was written.
        self.origins: dict[str, Any] = {}
        # For files that use relative imports: maps the stem, such as `shop`, to the full name, `envs.shop`.
        self._full_names: dict[str, str] = {}

    def _add(self, entry: str | Path, key: KeyPath) -> None:
        self.origins.setdefault(str(entry), self.document.origin(key))

    def _paths_by_name(self) -> dict[str, str]:
        return {module_name(entry): entry for entry in self.origins if is_path(entry)}

    def add_entry(self, entry: str, key: KeyPath) -> None:
        if is_path(entry):
            self._add_path(self._original_or_copy(entry), key)
        elif not self._add_beside(entry, key) or "." in entry:
            self._add(entry, key)

    def _add_path(self, path: Path, key: KeyPath) -> None:
        is_relative = any(statement.level and statement.is_unconditional for statement in imports_in(path))
        if path.name == "__init__.py":
            self._add(path.parent if is_relative or _names_its_folder(path) else path, key)
            return
        package = enclosing_package(path)
        if package and is_relative:
            self._full_names[path.stem] = _name_in(package, path)
            self._add(package, key)
            self._add(self._full_names[path.stem], key)
            return
        if package and any(statement.top == package.name for statement in imports_in(path)):
            self._add(package, key)
        self._add(path, key)

    def _add_beside(self, module: str, key: KeyPath) -> bool:
        """Adds the module to `imports` if its file or package is next to the preset. Returns True if so."""
        top = module.partition(".")[0]
        if top == "coachlite" or top in self._paths_by_name() or top in self._full_names:
            return False
        if module == top and (file := self.folder / f"{top}.py").is_file():
            self._add_path(file.resolve(), key)
        elif module_file(self.folder, module) or (self.folder / top / "__init__.py").is_file():
            self._add(self.folder.resolve() / top, key)
        else:
            return False
        return True

    def with_references(self, value: Any, key: KeyPath) -> Any:
        if str(key[-1]).endswith("kwargs") or key == ("dataset", "policy"):
            return value
        if isinstance(value, dict):
            return {name: self.with_references(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self.with_references(item, (*key, index)) for index, item in enumerate(value)]
        if not (isinstance(value, str) and ":" in value):
            return value
        module, _, name = value.partition(":")
        if module.endswith(".py") and not module_file(self.folder, module):
            return f"{self._add_referenced_file(module, key)}:{name}"
        if all(part.isidentifier() for part in module.split(".")):
            self._add_beside(module, key)
        return f"{self._full_names[module]}:{name}" if module in self._full_names else value

    def _add_referenced_file(self, written: str, key: KeyPath) -> str:
        """For a reference such as `envs/shop.py:Shop`, adds the file or its package to `imports`.

        Returns the name of the file's module.
        """
        file = (self.folder / Path(written).expanduser()).resolve()
        package = enclosing_package(file) if file.is_file() and str(file) not in self.origins else None
        entry = str(package or file)
        name = module_name(entry)
        if (other := self._paths_by_name().get(name, entry)) != entry:
            message = f"{entry} and {other} would both be the module {name!r}; rename one"
            raise self.document.error([Problem(key, message)])
        if "." in name:
            raise self.document.error(
                [Problem(key, f"Python cannot import {entry}; rename it without the dot")]
            )
        self._add(entry, key)
        return _name_in(package, file) if package else name

    def _original_or_copy(self, entry: str) -> Path:
        path = self.folder / Path(entry).expanduser()
        # Keep a symlink to a package unresolved, since the preset refers to the package by the link's name.
        path = path.parent.resolve() / path.name if path.is_dir() and path.is_symlink() else path.resolve()
        copy = self.folder / "code" / path.name  # exists only if this preset is in a run folder
        if Path(entry).is_absolute() and copy.exists() and copy.resolve() != path:
            if is_gone(path):
                log.warning("%s is gone; using the run's copy of it.", path)
                return copy.resolve()
            _notice_changes(path.parent, copy.parent)
        return path


def _name_in(package: Path, file: Path) -> str:
    return ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")


def _names_its_folder(file: Path) -> bool:
    """Returns whether the file mentions its own package, in an import or in a Gymnasium entry point."""
    name = re.escape(file.parent.name)
    return file.is_file() and bool(
        re.search(rf"""(from |import |["']){name}[.: ]""".encode(), file.read_bytes())
    )


def is_gone(path: Path) -> bool:
    """Returns whether the file or package no longer exists.

    A folder with no Python files counts as gone, since a moved package may leave its `__pycache__` behind.
    """
    here = located(path)
    return not (here.is_file() or any(here.rglob("*.py")))


def _notice_changes(originals: Path, copies: Path) -> None:
    for copy in sorted(copies.rglob("*.py")):
        original = originals / copy.relative_to(copies)
        if original.is_file() and not filecmp.cmp(original, copy, shallow=False):
            log.warning("%s has changed since the run last trained, with %s.", original, copy)
