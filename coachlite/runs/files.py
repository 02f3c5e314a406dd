"""Writing files atomically, even across a power cut, and reading versioned JSON files."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from coachlite.errors import PresetError

UNFINISHED = ".unfinished"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `PresetError`. Use it for writing to a path that the user chose."""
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


def write_record(path: Path, data: dict[str, Any]) -> None:
    write_bytes(path, f"{json.dumps(data, indent=2)}\n".encode())


def rename(source: Path, target: Path) -> None:
    """Renames a file or folder, and syncs its parent so that the new name survives a power cut."""
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_record(path: Path, newest_format: int, *keys: str) -> dict[str, Any]:
    """Reads a JSON file such as `study.json`, which must have a known `format` and these keys."""
    try:
        record = json.loads(path.read_bytes())
        if record["format"] <= newest_format:
            return record | {key: record[key] for key in keys}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise PresetError(f"{path} cannot be read ({type(error).__name__}: {error}).") from None
    raise PresetError(f"{path} has format {record['format']}, which needs a newer coachlite.")
