"""Packs the user's files and the state of each `StateSaver`, to send to a Ray node on another machine."""

import ast
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import coachlite
from coachlite.config import imports
from coachlite.config.document import leaves
from coachlite.config.sources import files_of, imports_in, parsed
from coachlite.errors import PresetError
from coachlite.system.context import Snapshot

MAX_BYTES = 500_000_000
# The environment variables that are sent to a node. The first two affect floating-point rounding.
_VARIABLES = ("TF_ENABLE_ONEDNN_OPTS", "XLA_FLAGS", "TF_CPP_MIN_LOG_LEVEL", "OPENBLAS_NUM_THREADS")


class Bundle:
    def __init__(self, preset: Any, also: Iterable[Path] = ()) -> None:
        """Reads the files that the preset needs.

        `preset` is plain data. The modules in its `imports` must already have been imported.
        """
        self.version, self.working_folder = coachlite.__version__, Path.cwd()
        self.variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        self.snapshot = Snapshot()
        entries = tuple(imports.imported_entries())
        self.homes = [Path(entry).parent for entry in entries if imports.is_path(entry)]
        paths = {
            *_code_and_its_data(entries, self.homes),
            *_files_named((leaf for _, leaf in leaves(preset)), [self.working_folder]),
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
        """Writes the files under `root`, and restores the sender's imports and state in this process."""
        if self.version != coachlite.__version__:
            raise PresetError(f"--ray: a node has coachlite {coachlite.__version__}, not {self.version}.")
        for path, content in self.files.items():
            copy = imports.under(root, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        imports.relocate(root)
        # Ray puts the sender's folders on `sys.path`. Replace each with its unpacked copy, since this node
        # may have different files at the original path.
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
    """Returns the imported files, the local modules that they import, and the data files that they name."""
    found: set[Path] = set()
    unread = list(imports.source_files(entries).values())
    while unread:
        if (path := unread.pop()) not in found:
            found.add(path)
            if path.suffix == ".py":
                folders = [path.parent, *homes, Path.cwd()]
                constants = (node.value for node in ast.walk(parsed(path)) if isinstance(node, ast.Constant))
                unread += _files_named(constants, folders)
                for statement, folder in itertools.product(imports_in(path), folders):
                    if statement.top != "coachlite":
                        unread += files_of(statement, folder)
    return found


def _files_named(values: Iterable[Any], folders: list[Path]) -> Iterator[Path]:
    """Yields each file in `folders` whose relative path is among `values`.

    Absolute paths are skipped, since code on a Ray node would open that path and not the unpacked copy.
    """
    for name in {value for value in values if isinstance(value, str)}:
        for folder in folders:
            with contextlib.suppress(OSError, ValueError):  # most strings are not paths
                path = Path(os.path.normpath(folder / name))
                if not Path(name).is_absolute() and path.is_relative_to(folder) and path.is_file():
                    yield path
