"""What a Python file imports, read from its text. Imports inside functions may not have run yet."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]  # after `from module import`
    level: int  # its leading dots
    is_unconditional: bool

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]


def parsed(file: Path) -> ast.Module:
    """Empty for a file that cannot be read. Importing it says why."""
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def imports_in(file: Path) -> Iterator[Import]:
    tree = parsed(file)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (Import(alias.name, (), 0, node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = tuple(alias.name for alias in node.names)
            yield Import(node.module or "", names, node.level, node in tree.body)


def module_file(folder: Path, module: str) -> Path | None:
    path = folder.joinpath(*module.split("."))
    files = (path / "__init__.py", path.parent / f"{path.name}.py") if module else ()
    return next((file for file in files if file.is_file()), None)


def _files_of(statement: Import, folder: Path) -> Iterator[Path]:
    """The module's file, those of the packages around it, and those of the modules taken from it."""
    parts = statement.module.split(".") if statement.module else []
    modules = [parts[: depth + 1] for depth in range(len(parts))]
    modules += [[*parts, name] for name in statement.names]
    return filter(None, (module_file(folder, ".".join(module)) for module in modules))


def with_imported(files: Iterable[Path], home: Path) -> set[Path]:
    """These files, and all that they import from under `home`."""
    found: set[Path] = set()
    unread = list(files)
    while unread:
        if (file := unread.pop()) not in found and file.is_relative_to(home):
            found.add(file)
            for statement in imports_in(file):
                if statement.top != "coachlite" and statement.level <= len(file.parents):
                    folder = file.parents[statement.level - 1] if statement.level else home
                    unread += _files_of(statement, folder)
    return found


def enclosing_package(file: Path) -> Path | None:
    """The top folder of the package that the file is written to be part of. It need have no `__init__.py`."""
    statements = list(imports_in(file))
    absolute = [statement for statement in statements if not statement.level]
    for folder in file.parents:
        own = (statement for statement in absolute if statement.top == folder.name != file.stem)
        if any(any(_files_of(statement, folder.parent)) for statement in own):
            return folder
    level = max((statement.level for statement in statements), default=0)
    if not level:
        uses_bare_names = any(module_file(file.parent, statement.top) for statement in absolute)
        if file.name != "__init__.py" and (uses_bare_names or not _is_package(file.parent)):
            return None
    top = file.parents[min(max(level, 1), len(file.parents)) - 1]
    while _is_package(top.parent):
        top = top.parent
    return top


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()
