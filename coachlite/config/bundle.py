"""What a process on another machine needs of this one: the user's files, and the savers' state."""

import ast
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import coachlite
from coachlite.config import imports
from coachlite.errors import PresetError
from coachlite.system.context import Snapshot

MAX_BYTES = 500_000_000
# The first two change how sums round.
_VARIABLES = ("TF_ENABLE_ONEDNN_OPTS", "XLA_FLAGS", "TF_CPP_MIN_LOG_LEVEL", "OPENBLAS_NUM_THREADS")


class Bundle:
    def __init__(self, preset: Any, also: Iterable[Path] = ()) -> None:
        """`preset` is plain data. Its imports must have been imported."""
        self.version, self.working_folder = coachlite.__version__, Path.cwd()
        self.variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        self.snapshot = Snapshot()
        entries = tuple(imports.imported_entries())
        self.homes = [Path(entry).parent for entry in entries if imports.is_path(entry)]
        paths = {
            *_code_and_its_data(entries, self.homes),
            *_files_named(_texts(preset), [self.working_folder]),
            *also,
        }
        sizes = {path: path.stat().st_size for path in paths}
        if sum(sizes.values()) > MAX_BYTES:
            raise PresetError(
                f"--ray: the preset's files come to more than {MAX_BYTES // 10**6} MB, and the largest is "
                f"{max(sizes, key=sizes.__getitem__)}. Put it on every node, and give its absolute path."
            )
        self.files = {path: path.read_bytes() for path in paths}

    def unpack(self, root: Path) -> None:
        """Makes this process like the one that packed, with copies of its files under `root`."""
        if self.version != coachlite.__version__:
            raise PresetError(f"--ray: a node has coachlite {coachlite.__version__}, not {self.version}.")
        for path, content in self.files.items():
            copy = imports.under(root, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        imports.relocate(root)
        # Ray adds the sender's working folder, where this machine may have other files of the same names.
        sys.path[:] = [
            str(imports.located(Path(each))) if Path(each) in self.homes else each for each in sys.path
        ]
        (working_folder := imports.under(root, self.working_folder)).mkdir(parents=True, exist_ok=True)
        os.chdir(working_folder)
        try:
            self.snapshot.restore()
        except RuntimeError as error:
            raise PresetError(f"--ray: on a node, {error.__cause__}") from None


def _code_and_its_data(entries: tuple[str, ...], homes: list[Path]) -> set[Path]:
    """The imported files, the modules that they import from beside them, and the files that they name."""
    found: set[Path] = set()
    unread = list(imports.source_files(entries).values())
    while unread:
        if (path := unread.pop()) not in found:
            found.add(path)
            if path.suffix == ".py":
                unread += _files_named(_names_in(path), [path.parent, *homes, Path.cwd()])
    return found


def _names_in(source: Path) -> Iterator[str]:
    """Its strings, and the files of its imports, which inside a function may not have run yet."""
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.Import | ast.ImportFrom):
                package = (getattr(node, "module", None) or "").split(".")
                for parts in ([*filter(None, package), *alias.name.split(".")] for alias in node.names):
                    depths = range(1, len(parts) + 1) if parts[0] != "coachlite" else ()
                    for stem in ("/".join(parts[:depth]) for depth in depths):
                        yield from (f"{stem}.py", f"{stem}/__init__.py")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _files_named(names: Iterable[str], folders: list[Path]) -> Iterator[Path]:
    """Only from inside these folders. An absolute path would not lead to the copy."""
    for name in set(names):
        for folder in folders:
            with contextlib.suppress(OSError, ValueError):  # most strings are no paths
                path = Path(os.path.normpath(folder / name))
                if not Path(name).is_absolute() and path.is_relative_to(folder) and path.is_file():
                    yield path
