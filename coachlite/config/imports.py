"""The two ways in which a preset runs code: `imports`, and `module:name` references."""

import importlib
import importlib.machinery
import importlib.util
import logging
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from coachlite.config.objects import PythonObject
from coachlite.config.sources import module_file, own_modules, require_no_clash, with_imported
from coachlite.errors import PresetError, one_line, suggest
from coachlite.system.state import StateSaver, register_saver

log = logging.getLogger(__name__)

# The exit status of argparse and click for invalid arguments.
_BAD_ARGUMENTS = 2
# Maps each imported module's name to its entry in `imports`. The entry is a path, or the module's name.
_imported: dict[str, str] = {}
_added_folders: set[str] = set()  # the folders that presets have added to `sys.path`
# On a Ray node, the folder that holds copies of the user's files: `/a/b.py` is at `_root/a/b.py`.
_root: Path | None = None


def relocate(root: Path | None) -> None:
    global _root
    _root = root


def under(root: Path, path: Path) -> Path:
    return root / path.relative_to(path.anchor)


def located(path: Path) -> Path:
    """Returns the path of this Ray node's copy of a user's file, or `path` itself if there is no copy."""
    copy = under(_root, path) if _root else path
    return copy if copy.exists() else path


def working_folder() -> Path:
    """Returns the working directory. On a Ray node, returns the working directory of the job's sender."""
    here = Path.cwd()
    return here.anchor / here.relative_to(_root) if _root and here.is_relative_to(_root) else here


def is_path(entry: str) -> bool:
    """Returns whether an entry of `imports` is a `.py` file or a folder, rather than a module's name."""
    return entry.endswith(".py") or "/" in entry


def module_name(entry: str) -> str:
    return Path(entry).name.removesuffix(".py") if is_path(entry) else entry


def import_entry(entry: str) -> ModuleType:
    """Imports an entry of `imports`. A file or folder becomes the module with the same name."""
    name = module_name(entry)
    if is_path(entry):
        module = _run_import(lambda: _import_path(name, located(Path(entry))), entry)
    else:
        module = _run_import(lambda: _import_name(name), entry)
    # If the module was already imported by path, keep the path as its entry.
    if is_path(entry) or name not in _imported:
        _imported[name] = entry
    return module


def _run_import(load: Callable[[], ModuleType], entry: str) -> ModuleType:
    try:
        try:
            return load()
        except SystemExit as stop:
            if stop.code != _BAD_ARGUMENTS or not sys.argv[1:]:
                raise
        # The module probably parsed `sys.argv` on import, and exited because the arguments were meant for
        # coachlite or for a notebook kernel.
        log.warning("%s refused this program's arguments, and is imported again without them.", entry)
        arguments, sys.argv = sys.argv, sys.argv[:1]
        try:
            return load()
        finally:
            sys.argv = arguments
    except PresetError:
        raise
    except SystemExit as stop:
        raise PresetError(
            f"{entry} exits as it is imported, with {one_line(stop)}. It gets no command-line arguments; "
            'put what belongs to a script under `if __name__ == "__main__":`'
        ) from stop
    except Exception as error:
        raise PresetError(f"importing {entry} failed with {one_line(error)}") from error


def _import_name(name: str) -> ModuleType:
    package = _imported.get(name.partition(".")[0], "")
    if is_path(package) and name not in sys.modules:
        home = located(Path(package)).parent
        _expose_neighbours(module_file(home, name), home)
    return importlib.import_module(name)


