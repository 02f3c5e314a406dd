"""The `checkpoints/` folder: the latest checkpoints, the best one, and their shared replay chunks."""

import logging
import re
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from coachlite.errors import PresetError
from coachlite.migrations import upgrade_policy, upgrade_training
from coachlite.runs.archive import (
    ChunkStore,
    DamagedError,
    StoredTable,
    read_archive,
    read_with_format,
    write_archive,
)
from coachlite.runs.files import UNFINISHED, rename

log = logging.getLogger(__name__)

POLICY, TRAINING, CHUNK_LIST = "policy.npz", "training.npz", "chunks.npz"
# The team name that is used in a single-agent run. A team in a multi-agent game may also have this name.
ONLY_TEAM = "agent"
State = dict[str, Any]
Loaded = TypeVar("Loaded")


class NoCheckpointError(PresetError):
    pass


class UnreadableError(PresetError):
    pass


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self.best = self.folder / "best"
        self._chunks = ChunkStore(self.folder / "replay")
        # The incomplete checkpoint that `go_back` skipped. It stays on disk until the next save.
        self._skipped: Path | None = None

    def newest_first(self) -> list[Path]:
        # A second checkpoint at the same step gets a suffix such as `-2`. That happens if a resumed run has
        # nothing left to do but evaluate.
        named = [
            (re.fullmatch(r"step-(\d+)(?:-(\d+))?", path.name), path) for path in self.folder.glob("step-*")
        ]
        ordered = sorted((int(match[1]), int(match[2] or 1), path) for match, path in named if match)
        return [path for *_, path in reversed(ordered)]

    @property
    def has_gone_back(self) -> bool:
        return self._skipped is not None

    def save(self, step: int, policy: State, training: State, keep: int) -> None:
        """Writes a checkpoint atomically, and then deletes all but the newest `keep` checkpoints."""
        name = f"step-{step:09d}"
        in_use = (path for path in self.newest_first() if path != self._skipped)
        same_step = [path.name for path in in_use if path.name.startswith(name)]
        if same_step:
            name += f"-{int(same_step[0][len(name) + 1 :] or 1) + 1}"
        draft = self.folder / f".{uuid.uuid4().hex}{UNFINISHED}"
        try:
            write_archive(draft / POLICY, policy)
            write_archive(draft / TRAINING, training, self._chunks.write)
            write_archive(draft / CHUNK_LIST, self._chunks.files())
            if self._skipped:
                _discard(self._skipped)
                self._skipped = None
            rename(draft, self.folder / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._prune(keep)

    def save_best(self, policy: State) -> None:
        write_archive(self.best / POLICY, policy)

    def _prune(self, keep: int) -> None:
        for path in self.newest_first()[keep:]:
            _discard(path)
        for path in self.folder.glob(f".*{UNFINISHED}"):
            shutil.rmtree(path, ignore_errors=True)
        try:
            needed = {file for path in self.newest_first() for file in read_archive(path / CHUNK_LIST)}
        except DamagedError:
            return  # it is unknown which chunks a damaged checkpoint needs, so keep them all
        self._chunks.keep_only(needed)

    def _newest_undamaged(self, load: Callable[[Path], Loaded]) -> tuple[Path, Loaded]:
        damaged: dict[Path, DamagedError] = {}
        # List the folder again on each try, because a running trainer may delete old checkpoints meanwhile.
        while path := next((path for path in self.newest_first() if path not in damaged), None):
            try:
                loaded = load(path)
            except DamagedError as error:
                if path.exists():
                    damaged[path] = error
                continue
            for problem in damaged.values():
                log.warning("%s; using %s instead.", problem, path.name)
            return path, loaded
        if damaged:
            problems = dict.fromkeys(map(str, damaged.values()))
            raise UnreadableError("\n".join([f"No checkpoint in {self.folder} can be read:", *problems]))
        raise NoCheckpointError(f"{self.folder.parent} has no checkpoint yet.")

    def version(self, which: str) -> object:
        """Returns a value that changes whenever `load_policy(which)` would return something new."""
        try:
            checkpoint = self.newest_first()[0] if which == "last" else self._named(which)
            status = (checkpoint / POLICY).stat()
        except (OSError, IndexError):
            return None
        return status.st_ino, status.st_mtime_ns

    def _named(self, which: str) -> Path:
        path = self.best if which == "best" else Path(which)
        return path.parent if path.name == POLICY else path

    def load_policy(self, which: str = "last") -> State:
        """Reads a checkpoint's policy. `which` is `last`, `best`, or a checkpoint's path."""
        if which == "last":
            return self._newest_undamaged(self._read_policy)[1]
        file = self._named(which) / POLICY
        if not file.exists():
            if which == "best":
                raise NoCheckpointError(
                    f"{self.folder.parent} has no best checkpoint, as it has not evaluated yet, or every "
                    "evaluation was cut off. Use the checkpoint `last`."
                )
            raise PresetError(
                f"There is no checkpoint at {which}. Give last, best, or a folder in checkpoints/."
            )
        try:
            return self._read_policy(file.parent)
        except DamagedError as error:
            raise PresetError(str(error)) from None

    def load_weights(self, team: str | None = None) -> tuple[State, State]:
        """Returns one team's newest policy and the training state, without reading replay.

        The team's learner state, with keys such as `parts` and `evidence`, is copied to the top level of the
        training state. If `team` is None or the run has only one team, the first team is used.
        """
        _, (policy, training) = self._newest_undamaged(
            lambda path: (self._read_policy(path), self._read_training(path))
        )
        policies = policies_by_team(policy)
        if team is None or len(policies) == 1:
            team = next(iter(policies))
        elif team not in policies:
            raise PresetError(
                f"{self.folder.parent} has no weights for the team {team}. Name your teams as it does: "
                f"{', '.join(policies)}."
            )
        return policies[team], training | training["learners"][team]

    def load_to_resume(self) -> tuple[State, State]:
        """Returns the policy and training state of the newest undamaged checkpoint.

        Any newer, damaged checkpoints are renamed so that they are ignored from now on.
        """
        try:
            used, parts = self._newest_undamaged(self._load_with_replay)
        except UnreadableError as error:
            self.load_weights()
            raise UnreadableError(
                f"{error}\nThe weights are undamaged, so --init-from can start a new run from them."
            ) from None
        paths = self.newest_first()
        for path in paths[: paths.index(used)]:
            path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:8]}"))
        return parts

    def go_back(self, step: int | None, is_usable: Callable[[State], bool]) -> tuple[State, State] | None:
        """Skips the newest checkpoint, and returns the policy and training state of the one at `step`.

        Returns None if that checkpoint is missing or unusable. If `step` is None, the run goes back to its
        start, and both states are empty.
        """
        newest, *older = self.newest_first()
        parts: tuple[State, State] = {}, {}
        if step is None:
            self._chunks.continue_from([])
        else:
            try:
                is_there = older and self._read_policy(older[0])["step"] == step
                if not (is_there and is_usable(self._read_training(older[0]))):
                    return None
                parts = self._load_with_replay(older[0])
            except DamagedError:
                return None
        self._skipped = newest
        return parts

    def _load_with_replay(self, path: Path) -> tuple[State, State]:
        tables: list[StoredTable] = []

        def open_table(manifest: dict[str, Any]) -> StoredTable:
            tables.append(StoredTable(self._chunks.folder, **manifest))
            return tables[-1]

        parts = self._read_policy(path), self._read_training(path, open_table)
        self._chunks.continue_from(tables)
        return parts

    def _read_policy(self, checkpoint: Path) -> State:
        return upgrade_policy(*read_with_format(checkpoint / POLICY), self.folder.parent)

    def _read_training(self, checkpoint: Path, open_table: Callable[[Any], Any] | None = None) -> State:
        return upgrade_training(*read_with_format(checkpoint / TRAINING, open_table), self.folder.parent)


def policies_by_team(policy: State) -> dict[str, State]:
    """Splits the contents of `policy.npz` by learning team. A single agent's policy is the whole file."""
    return policy.get("teams", {ONLY_TEAM: policy})


def _discard(path: Path) -> None:
    """Renames a checkpoint to a hidden name, so that no reader sees it half deleted. `_prune` deletes it."""
    path.rename(path.with_name(f".{uuid.uuid4().hex}{UNFINISHED}"))
