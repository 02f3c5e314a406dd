"""Writing a file so that it is either whole or absent, even after a power cut."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from coachlite.errors import PresetError

UNFINISHED = ".unfinished"


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """For a path that the user chose, where a failure is bad input."""
    try:
        yield
    except OSError as error:
        raise PresetError(f"Cannot write to {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}{UNFINISHED}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomically(path) as file:
        file.write(content)


def rename(source: Path, target: Path) -> None:
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
