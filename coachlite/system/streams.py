"""Standard streams that accept any text, and survive a closed terminal or `head` in a pipe."""

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

_RESPELL = "coachlite.respell"
_IN_ASCII = {"±": "+/-", "µ": "u", "…": "..."}


def _respell(error: UnicodeError) -> tuple[bytes, int]:
    """Spells a character that the encoding lacks in ASCII. An undecodable byte of a file name is kept."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "backslashreplace"
    return _IN_ASCII.get(character, character).encode("ascii", errors), error.start + 1


codecs.register_error(_RESPELL, _respell)


def for_stdout(text: str) -> str:
    """The text in a spelling that `print` accepts, where a user's program has an encoding such as ASCII."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, _RESPELL).decode(encoding, "surrogateescape")


class _Outlet(io.FileIO):
    """A standard stream that drops output once its reader is gone. Other broken pipes are still errors."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.is_unread, self._is_terminal = False, self.isatty()
        self._name, self._has_failed = "standard error" if descriptor == 2 else "standard output", False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if isinstance(error, BrokenPipeError) or self._is_terminal:
                self.is_unread = True
            elif not self._has_failed:  # Python flushes again as it exits, and would print a traceback
                self._has_failed, error.filename = True, self._name
                raise
            return len(data)


def _outlasting(stream: TextIO) -> TextIO:
    """A second stream to the file of `stream`, which still owns that file."""
    outlet = io.BufferedWriter(_Outlet(stream.fileno()))
    return io.TextIOWrapper(outlet, stream.encoding, _RESPELL, line_buffering=True)


@contextlib.contextmanager
def reserve_stdout() -> Iterator[TextIO]:
    """Yields the real standard output. All other prints, from C and children too, go to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as reserved, _outlasting(reserved) as out:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        yield out


def has_lost_reader(stream: Any) -> bool:
    return getattr(getattr(getattr(stream, "buffer", None), "raw", None), "is_unread", False)


def outlast_readers() -> None:
    """Replaces both streams. One that the shell closed, with `>&-`, gets the null device in its place."""
    sys.stdout, sys.stderr = (
        _outlasting(stream) if stream else Path(os.devnull).open("w", errors=_RESPELL)  # noqa: SIM115
        for stream in (sys.stdout, sys.stderr)
    )
