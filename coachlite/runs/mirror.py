"""Copying a run folder from another machine during training, so that the copy is always resumable."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from coachlite.runs.files import UNFINISHED, rename, write_bytes
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary


class File(NamedTuple):
    name: str  # relative to the run folder
    content: bytes


class Listing(NamedTuple):
    """The last message of a batch of changes. It names every file in the sender's folder."""

    names: frozenset[str]


def versions(folder: Path) -> dict[str, tuple[int, ...]]:
    """Maps each file's name to a value that changes whenever the file does. Hidden files are left out."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    statuses = {str(name): (folder / name).stat() for name in names if "/." not in f"/{name}"}
    return {name: (status.st_ino, status.st_size, status.st_mtime_ns) for name, status in statuses.items()}


class Sender:
    """Yields the files that change in a run folder, for a `Receiver` on another machine.

    Files that existed when the `Sender` was created are assumed to be on that machine already.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._sent = folder, versions(folder)

    def changes(self) -> Iterator[File | Listing]:
        present = versions(self._folder)
        if present != self._sent:
            for name in present:
                if present[name] != self._sent.get(name):
                    yield File(name, (self._folder / name).read_bytes())
            self._sent = present
            yield Listing(frozenset(present))


class Receiver:
    """Stages incoming files in a hidden folder, and moves them into place once their `Listing` arrives."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._staging = folder, folder.path / f".arriving{UNFINISHED}"
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def take(self, item: File | Listing) -> None:
        self._folder.require_held()
        if isinstance(item, File):
            write_bytes(self._staging / item.name, item.content)
            return
        if not self._folder.holds_run():
            self._folder.write_summary(Summary(self._folder.path))  # a summary marks the folder as a run
        # Move files in the order that a save writes them: replay and logs, checkpoints, then the summary.
        checkpoints = RunFolder(self._staging).checkpoints.newest_first()[::-1]
        files = [self._staging / name for name in versions(self._staging)]
        summary = [file for file in files if file == self._staging / "summary.json"]
        others = [file for file in files if file.parent not in checkpoints and file not in summary]
        for source in (*others, *checkpoints, *summary):
            target = self._folder.path / source.relative_to(self._staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            # A checkpoint with this name may already exist, if it was damaged and the trainer rewrote it.
            shutil.rmtree(target, ignore_errors=True)
            rename(source, target)
        self.discard()
        self._remove_checkpoints_but(item.names)

    def _remove_checkpoints_but(self, names: frozenset[str]) -> None:
        checkpoints, kept = self._folder.checkpoints, {self._folder.path / name for name in names}
        for path in checkpoints.newest_first():
            if not any(file.parent == path for file in kept):
                shutil.rmtree(path)
        for path in set(checkpoints.folder.glob("replay/*.npz")) - kept:
            path.unlink()
