"""Which columns of a CSV file hold what."""

import functools
import logging
import re

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.csv_next import NEXT
from coachlite.errors import PresetError, suggest
from coachlite.runs.spreadsheet import Spreadsheet, plain_name, uncommented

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
_MORE_TIME_NAMES = tuple((name,) for name in ("time_min", "time_h", "t_s", "sim_time", "elapsed_time"))
_OF_MASK = re.compile(r"action_?masks?([\W_\d].*)?", re.DOTALL)
_OF_NEXT_OBSERVATION = re.compile(r"next_?(obs|observation|state_feature)s?([\W_\d].*)?", re.DOTALL)
_OF_OBSERVATION = re.compile(rf"({'|'.join(USUAL_NAMES['observation'])})s?[\W_\d].*", re.DOTALL)


class ColumnNames:
    def __init__(self, settings: DatasetSettings) -> None:
        self._given = {
            field: [names] if isinstance(names, str) else list(names)
            for field, names in settings.columns
            if names is not None and names != ""
        }
        self._taken = {plain_name(name) for names in self._given.values() for name in names}
        self._strict = settings.strict
        if self._strict:
            self._taken |= {plain_name(uncommented(name)) for name in self._taken}
        self._literal, self._checks_order = settings.literal, settings.check_order

    def is_known(self, name: str) -> bool:
        bare = name if self._literal else _bare(name)
        return name in self._taken or any(_usual(field, bare) for field in USUAL_NAMES)

    def is_ordered(self, sheet: Spreadsheet, observation: list[int]) -> bool:
        """Whether the observation's columns are listed or numbered, and do not just follow the file."""
        return "observation" in self._given or bool(_usual("observation", _bare(sheet.names[observation[0]])))

    def find(self, sheet: Spreadsheet, width: int | None = None) -> dict[str, list[int]]:
        """For each field that the file has, the positions of its columns. `width` is the observation's."""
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
                names = _without_next(named) if self._strict and len(named) != width else named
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
                known = TIME_NAMES + _MORE_TIME_NAMES * self._strict
                if times := next((names for names in known if places.keys() >= set(names)), None):
                    found["time"] = [places[name] for name in times]
        if self._strict:
            found |= self._next_columns(header, found)
            self._refuse_unread(sheet, found)
            return found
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

    def _next_columns(self, header: "_Header", found: dict[str, list[int]]) -> dict[str, list[int]]:
        names, read = header.sheet.names, {position for positions in found.values() for position in positions}
        free = {
            key: name
            for position, name in enumerate(names)
            if position not in read and (key := _before_next(name)) is not None
        }
        following = {}
        for next_field, field in NEXT.items():
            own = [free.get(_key(names[position]), "") for position in found.get(field, [])]
            if next_field in self._given:
                own = self._given[next_field]
                if len(own) not in (0, len(found[field])):
                    raise PresetError(
                        f"dataset.columns.{next_field} names {len(own)} columns, but the observation has "
                        f"{len(found[field])}: {listed(header.sheet, found[field])}."
                    )
            if own and all(own):
                following[next_field] = [header.position(next_field, name) for name in own]
        return following if "next_observation" in following else {}

    def _refuse_unread(self, sheet: Spreadsheet, found: dict[str, list[int]]) -> None:
        """A column that is named like a field's would be dropped, though the user surely means it."""
        read = {position for positions in found.values() for position in positions}
        for field, pattern in (
            ("observation", _OF_OBSERVATION),
            ("next_observation", _OF_NEXT_OBSERVATION),
            ("action_mask", _OF_MASK),
        ):
            unread = [
                position
                for position, name in enumerate(sheet.names)
                if position not in read
                and pattern.fullmatch(name)
                and (field == "next_observation" or _before_next(name) is None or not self._ignores_next)
            ]
            is_chosen = field in self._given or (
                field == "next_observation" and (field in found and "observation" in self._given)
            )
            if unread and not is_chosen:
                beside = found.get(field) or found.get(NEXT.get(field, ""))
                raise PresetError(
                    f"{sheet.path}, row {sheet.header_row}: it is not clear where {listed(sheet, unread)} "
                    f"belongs in the {field}{f', beside {listed(sheet, beside)}' if beside else ''}. "
                    f"List the columns to read, in order, in dataset.columns.{field}"
                    f"{', or give [] for none' * (field in NEXT)}."
                )

    @property
    def _ignores_next(self) -> bool:
        return self._given.get("next_observation") == []


def _key(name: str) -> str:
    """What a column and that of its next value have in common: `obs_0`, `state_0` and `obs[0]` give `0`."""
    words = re.findall(r"[^\W\d_]+|\d+", _bare(name))
    return re.sub(r"^(obs|observations?|state feature|state)\b ?", "", " ".join(words))


def _before_next(name: str) -> str | None:
    """The key of the column that `next_obs_0`, `obs_next_0` or `obs_0_next` follows. None for other names."""
    rest, count = re.subn(r"^next_?|[\W_]next(?![^\W\d_])", "", name, count=1)
    return _key(rest) if count else None


def _without_next(names: list[str]) -> list[str]:
    """`obs_next_price` is a part of the observation, unless every part has such a twin."""
    now = [name for name in names if _before_next(name) is None]
    return now if now and set(map(_key, now)) <= set(map(_before_next, names)) else names


def is_reserved(name: str) -> bool:
    """Whether a column of this plain name could be taken for a part of a step."""
    patterns = _OF_OBSERVATION, _OF_NEXT_OBSERVATION, _OF_MASK
    is_usual = any(_usual(field, _bare(name)) for field in USUAL_NAMES)
    return is_usual or any(pattern.fullmatch(name) for pattern in patterns)


class _Header:
    def __init__(self, sheet: Spreadsheet) -> None:
        self.sheet = sheet
        self.positions: dict[str, list[int]] = {}
        for position, name in enumerate(sheet.names):
            self.positions.setdefault(name, []).append(position)

    def position(self, field: str, name: str) -> int:
        sheet = self.sheet
        positions = self.positions.get(plain_name(name)) or self.positions.get(plain_name(uncommented(name)))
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
