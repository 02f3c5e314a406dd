"""Which columns of a CSV file hold what."""

import functools
import logging
import re

from coachlite.config.dataset import DatasetSettings
from coachlite.errors import PresetError, suggest
from coachlite.runs.spreadsheet import Spreadsheet, plain_name

log = logging.getLogger(__name__)

USUAL_NAMES = {
    "episode": ("episode", "episode_id"),
    "step": ("step", "transition_number"),
    "observation": ("obs", "observation", "state_feature"),
    "action": ("action",),
    "reward": ("reward",),
    "terminated": ("terminated",),
    "truncated": ("truncated",),
    "action_probability": ("action_probability",),
    "all_action_probabilities": ("all_action_probabilities",),
    "action_mask": ("action_mask",),
    "measurements": ("measurement", "measurements"),
}
NUMBERED = ("observation", "action", "action_mask", "measurements")
REQUIRED = ("episode", "observation", "action", "reward")
# Only to check the order. The first that the file has is taken.
TIME_NAMES = (
    *((name,) for name in ("timestep", "time_step", "timestamp", "time_stamp", "datetime", "date_time")),
    ("date", "time"),
    *((name,) for name in ("time", "time_s", "time_sec", "time_ms", "date", "t")),
    *((f"step{ending}",) for ending in ("s", "_#", "_no", "_no.", "_number", "_index")),
)
_OF_OBSERVATION = re.compile(rf"({'|'.join(USUAL_NAMES['observation'])})s?[\W_\d].*", re.DOTALL)


class ColumnNames:
    def __init__(self, settings: DatasetSettings) -> None:
        self._given = {
            field: [names] if isinstance(names, str) else list(names)
            for field, names in settings.columns
            if names
        }
        self._taken = {plain_name(name) for names in self._given.values() for name in names}
        self._literal, self._checks_order = settings.literal, settings.check_order

    def is_known(self, name: str) -> bool:
        bare = name if self._literal else _bare(name)
        return name in self._taken or any(_usual(field, bare) for field in USUAL_NAMES)

    def find(self, sheet: Spreadsheet) -> dict[str, list[int]]:
        """For each field that the file has, the positions of its columns."""
        header, found = _Header(sheet), {}
        free = [name for name in header.positions if name not in self._taken]
        # A name with a unit stands in only for one that the file lacks.
        bare = {
            name: name if self._literal or _bare(name) in header.positions else _bare(name) for name in free
        }
        named = [name for name in free if _OF_OBSERVATION.fullmatch(name)]
        for field in USUAL_NAMES:
            usual = {name: match.groups() for name in free if (match := _usual(field, bare[name]))}
            exact = {name: parts for name, parts in usual.items() if name == bare[name]}
            # Beside plain names, one with a unit may continue their series, but does not rival it.
            kinds = {(stem, bool(number)) for stem, number in exact.values()}
            usual = exact | {n: p for n, p in usual.items() if not exact or (p[1] and (p[0], True) in kinds)}
            if field in self._given:
                names = self._given[field]
            elif usual:
                names = _in_order(sheet, field, usual)
            elif field == "observation" and named and not self._literal:
                names = named
            elif field in REQUIRED:
                raise no_column(sheet, field, USUAL_NAMES[field][0] + "_0" * (field == "observation"))
            else:
                continue
            found[field] = [header.position(field, name) for name in names]
        if self._checks_order and "step" not in found:
            if "time" in self._given:
                found["time"] = [header.position("time", name) for name in self._given["time"]]
            else:
                places = {bare[name]: header.positions[name][0] for name in free}
                if "t" in places and "t" not in sheet.header[places["t"]].strip(' "')[0]:
                    del places["t"]  # T is a temperature
                if times := next((names for names in TIME_NAMES if places.keys() >= set(names)), None):
                    found["time"] = [places[name] for name in times]
        read = set(found["observation"])
        unread = [position for name in named if (position := header.positions[name][0]) not in read]
        if unread and "observation" not in self._given:
            log.warning(
                "%s: the observation is %s, without %s. To choose, list its columns in "
                "dataset.columns.observation.",
                sheet.path,
                listed(sheet, found["observation"]),
                listed(sheet, unread),
            )
        return found


def is_reserved(name: str) -> bool:
    """Whether a column of this plain name could be taken for a part of a step."""
    return bool(_OF_OBSERVATION.fullmatch(name)) or any(_usual(field, _bare(name)) for field in USUAL_NAMES)


class _Header:
    def __init__(self, sheet: Spreadsheet) -> None:
        self.sheet = sheet
        self.positions: dict[str, list[int]] = {}
        for position, name in enumerate(sheet.names):
            self.positions.setdefault(name, []).append(position)

    def position(self, field: str, name: str) -> int:
        sheet, positions = self.sheet, self.positions.get(plain_name(name))
        if not positions:
            raise no_column(sheet, field, name)
        if len(positions) > 1:
            raise PresetError(
                f"{sheet.path}, row {sheet.header_row}: columns {positions[0] + 1} and {positions[1] + 1} "
                f"are both called {name}. Rename one."
            )
        return positions[0]


def listed(sheet: Spreadsheet, positions: list[int]) -> str:
    """The columns' names, with the middle of a long list left out."""
    names = [sheet.header[position].strip() or f"column {position + 1}" for position in positions]
    if len(names) > 20:
        names[10:-2] = [f"{len(names) - 12:,} more"]
    return ", ".join(names)


def no_column(sheet: Spreadsheet, field: str, name: str, otherwise: str = "") -> PresetError:
    header = [cell.strip() for cell in sheet.header]
    problem = f"has no column {name}{suggest(name, header)}"
    if plain_name(name) in sheet.names:
        problem = f"has no column for the {field}, since dataset.columns gives {name} another use."
    return PresetError(
        f"{sheet.path} {problem} Its header, in row {sheet.header_row}, "
        f"is: {', '.join(header):.300}. Name the column in dataset.columns.{field}{otherwise}."
    )


def _bare(name: str) -> str:
    """Without a unit in brackets, and with an index as usual: `obs[1]_(k)` is `obs_1`."""
    name = re.sub(r"^([a-z_]+?)_?(?:[.-]([0-9]+)|\[([0-9]+)\]|\(([0-9]+)\))", r"\1_\2\3\4", name)
    return re.sub(r"_?(\(.*\)|\[.*\])$", "", name)


def _usual(field: str, name: str) -> re.Match[str] | None:
    return _pattern(field).fullmatch(name)


@functools.cache
def _pattern(field: str) -> re.Pattern[str]:
    number = "_?([0-9]{0,9})" if field in NUMBERED else "()"
    return re.compile(f"({'|'.join(USUAL_NAMES[field])}){number}")


def _in_order(sheet: Spreadsheet, field: str, parts: dict[str, tuple[str, ...]]) -> list[str]:
    """One name, or one series of them that is numbered from 0 or 1 with no gap."""
    ordered = sorted(parts, key=lambda name: int(parts[name][1] or -1))
    where, advice = f"{sheet.path}, row {sheet.header_row}", f"Say which to read in dataset.columns.{field}."
    stem, first = parts[ordered[0]]
    for number, name in enumerate(ordered, min(int(first or 0), 1)):
        if name != ordered[0] and (parts[name][0] != stem or not first or int(parts[name][1] or 0) < number):
            raise PresetError(f"{where}: both {ordered[0]} and {name} could hold the {field}. {advice}")
        if first and int(parts[name][1]) != number:
            raise PresetError(f"{where}: there is a column {name}, but no {stem}_{number}. {advice}")
    return ordered