def _import_path(name: str, path: Path) -> ModuleType:
    if not (path.is_file() if path.suffix == ".py" else path.is_dir()):
        nearby = [file.name for file in path.parent.glob("*.py")]
        raise PresetError(f"there is no file {path}{suggest(path.name, nearby)}")
    if path.resolve() in (place.resolve() for place in _locations_of(name)):
        return sys.modules[name]
    if name in sys.stdlib_module_names or (name in sys.modules and not _is_from_preset(name)):
        raise PresetError(f"{path} would hide the module {name!r}, which is in use; rename it")
    _forget(name)
    file = path / "__init__.py" if path.is_dir() else path
    _expose_neighbours(file, path.parent)
    if file.is_file():
        spec = importlib.util.spec_from_file_location(name, file)
    else:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(path)]
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    assert spec.loader
    try:
        spec.loader.exec_module(module)
    except BaseException:
        _forget(name)
        raise
    return module


def _expose_neighbours(file: Path | None, home: Path) -> None:
    """Puts `home` on `sys.path`, so that the file can import the modules there. Refuses name clashes."""
    if str(home) not in sys.path or str(home) in _added_folders:
        # The folder goes after installed packages, but before the folders of other presets.
        _added_folders.add(str(home))
        sys.path[:] = [folder for folder in sys.path if folder != str(home)]
        others = (index for index, folder in enumerate(sys.path) if folder in _added_folders)
        sys.path.insert(next(others, len(sys.path)), str(home))
    importlib.invalidate_caches()
    for importer, name, own in own_modules(with_imported([file] if file else [], home), home):
        if _is_from_preset(name) and home not in (place.parent for place in _locations_of(name)):
            _forget(name)
        require_no_clash(importer, name, own)


def _locations_of(name: str) -> list[Path]:
    """Returns the file of an imported module and, for a package, its folders."""
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    return [Path(place) for place in (attributes.get("__file__"), *attributes.get("__path__", ())) if place]


def _is_from_preset(name: str) -> bool:
    """Returns whether the module was imported for a preset.

    Such a module may be replaced when another preset has a module with the same name.
    """
    is_beside = any(str(place.parent) in _added_folders for place in _locations_of(name))
    return is_beside or is_path(_imported.get(name, ""))


def _forget(name: str) -> None:
    for modules in (sys.modules, _imported):
        for known in [known for known in modules if known.partition(".")[0] == name]:
            del modules[known]


def source_files(entries: tuple[str, ...]) -> dict[Path, Path]:
    """Returns the files that `entries` name and the local modules that they import, by relative path."""
    paths = [located(Path(entry)) for entry in entries if is_path(entry)]
    by_home = {path.parent: [each for each in paths if each.parent == path.parent] for path in paths}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] != "coachlite":
            stem = name.replace(".", "/")
            relative = f"{stem}/__init__.py" if file.endswith("__init__.py") else f"{stem}.py"
            if file.endswith(relative) and (home := Path(file.removesuffix(relative))) in by_home:
                by_home[home].append(Path(file))
    files = {Path(path.name): path for path in paths if path.is_file()}
    for home, found in by_home.items():
        for source in sorted(with_imported(filter(Path.is_file, found), home)):
            files.setdefault(source.relative_to(home), source)
    return files


def imported_entries() -> list[str]:
    """Returns the entries of `imports` that have been imported, except those whose files no longer exist."""
    gone = {name for name, entry in _imported.items() if is_path(entry) and not located(Path(entry)).exists()}
    return [entry for name, entry in _imported.items() if name.partition(".")[0] not in gone]


def resolve(reference: str) -> Any:
    """Imports and returns the object that `module:name` refers to."""
    if isinstance(reference, PythonObject):
        return reference.value
    name, _, attribute = reference.partition(":")
    module = _run_import(lambda: _import_name(name), name)
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        raise PresetError(f"{name} has no {attribute!r}{suggest(attribute, dir(module))}") from None


class ImportsSaver(StateSaver):
    def collect_state(self) -> tuple[Path | None, list[str], set[str]]:
        return _root, imported_entries(), _added_folders

    def restore_state(self, state: tuple[Path | None, list[str], set[str]]) -> None:
        root, entries, folders = state
        _added_folders.update(folders)
        relocate(_root or root)
        for entry in entries:
            import_entry(entry)


register_saver("imports", ImportsSaver())
