"""The two ways in which a preset runs code: `imports`, and `module:name` references."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from coachlite.errors import PresetError, one_line, suggest
from coachlite.system.state import StateSaver, register_saver

# Module name to what was imported under it: a file's path, or the name itself.
_imported: dict[str, str] = {}
# On another machine, the folder under which copies of the user's files have their original paths.
_root: Path | None = None


def relocate(root: Path | None) -> None:
    global _root
    _root = root


def under(root: Path, path: Path) -> Path:
    return root / path.relative_to(path.anchor)


def located(path: Path) -> Path:
    """Where the file that a preset names is on this machine. The preset itself keeps the original path."""
    copy = under(_root, path) if _root else path
    return copy if copy.exists() else path


def is_file(entry: str) -> bool:
    return entry.endswith(".py")


def import_entry(entry: str) -> None:
    """Imports a module, or a `.py` file as the module that its name spells."""
    name = Path(entry).stem if is_file(entry) else entry
    try:
        if is_file(entry):
            _import_file(name, located(Path(entry)))
        else:
            importlib.import_module(name)
    except PresetError:
        raise
    except Exception as error:
        raise PresetError(f"importing {entry} failed with {one_line(error)}") from error
    if is_file(entry) or name not in _imported:  # a file's bare name must not hide where it came from
        _imported[name] = entry


def _import_file(name: str, path: Path) -> None:
    if not path.is_file():
        raise PresetError(f"there is no file {path}{suggest(path.name, _python_files(path.parent))}")
    present = getattr(sys.modules.get(name), "__file__", None)
    if present and Path(present).resolve() == path.resolve():
        return
    if name in sys.stdlib_module_names or (name in sys.modules and not is_file(_imported.get(name, ""))):
        raise PresetError(f"{path} would hide the module {name!r}, which is in use; rename the file")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it that it imports
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _python_files(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*.py")]


def source_files(entries: tuple[str, ...]) -> dict[Path, Path]:
    """The imported files and the modules that they took from their folders, by relative path."""
    files = {Path(Path(entry).name): located(Path(entry)) for entry in entries if is_file(entry)}
    folders = {path.parent for path in files.values()}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_file(file) and name.partition(".")[0] != "coachlite":
            stem = name.replace(".", "/")
            relative = f"{stem}/__init__.py" if file.endswith("__init__.py") else f"{stem}.py"
            if file.endswith(relative) and Path(file.removesuffix(relative)) in folders:
                files.setdefault(Path(relative), Path(file))
    return files


def imported_entries() -> list[str]:
    return [entry for entry in _imported.values() if not is_file(entry) or located(Path(entry)).is_file()]


def resolve(reference: str) -> Any:
    """The object that `module:name` stands for."""
    module_name, _, attribute = reference.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise PresetError(f"importing {module_name} failed with {one_line(error)}") from error
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise PresetError(f"{module_name} has no {attribute!r}{suggest(attribute, dir(module))}") from None


class ImportsSaver(StateSaver):
    def collect_state(self) -> tuple[Path | None, list[str]]:
        return _root, imported_entries()

    def restore_state(self, state: tuple[Path | None, list[str]]) -> None:
        root, entries = state
        relocate(_root or root)
        for entry in entries:
            import_entry(entry)


register_saver("imports", ImportsSaver())
