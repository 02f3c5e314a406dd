"""The error classes, which decide the exit status, and helpers for writing error messages."""

import difflib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class PresetError(ValueError):
    """Bad input: a preset, an argument, or a run folder that cannot be used. Exit status 2."""


class RunError(RuntimeError):
    """The run failed. Exit status 1."""


class UserCodeError(RunError):
    """An environment or a callback failed. The agent is intact, so the run is saved before it stops."""


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved. Exit status 128 plus the signal's number."""

    def __init__(self, signal_number: int, summary: Any) -> None:
        super().__init__(signal_number, summary)
        self.signal_number = signal_number
        self.summary = summary


def suggest(name: object, choices: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: "; did you mean ...?", or just a full stop."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.6)
    return f"; did you mean {by_lower_case[nearest[0]]!r}?" if nearest else "."


def last_line(error: BaseException) -> str:
    """Returns the last line of the error's message. If the message is a traceback, that names the cause."""
    return (str(error).splitlines() or [type(error).__name__])[-1]


def one_line(error: BaseException) -> str:
    """Describes an exception in one line, with the file and line of the user's code that raised it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((str(Path(__file__).parent), "<"))
        and "site-packages" not in frame.filename
        and "importlib" not in frame.filename
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def install_advice(extra: str) -> str:
    advice = f'the {extra} extra: pip install ".[{extra}]" in coachlite\'s folder'
    # The `control` extra installs nothing on Python 3.13 and later.
    if extra == "control" and sys.version_info >= (3, 13):
        return f"{advice}, with Python 3.11 or 3.12"
    return advice


def import_extra(module: str, *, extra: str, purpose: str) -> Any:
    """Imports an optional library, or raises an error that says which extra to install for `purpose`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise PresetError(f"{purpose} needs {install_advice(extra)}.") from None


def require_extra(module: str, *, extra: str, purpose: str) -> None:
    """Checks that an optional library is installed, without importing it."""
    found = importlib.util.find_spec(module)
    # `find_spec` also finds a plain folder that has the module's name, but gives it no `origin`.
    if not (found and found.origin):
        raise PresetError(f"{purpose} needs {install_advice(extra)}.")
