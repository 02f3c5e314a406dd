"""A trace: a CSV file with a row for each step that was played, which is also a dataset."""

import contextlib
import csv
import io
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from coachlite.datasets.csv_columns import action_names, is_reserved, observation_names, value_names
from coachlite.environments.spaces.actions import Decoded
from coachlite.environments.spaces.description import PolicyInput, Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.environments.spaces.sets import too_many_items, widened
from coachlite.errors import PresetError
from coachlite.runs.files import atomically, writing_to
from coachlite.runs.results import POLICY
from coachlite.runs.spreadsheet import as_text, plain_name

log = logging.getLogger(__name__)

SCENARIO = "scenario"
MAX_COLUMNS = 16_384  # as a spreadsheet has


def _require_new(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise PresetError(f"{path}: the name of a trace must end in .csv.")
    with writing_to(path):
        if path.exists():
            raise PresetError(f"{path} already exists. Give the trace a new name, or remove that file.")


@contextlib.contextmanager
def writing_trace(
    path: Path, spaces: Spaces, kpis: Sequence[str], policies: Sequence[str], scenarios: Sequence[str]
) -> Iterator["Trace"]:
    """The file appears only once it is whole. `scenarios` are the episodes' names, if they have any."""
    _require_new(path)
    header = _header(spaces, kpis, has_scenarios=bool(scenarios))
    if len(header) > MAX_COLUMNS:
        raise PresetError(
            f"A trace would have {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. "
            + ("Lower env.max_items." if spaces.observations.sets else "`coachlite collect` records images.")
        )

    def write(text: str) -> None:
        with writing_to(path):
            file.write(text.encode(errors="replace"))

    with contextlib.ExitStack() as unfinished:
        with writing_to(path):
            file = unfinished.enter_context(atomically(path))
        # Excel takes a file for UTF-8 only by this mark.
        write("\ufeff" * (not "".join([*header, *policies, *scenarios]).isascii()) + _line(header) + "\n")
        yield Trace(write, spaces, scenarios)
        with writing_to(path):
            unfinished.close()
    log.info("Wrote the trace to %s", path)


class Trace:
    def __init__(self, write: Callable[[str], None], spaces: Spaces, scenarios: Sequence[str]) -> None:
        self._write, self._spaces, self._scenarios = write, spaces, scenarios

    def rows(
        self, seen: PolicyInput, actions: np.ndarray, rewards: np.ndarray, kpis: np.ndarray
    ) -> list[str]:
        """For each copy, the cells from the observation to the measurements."""
        spaces = self._spaces
        taken = spaces.actions.by_leaf(
            actions if isinstance(actions, Decoded) else spaces.actions.decode_batch(actions)
        )
        columns = [*_observed(spaces.observations, seen.observation), *taken, rewards, kpis]
        if spaces.masked and seen.action_mask is not None:
            columns.append(widened(seen.action_mask, spaces.actions.size)[:, : spaces.actions.size])
        if seen.measurements is not None:
            columns.append(seen.measurements)
        cells = np.hstack([_texts(np.asarray(column).reshape(len(rewards), -1)) for column in columns])
        return [",".join(row) for row in cells.tolist()]

    def write(self, policy: str, episode: int, rows: Sequence[str], *, terminated: bool) -> None:
        names = _line([policy, str(episode), *self._scenarios[episode : episode + 1]])
        endings = [*["0,0"] * (len(rows) - 1), "1,0" if terminated else "0,1"]
        for step, (row, ending) in enumerate(zip(rows, endings, strict=True)):
            self._write(f"{names},{step},{row},{ending}\n")


def _texts(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "U":
        return values
    if values.dtype.kind != "f":
        return values.astype(np.int64).astype(str)
    return np.where(np.isnan(values), "", values.astype(str))


def _observed(observations: Observations, encoded: np.ndarray) -> Iterator[np.ndarray]:
    """Each part in the environment's terms again, as a dataset holds it."""
    for part, span in observations.spans:
        values = encoded[:, span]
        if part["kind"] == "choices":
            each = np.split(values, np.cumsum(part["sizes"])[:-1], 1)
            values = np.stack([flags.argmax(1) for flags in each], 1) + part["starts"]
        elif part["kind"] == "image" and values.dtype != np.uint8:
            values = np.rint(values * 255).astype(int)
        yield values
    if observations.sets:
        yield _slot_texts(observations, encoded)


def _slot_texts(observations: Observations, encoded: np.ndarray) -> np.ndarray:
    """As [row, slot, cell], with zeros where there is no item."""
    places, count = [], observations.max_items
    slots = observations.slots(widened(encoded, observations.shape[0]))
    for each in observations.sets:
        present = slots[..., each.marker] != 0
        if present[:, count:].any():
            raise PresetError(
                f"A trace has a fixed width. {too_many_items(each.name, present.sum(1).max(), count)}"
            )
        items = slots[present][:, each.values]
        texts = np.hstack([np.full((len(items), 1), "1"), *map(_texts, _observed(each.items, items))])
        places.append(np.full((len(encoded), count, texts.shape[1]), "0", texts.dtype))
        places[-1][present[:, :count]] = texts
    return np.concatenate(places, -1)


def _header(spaces: Spaces, kpis: Sequence[str], *, has_scenarios: bool) -> list[str]:
    def numbered(name: str, count: int) -> list[str]:
        return [f"{name}_{index}" for index in range(count)]

    seen, actions = observation_names(spaces.observations), action_names(spaces.actions)
    for slot, each in itertools.product(range(spaces.observations.max_items), spaces.observations.sets):
        path = [*(each.part["path"] or ["item"]), slot]
        seen += value_names([*path, "present"], [])
        seen += [
            name for part in each.items.parts for name in value_names(path + part["path"], part["shape"])
        ]
    header = [
        POLICY,
        "episode",
        *[SCENARIO] * has_scenarios,
        "step",
        *_labelled("obs", seen),
        *(["action"] if actions == [""] else _labelled("action", actions)),
        "reward",
    ]
    taken = {POLICY, SCENARIO}
    for name in kpis:
        while is_reserved(plain_name(name)) or plain_name(name) in taken:
            name = f"kpi_{name}"
        taken.add(plain_name(name))
        header.append(name)
    header += numbered("action_mask", spaces.actions.size * spaces.masked)
    return [*header, *numbered("measurement", spaces.measurements_size), "terminated", "truncated"]


def _labelled(stem: str, names: list[str]) -> list[str]:
    """A value's name stands in the brackets where a log may have a unit."""
    return [f"{stem}_{index}{f' ({name})' * bool(name)}" for index, name in enumerate(names)]


def _line(texts: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(as_text, texts))
    return line.getvalue().removesuffix("\r\n")
