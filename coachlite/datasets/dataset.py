"""`Dataset` holds encoded episodes, and `load_dataset` reads them as a preset's `dataset` section says."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from coachlite.config.dataset import ALL_POLICIES, DatasetSettings
from coachlite.datasets.encoding import encode
from coachlite.datasets.log import Log, require_fit, spaces_of
from coachlite.datasets.minari_log import minari_folder, read_minari_log
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError
from coachlite.memories.minibatches import Columns
from coachlite.system.seeds import stream

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """Recorded steps, encoded for an agent, in order of episode.

    `steps` has the same columns as the steps that are collected from an environment, and may also have
    `action_probability`. If the log lacks a step's next observation, the step's own observation takes its
    place. That is harmless if the step terminated the episode. Otherwise the step is marked `unfinished`: its
    reward counts in the episode's return, but the step is not learned from.
    """

    name: str
    checksum: str
    spaces: Spaces
    steps: Columns
    unfinished: np.ndarray
    # The names of the observation's CSV columns. Empty if they are numbered, or listed in `dataset.columns`.
    observation_columns: tuple[str, ...] = ()

    @cached_property
    def episode(self) -> np.ndarray:
        """The index of each step's episode."""
        return np.cumsum(self.steps["episode_start"]) - 1

    @cached_property
    def time(self) -> np.ndarray:
        """The index of each step within its episode."""
        return np.arange(len(self.episode)) - np.flatnonzero(self.steps["episode_start"])[self.episode]

    @property
    def num_episodes(self) -> int:
        return int(self.steps["episode_start"].sum())

    def returns(self, discount: float = 1.0) -> np.ndarray:
        return np.bincount(self.episode, self.steps["reward"] * float(discount) ** self.time)

    def transitions(self) -> Columns:
        """Returns a copy of the steps that can be learned from, without the column `action_probability`."""
        kept = ~self.unfinished
        columns = {name: values[kept] for name, values in self.steps.items() if name != "action_probability"}
        columns["truncated"] |= np.roll(self.unfinished & ~self.steps["episode_start"], -1)[kept]
        return columns

    def split(self, held_out: float) -> tuple["Dataset", "Dataset"]:
        """Returns the training episodes and the held-out episodes. `held_out` is the share to hold out."""
        is_held = self._is_held(held_out)
        return self._only(~is_held), self._only(is_held)

    def transition_rows(self, held_out: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices in `steps` of the training transitions, and of the held-out transitions."""
        is_held = self._is_held(held_out)
        return np.flatnonzero(~is_held & ~self.unfinished), np.flatnonzero(is_held & ~self.unfinished)

    def _is_held(self, held_out: float) -> np.ndarray:
        """Returns, for each step, whether its episode is held out.

        The seed is fixed, so all runs hold out the same episodes. If `held_out` is above 0, at least one
        episode is held out, unless the dataset has only one.
        """
        count = self.num_episodes
        held = min(max(round(held_out * count), held_out > 0), count - 1)
        return (stream(0, "held out").permutation(count) < held)[self.episode]

    def _only(self, rows: np.ndarray) -> "Dataset":
        steps = {name: values[rows] for name, values in self.steps.items()}
        return dataclasses.replace(self, steps=steps, unfinished=self.unfinished[rows])


def locate(path: str, base: Path = Path()) -> Path:
    """Returns the absolute path of a dataset, given a path relative to `base` or a Minari dataset's id."""
    nearby, by_id = (base / Path(path).expanduser()).absolute(), minari_folder() / path
    if nearby.exists():
        return nearby
    if by_id.is_dir():
        return by_id.absolute()
    raise PresetError(
        f"There is no dataset {path}: neither {nearby} nor a Minari dataset of that id in {minari_folder()}."
    )


def load_dataset(
    settings: DatasetSettings,
    spaces: Spaces | None = None,
    *,
    bounded: bool = True,
    adapt: Callable[[Spaces], Spaces] = lambda spaces: spaces,
) -> Dataset:
    """Reads and encodes a dataset, and raises `PresetError` if it does not fit `spaces`.

    Without `spaces`, they are inferred from the data and passed through `adapt`. `bounded=False` lets
    continuous actions exceed the bounds, which is needed if the bounds were inferred from another dataset.
    """
    # Imported here, so that a run without a dataset does not import Polars.
    from coachlite.datasets.csv_log import read_csv_log

    path = locate(settings.path)
    if path.is_dir() and settings.policy not in (None, ALL_POLICIES):
        raise PresetError(f"dataset.policy chooses among the rows of a CSV file, and {path} is a folder.")
    log = read_minari_log(path, settings, spaces) if path.is_dir() else read_csv_log(path, settings, spaces)
    is_last = np.roll(log.episode_start, -1)
    if not (log.is_step & (~is_last | log.fields["terminated"])).any():
        raise PresetError(
            f"{log.name} holds no transition: no step terminates or has a next row in its episode. "
            "Does each row have an episode id of its own?"
        )
    for field, values in log.fields.items():
        if values.dtype.kind == "f":
            log.require(field, np.isfinite(values), lambda _: "a number")
    if spaces is None:
        spaces = adapt(spaces_of(log, settings))
    else:
        require_fit(log, spaces, bounded=bounded)

    columns = encode(log, spaces, settings, bounded=bounded)
    rows = np.flatnonzero(log.is_step)
    next_rows = rows + ~is_last[rows]
    steps = {name: values[rows] for name, values in columns.items()}
    for name in ("observation", "action_mask", "measurements"):
        if name in columns:
            steps[f"next_{name}"] = columns[name][next_rows]
    steps["episode_start"] = log.episode_start[rows]
    steps["truncated"] = np.roll(steps["episode_start"], -1) & ~steps["terminated"]
    unfinished = is_last[rows] & ~steps["terminated"]
    dataset = Dataset(log.name, log.checksum(), spaces, steps, unfinished, log.observation_columns)
    logger.info(_what_was_read(log, dataset))
    return dataset


def _what_was_read(log: Log, dataset: Dataset) -> str:
    """Returns a summary for the user that accounts for every row of the log."""
    rows = len(log.is_step) - log.added_rows
    steps, unfinished = len(dataset.unfinished), int(dataset.unfinished.sum())
    uses = {
        "transitions": steps - unfinished,
        "final observations": rows - steps,
        "last steps with no next observation": unfinished,
    }
    counts = "; ".join(f"{use}: {count:,}" for use, count in uses.items() if count).capitalize()
    read = f"Read {rows:,} rows in {dataset.num_episodes:,} episodes from {log.name}. {counts}."
    return f"{read} {log.layout}".strip()
