"""Explaining a file that the user's code cannot find, because its run began in another folder."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from coachlite.config.imports import working_folder
from coachlite.errors import PresetError, RunError, one_line
from coachlite.runs.folder import RunFolder

# By its text, since a worker's error arrives as text, and libraries have errors of their own for this.
_ABOUT_A_FILE = re.compile(
    r"FileNotFound|OSError|no such file|not found|not exist|(to|not) open", re.IGNORECASE
)


@contextlib.contextmanager
def explaining_missing_files(run_dir: Path | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, PresetError | RunError)
        text = str(error) if is_ours else one_line(error)
        advice = _advice(run_dir, text) if run_dir else None
        if advice is None or advice in text:
            raise
        if not is_ours:
            raise PresetError(f"{text}\n{advice}") from error
        error.args = (f"{text}\n{advice}",)
        raise


def _advice(run_dir: Path, error: str) -> str | None:
    folder, here = RunFolder(run_dir), working_folder()
    if not folder.holds_run() or (first := folder.read_working_dir()) == here:
        return None
    if first and _ABOUT_A_FILE.search(error):
        return (
            f"The run began in {first}, but relative paths now start from {here}. "
            "Run this from there, or have your code open its files by absolute paths."
        )
    if "FileNotFoundError" in error:
        return f"Relative paths start from {here}. Is that the folder in which the run began?"
    return None
