"""What can go wrong, sorted by the exit status that it earns."""

import difflib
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
    """Where the message holds a traceback, that line is the error itself."""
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
