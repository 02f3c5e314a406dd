"""Writing a file so that it is either whole or absent, even after a power cut."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from coachlite.errors import PresetError

UNFINISHED = ".unfinished"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    file = draft.open("wb")
    try:
        yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()
        rename(draft, path)
    except OSError as error:
        if error.errno in NO_ROOM and error.filename is None:
            error.filename = str(path)
        raise
    finally:
        # On a full disk, closing fails again and would hide the first error.
        with contextlib.suppress(OSError):
            file.close()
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
