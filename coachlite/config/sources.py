"""Finds what a Python file imports, and checks those names for clashes with installed modules.

Imports are read from the file's text, since an import inside a function may not have run yet.
"""

import ast
import filecmp
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from coachlite.errors import PresetError


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]  # the names that follow `from module import`
    level: int  # the number of leading dots in a relative import
    is_unconditional: bool

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]


def parsed(file: Path) -> ast.Module:
    """Returns the file's syntax tree, or an empty tree if it cannot be parsed.

    The error is reported later, when the file is imported.
    """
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


def files_of(statement: Import, folder: Path) -> Iterator[Path]:
    """Yields the files under `folder` that the import statement runs.

    These are the module, its parent packages, and any submodules that the statement names.
    """
    parts = statement.module.split(".") if statement.module else []
    modules = [parts[: depth + 1] for depth in range(len(parts))]
    modules += [[*parts, name] for name in statement.names]
    return filter(None, (module_file(folder, ".".join(module)) for module in modules))


def with_imported(files: Iterable[Path], home: Path) -> set[Path]:
    """Returns `files`, plus every file under `home` that they import directly or indirectly."""
    found: set[Path] = set()
    unread = list(files)
    while unread:
        if (file := unread.pop()) not in found and file.is_relative_to(home):
            found.add(file)
            for statement in imports_in(file):
                if statement.top != "coachlite" and statement.level <= len(file.parents):
                    folder = file.parents[statement.level - 1] if statement.level else home
                    unread += files_of(statement, folder)
    return found


def enclosing_package(file: Path) -> Path | None:
    """Returns the folder of the outermost package that contains the file, or None.

    The package is inferred from the file's import statements, so it need not have an `__init__.py`.
    """
    statements = list(imports_in(file))
    absolute = [statement for statement in statements if not statement.level]
    for folder in file.parents:
        own = (statement for statement in absolute if statement.top == folder.name != file.stem)
        if any(any(files_of(statement, folder.parent)) for statement in own):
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


def own_modules(files: Iterable[Path], home: Path) -> Iterator[tuple[Path, str, Path]]:
    """Yields (file, module name, module's file) for each module in `home` that one of `files` imports."""
    for file in sorted(files):
        for name in sorted({statement.top for statement in imports_in(file) if not statement.level}):
            own = module_file(home, name)
            if own and own != file and name != "coachlite" and _refers_to(own, name, file):
                yield file, name, own


def require_no_clash(file: Path, name: str, own: Path) -> None:
    """Raises an error if the user's module `own` has the same name as another importable module.

    Putting the user's folder first on `sys.path` would not solve the clash, since libraries such as
    TensorFlow would then import the user's module by mistake.
    """
    other = _origin(name)
    if other is None or (Path(other).is_file() and filecmp.cmp(other, own, shallow=False)):
        return
    yours = own.parent if own.name == "__init__.py" else own
    is_the_programs = Path(other) == module_file(Path(sys.path[0]).absolute(), name)
    # A run folder keeps copies of the user's modules. Such a copy does not clash with its original, which
    # lies next to the running script.
    if not (is_the_programs and _is_copy_in_a_run(yours)):
        raise PresetError(
            f"{file} imports {name!r}, which is both {yours} and another module ({other}); rename yours"
        )


def _is_copy_in_a_run(module: Path) -> bool:
    return module.parent.name == "code" and (module.parent.parent / "preset.yaml").is_file()


def _origin(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) or "built-in"
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None


def _refers_to(own: Path, name: str, importer: Path) -> bool:
    """Returns whether `import name` in `importer` means the user's file `own`.

    If `own` defines none of the names that `importer` uses from the module, another module must be meant.
    """
    taken, aliases = set(), {name}
    nodes = list(ast.walk(parsed(importer)))
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == name and not node.level:
            taken |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Import):
            aliases |= {alias.asname for alias in node.names if alias.name == name and alias.asname}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            taken.add(node.attr)
    defined = set(_defined_in(parsed(own)))
    return own.name == "__init__.py" or not taken or "*" in taken | defined or bool(taken & defined)


def _defined_in(scope: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _defined_in(node)
