"""A module beside the user's code whose name an installed module has too.

Putting the user's folder first on the path would hand that file to TensorFlow and the rest as well.
"""

import ast
import filecmp
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from coachlite.config.sources import imports_in, module_file, parsed
from coachlite.errors import PresetError


def own_modules(files: Iterable[Path], home: Path) -> Iterator[tuple[Path, str, Path]]:
    """Each file, with the name and the file of each module in `home` that it means to import."""
    for file in sorted(files):
        for name in sorted({statement.top for statement in imports_in(file) if not statement.level}):
            own = module_file(home, name)
            if own and own != file and name != "coachlite" and _is_meant(own, name, file):
                yield file, name, own


def require_no_clash(file: Path, name: str, own: Path) -> None:
    other = _origin(name)
    if other is None or (Path(other).is_file() and filecmp.cmp(other, own, shallow=False)):
        return
    yours = own.parent if own.name == "__init__.py" else own
    is_the_programs = Path(other) == module_file(Path(sys.path[0]).absolute(), name)
    # A run's copy of a module only stands in for the original, which the running program still has.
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


def _is_meant(own: Path, name: str, importer: Path) -> bool:
    """Not if the importer takes only names that the file lacks, as from `random` beside a `random.py`."""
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
