"""The errors, sorted by exit status, and the parts that their messages share."""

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
    """An environment or a callback failed. The agent is intact, so the run is saved first."""


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved. Exit status 128 plus the signal's number."""

    def __init__(self, signal_number: int, summary: Any) -> None:
        super().__init__(signal_number, summary)
        self.signal_number = signal_number
        self.summary = summary


def suggest(name: object, choices: Iterable[str]) -> str:
    """The tail of a message about an unknown name: the nearest valid one, if any is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.6)
    return f"; did you mean {by_lower_case[nearest[0]]!r}?" if nearest else "."


def last_line(error: BaseException) -> str:
    """The last line of the message, which in a message that holds a traceback is the error itself."""
    return (str(error).splitlines() or [type(error).__name__])[-1]


def one_line(error: BaseException) -> str:
    """An exception from the user's code and where it arose, for messages that carry no traceback."""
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
    if extra == "control" and sys.version_info >= (3, 13):  # there the extra installs nothing
        return f"{advice}, with Python 3.11 or 3.12"
    return advice


def import_extra(module: str, *, extra: str, purpose: str) -> Any:
    """Imports an optional library. If it is missing, the error says which extra `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise PresetError(f"{purpose} needs {install_advice(extra)}.") from None


def require_extra(module: str, *, extra: str, purpose: str) -> None:
    """Checks that an optional library is installed, without importing it."""
    found = importlib.util.find_spec(module)
    if not (found and found.origin):  # a mere folder of that name has no origin
        raise PresetError(f"{purpose} needs {install_advice(extra)}.")
