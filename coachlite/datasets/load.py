"""From the `dataset` section to a `Dataset`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config.dataset import ALL_POLICIES, DatasetSettings
from coachlite.datasets.dataset import Dataset
from coachlite.datasets.encoding import encode
from coachlite.datasets.log import Log
from coachlite.datasets.minari_log import minari_folder, read_minari_log
from coachlite.datasets.spaces import spaces_of
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError

logger = logging.getLogger(__name__)


def locate(path: str, base: Path = Path()) -> Path:
    """The absolute path of a file or folder relative to `base`, or else of the Minari dataset of that id."""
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
    """Refuses data that does not fit `spaces`. Without them, they come from the data, through `adapt`.

    `bounded=False` is for spaces that came from other data, whose continuous actions these may exceed.
    """
    # Here, so that runs without data are spared the import of Polars.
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
        _require_declared(log, spaces, bounded)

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
    """Accounts for every row."""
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


def _layout(actions: Actions) -> list[tuple[Any, ...]]:
    return [(path, leaf.kind, leaf.size) for path, leaf in actions.leaves]


def _require_declared(log: Log, spaces: Spaces, bounded: bool) -> None:
    """Values that happen to fit would mean something else in other spaces."""
    if log.observations and log.observations.parts != spaces.observations.parts:
        raise PresetError(
            f"{log.name} does not fit the spaces: it has {log.observations}, not {spaces.observations}."
        )
    theirs, ours = log.actions, spaces.actions
    if theirs and (
        theirs.kind != ours.kind
        or theirs.selects != ours.selects
        or (theirs.has_parts and ours.has_parts and _layout(theirs) != _layout(ours))
        or (bounded and theirs.size != ours.size)
        or (bounded and not np.allclose(np.ravel([theirs.low, theirs.high]), np.ravel([ours.low, ours.high])))
    ):
        raise PresetError(f"{log.name} does not fit the spaces: its actions are {theirs}, not {ours}.")
