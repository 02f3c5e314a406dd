"""A run's folder: where it is, who may write to it, and its preset, code and summary."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from coachlite.config.imports import source_files, working_folder
from coachlite.config.yaml_files import to_yaml
from coachlite.errors import PresetError, RunError, one_line
from coachlite.migrations.summaries import upgrade_summary
from coachlite.runs.checkpoints import Checkpoints
from coachlite.runs.files import write_bytes, write_record, writing_to
from coachlite.runs.progress import announce
from coachlite.runs.results import Summary

EXPERIMENTS = Path("experiments")
SEEDS_FILE, STUDY_FILE = "seeds.json", "study.json"
TRACKING_FILE = "tracking.json"
_CONTENTS = (
    "preset.yaml",
    "metrics.csv",
    "signals.csv",
    "code",
    "checkpoints",
    "working_dir.txt",
    TRACKING_FILE,
)
_LOCK_PATIENCE_SECONDS = 0.5

_locks: weakref.WeakSet[IO[Any]] = weakref.WeakSet()

# Missing-file errors are recognised by their text rather than their class. An error from a worker process
# arrives only as text, and libraries raise their own exception classes.
_ABOUT_A_FILE = re.compile(
    r"FileNotFound|OSError|no such file|not found|not exist|(to|not) open", re.IGNORECASE
)


def _drop_inherited_locks() -> None:
    """Closes a forked child's inherited lock files, so that the locks do not outlive the trainer."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_drop_inherited_locks)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.preset = self.path / "preset.yaml"
        self.checkpoints = Checkpoints(self.path)
        self._summary = self.path / "summary.json"
        self._working_dir = self.path / "working_dir.txt"
        self._lock = self.path / ".lock"

    @classmethod
    def new(cls, preset_name: str) -> "RunFolder":
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count(1):
            path = EXPERIMENTS / preset_name / (stamp if attempt == 1 else f"{stamp}_{attempt}")
            if not path.exists():
                with writing_to(path), contextlib.suppress(FileExistsError):
                    path.mkdir(parents=True)
                    break
        return cls(path)

    @classmethod
    def newest(cls, preset_name: str | None = None, *, under: Path = EXPERIMENTS) -> "RunFolder | None":
        """Returns the run that was started or resumed last, or None if there is no run."""
        runs = [cls(preset.parent) for preset in (under / (preset_name or "")).rglob("preset.yaml")]
        return max(
            (run for run in runs if run.holds_run()), key=lambda run: run.preset.stat().st_mtime, default=None
        )

    def holds_run(self) -> bool:
        # A preset.yaml does not show that this is a run folder, since the user may have written it.
        return self._summary.exists() or bool(self.checkpoints.newest_first())

    def seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed-{seed}")

    def begun_seeds(self) -> list[int]:
        names = (re.fullmatch(r"seed-([0-9]+)", path.name) for path in self.path.glob("seed-*"))
        return sorted({int(name[1]) for name in names if name and self.seed(int(name[1])).holds_run()})

    def holds_seeds(self) -> bool:
        return not self.holds_run() and ((self.path / SEEDS_FILE).exists() or bool(self.begun_seeds()))

    def holds_study(self) -> bool:
        return (self.path / STUDY_FILE).exists()

    def require_vacant(self, *also: str) -> None:
        if self.holds_seeds():
            raise PresetError(
                f"{self.path} already holds seeds. `train --resume` finishes them, or choose another folder."
            )
        if self.holds_study():
            raise PresetError(
                f"{self.path} already holds a study. `tune --resume` continues it, or choose another folder."
            )
        if self.holds_run():
            raise PresetError(
                f"{self.path} already holds a run. Add --resume to continue it, or choose another folder."
            )
        if self.path.exists() and not self.path.is_dir():
            raise PresetError(f"{self.path} is a file, not a folder.")
        for name in (*_CONTENTS, *also):
            if (self.path / name).exists():
                raise PresetError(
                    f"{self.path} has a {name} that a run would overwrite. Choose another folder."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder against other trainers. The kernel releases the lock if this process dies."""
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a")
        with lock:
            deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
            try:
                while not _try_lock(lock, fcntl.LOCK_EX):
                    # Another process may hold the lock for a moment just to check `is_training`. So keep
                    # trying, and give up only if the holder is a trainer.
                    if time.monotonic() > deadline and self.is_training():
                        raise PresetError(f"Another trainer is using {self.path}.")
                    time.sleep(0.02)
            except OSError as error:
                raise PresetError(
                    f"The file system of {self.path} cannot lock files (flock: {error.strerror}), so nothing "
                    "would keep a second trainer from spoiling the run. Choose a --run-dir on another one, "
                    "or have it mounted with locks: `flock` for Lustre, and a running lock service for NFS."
                ) from error
            _locks.add(lock)
            self._held = os.fstat(lock.fileno())
            yield

    def is_held(self) -> bool:
        """Whether the folder that was locked is still at its path."""
        with contextlib.suppress(OSError):
            return os.path.samestat(self._held, self._lock.stat())
        return False

    def require_held(self) -> None:
        """Raises if the folder has moved, since a save to its old path could overwrite another run."""
        if not self.is_held():
            raise RunError(
                f"{self.path}, or its .lock, was moved or deleted during training. "
                "--resume continues from its last checkpoint, wherever it is now."
            )

    def remove(self) -> None:
        """Deletes the files of a run that never began, and any folders that this leaves empty."""
        for path in (*(self.path / name for name in _CONTENTS), self._summary, self._lock):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        experiments = EXPERIMENTS.absolute()
        parents = [parent for parent in self.path.parents if parent.is_relative_to(experiments)]
        with contextlib.suppress(OSError):
            for folder in (self.path, *parents):
                folder.rmdir()

    def is_training(self) -> bool:
        with contextlib.suppress(OSError), self._lock.open() as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
        return False

    def copy_code(self, imports: tuple[str, ...]) -> None:
        """Copies the user's source files to `code/`. Changed files' old versions go to `code/earlier-N`."""
        folders = (self.path / "code" / f"earlier-{number}" for number in itertools.count(1))
        earlier = next(folder for folder in folders if not folder.exists())
        for relative, source in source_files(imports).items():
            copy, content = self.path / "code" / relative, source.read_bytes()
            if copy.exists():
                if (replaced := copy.read_bytes()) == content:
                    continue
                write_bytes(earlier / relative, replaced)
            write_bytes(copy, content)

    def write_preset(self, preset: dict[str, Any]) -> None:
        self.copy_code(tuple(preset["imports"]))
        write_bytes(self.preset, to_yaml(preset).encode())

    def write_working_dir(self) -> None:
        write_bytes(self._working_dir, os.fsencode(working_folder()) + b"\n")

    def read_working_dir(self) -> Path | None:
        """Returns the working directory in which the run began, or None if that was not recorded."""
        with contextlib.suppress(OSError):
            return Path(os.fsdecode(self._working_dir.read_bytes().removesuffix(b"\n")))
        return None

    def write_summary(self, summary: Summary) -> None:
        write_record(self._summary, summary.to_json())
        announce(summary)

    def read_summary(self) -> Summary | None:
        """Reads summary.json, or returns None if it is missing or damaged.

        That is not an error, since each checkpoint also holds the summary.
        """
        try:
            stored = upgrade_summary(json.loads(self._summary.read_bytes()), self.path)
            return Summary.from_json(self.path, stored)
        except (OSError, ValueError, TypeError, AttributeError, KeyError):
            return None


def _try_lock(file: IO[Any], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def explaining_missing_files(run_dir: Path | None) -> Iterator[None]:
    """Adds advice to an error about a missing file, if the run began in another working directory."""
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, PresetError | RunError)
        text = str(error) if is_ours else one_line(error)
        advice = _missing_file_advice(run_dir, text) if run_dir else None
        if advice is None or advice in text:
            raise
        if not is_ours:
            raise PresetError(f"{text}\n{advice}") from error
        error.args = (f"{text}\n{advice}",)
        raise


def _missing_file_advice(run_dir: Path, error: str) -> str | None:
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
