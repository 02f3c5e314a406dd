"""Maps a CSV log's columns to the fields of a step, and to the parts of Dict and Tuple spaces."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.log import observation_names
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError, suggest
from coachlite.runs.spreadsheet import Spreadsheet, plain_name, uncommented

Positions = dict[str, list[int]]  # maps a field, such as "reward", to the indices of its CSV columns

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
# The fields that are filled in a row that holds only an episode's final observation.
SEEN = ("observation", "action_mask", "measurements")
NEXT = {f"next_{field}": field for field in SEEN}
# Names of time columns, in order of preference. Times are used only to check the order of the rows.
TIME_NAMES = (
    *((name,) for name in ("timestep", "time_step", "timestamp", "time_stamp", "datetime", "date_time")),
    ("date", "time"),
    *((name,) for name in ("time", "time_s", "time_sec", "time_ms", "date", "t")),
    *((f"step{ending}",) for ending in ("s", "_#", "_no", "_no.", "_number", "_index")),
)
_STRICT_TIME_NAMES = tuple((name,) for name in ("time_min", "time_h", "t_s", "sim_time", "elapsed_time"))
# Matches a prefix before the name of a Dict or Tuple part, such as `obs` in `obs_speed`.
_STEM = r"(action ?mask|mask|action|obs|observations?|state ?feature)"
_OF_MASK = re.compile(r"action_?masks?([\W_\d].*)?", re.DOTALL)
_OF_NEXT_OBSERVATION = re.compile(r"next_?(obs|observation|state_feature)s?([\W_\d].*)?", re.DOTALL)
_OF_OBSERVATION = re.compile(rf"({'|'.join(USUAL_NAMES['observation'])})s?[\W_\d].*", re.DOTALL)


class CsvHeader:
    """Opens a CSV log as `sheet`, and finds the columns of each field."""

    def __init__(self, path: Path, settings: DatasetSettings) -> None:
        self._settings = settings
        self._given = {
            field: [names] if isinstance(names, str) else list(names)
            for field, names in settings.columns
            if names is not None and names != ""
        }
        given = [name for names in self._given.values() for name in names]
        spellings = {plain_name(spelling) for name in given for spelling in (name, uncommented(name))}

        def is_known(name: str) -> bool:
            return name in spellings or any(_usual(field, self._without_unit(name)) for field in USUAL_NAMES)

        self.sheet = Spreadsheet(path, is_known, literal=settings.literal, savetxt=settings.strict)
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.sheet.names):
            self._positions.setdefault(name, []).append(position)
        taken = set(map(self._as_in_header, given))
        self._free = [name for name in self._positions if name not in taken]
        # The columns whose names begin like an observation's, such as `obs_speed`.
        self._like_observation = list(filter(_OF_OBSERVATION.fullmatch, self._free))
        # The names of the observation's columns, in the order in which they are read. `find` sets this only
        # if neither numbers in the names nor `dataset.columns` give their order.
        self.unordered_names: tuple[str, ...] = ()

    def find(self, spaces: Spaces | None) -> Positions:
        found: Positions = {}
        # Treat `reward (usd)` as `reward`, unless the file also has a column `reward`.
        bare = {name: self._without_unit(name) for name in self._free}
        bare = {name: name if own in self._positions else own for name, own in bare.items()}
        for field in USUAL_NAMES:
            names = self._given.get(field) or self._usual_names(field, bare)
            if not names and field == "observation" and not self._settings.literal:
                names = self._named_observation(spaces.observations.value_count if spaces else None)
            if names:
                found[field] = [self._position(field, name) for name in names]
            elif field in REQUIRED:
                raise no_column(self.sheet, field, USUAL_NAMES[field][0] + "_0" * (field == "observation"))
        if self._settings.check_order and "step" not in found and (times := self._time_columns(bare)):
            found["time"] = times
        return self._completed(found, spaces)

    def _without_unit(self, name: str) -> str:
        return name if self._settings.literal else _bare(name)

    def _usual_names(self, field: str, bare: dict[str, str]) -> list[str]:
        usual = {name: match.groups() for name in self._free if (match := _usual(field, bare[name]))}
        exact = {name: parts for name, parts in usual.items() if name == bare[name]}
        # If some column names have no unit, ignore those that have one, unless they continue a numbered
        # series. For example, if the file has `obs_0`, then `obs_1 (m)` is read but `obs (m)` is not.
        kinds = {(stem, bool(number)) for stem, number in exact.values()}
        usual = exact | {n: p for n, p in usual.items() if not exact or (p[1] and (p[0], True) in kinds)}
        return _in_order(self.sheet, field, usual) if usual else []

    def _named_observation(self, width: int | None) -> list[str]:
        """Returns the observation's columns when they are named, like `obs_price`, and not numbered.

        If every such column has a partner like `obs_next_price`, the partners are taken to be the next
        observation, and are left out. They are kept if the total number of columns equals `width`, the number
        of values in an observation.
        """
        names = self._like_observation
        now = [name for name in names if _before_next(name) is None]
        has_twins = now and set(map(_key, now)) <= set(map(_before_next, names))
        return now if has_twins and len(names) != width else names

    def _time_columns(self, bare: dict[str, str]) -> list[int]:
        if "time" in self._given:
            return [self._position("time", name) for name in self._given["time"]]
        places = {own: self._positions[name][0] for name, own in bare.items()}
        if "t" in places and "t" not in self.sheet.header[places["t"]].strip(' "')[0]:
            del places["t"]  # a capital T usually means temperature
        known = TIME_NAMES + _STRICT_TIME_NAMES if self._settings.strict else TIME_NAMES
        names = next((names for names in known if places.keys() >= set(names)), ())
        return [places[name] for name in names]

    def _completed(self, found: Positions, spaces: Spaces | None) -> Positions:
        """Adds the next observation's columns, and puts a Dict's or Tuple's columns in the space's order."""
        sheet = self.sheet
        found |= self._next_columns(found)
        self._refuse_unread(found)
        first = _bare(sheet.names[found["observation"][0]])
        is_ordered = "observation" in self._given or bool(_usual("observation", first))
        if spaces:
            found = _matched_to_parts(found, sheet, spaces, is_ordered=is_ordered)
        if not is_ordered:
            self.unordered_names = tuple(sheet.header[position].strip() for position in found["observation"])
        return found

    def _next_columns(self, found: Positions) -> Positions:
        """Finds columns such as `next_obs_0`, and orders them like the matching columns such as `obs_0`."""
        names = self.sheet.names
        unread = [names[position] for position in unread_columns(self.sheet, found)]
        free = {key: name for name in unread if (key := _before_next(name)) is not None}
        following = {}
        for next_field, field in NEXT.items():
            own = [free.get(_key(names[position]), "") for position in found.get(field, [])]
            if next_field in self._given:
                own = self._given[next_field]
                if len(own) not in (0, len(found[field])):
                    raise PresetError(
                        f"dataset.columns.{next_field} names {len(own)} columns, but the observation has "
                        f"{len(found[field])}: {listed(self.sheet, found[field])}."
                    )
            if own and all(own):
                following[next_field] = [self._position(next_field, name) for name in own]
        return following if "next_observation" in following else {}

    def _refuse_unread(self, found: Positions) -> None:
        """Raises if a column is named like a field but would not be read, since that is surely a mistake."""
        sheet, ignores_next = self.sheet, self._given.get("next_observation") == []
        for field, pattern in (
            ("observation", _OF_OBSERVATION),
            ("next_observation", _OF_NEXT_OBSERVATION),
            ("action_mask", _OF_MASK),
        ):
            unread = [each for each in unread_columns(sheet, found) if pattern.fullmatch(sheet.names[each])]
            if ignores_next:
                unread = [each for each in unread if _before_next(sheet.names[each]) is None]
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

    def _as_in_header(self, name: str) -> str:
        """Normalises a name from `dataset.columns`, dropping any `#` that `numpy.savetxt` put before it."""
        return plain_name(name if plain_name(name) in self._positions else uncommented(name))

    def _position(self, field: str, name: str) -> int:
        sheet, positions = self.sheet, self._positions.get(self._as_in_header(name))
        if not positions:
            raise no_column(sheet, field, name)
        if len(positions) > 1:
            raise PresetError(
                f"{sheet.path}, row {sheet.header_row}: columns {positions[0] + 1} and {positions[1] + 1} "
                f"are both called {name}. Rename one."
            )
        return positions[0]


def unread_columns(sheet: Spreadsheet, found: Positions) -> list[int]:
    read = {position for positions in found.values() for position in positions}
    return [position for position, name in enumerate(sheet.names) if name and position not in read]


def listed(sheet: Spreadsheet, positions: list[int]) -> str:
    """Returns the columns' names for a message, omitting the middle of a long list."""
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


def is_reserved(name: str) -> bool:
    """Returns whether a column with this normalised name could be read as a field of a step."""
    patterns = _OF_OBSERVATION, _OF_NEXT_OBSERVATION, _OF_MASK
    is_usual = any(_usual(field, _bare(name)) for field in USUAL_NAMES)
    return is_usual or any(pattern.fullmatch(name) for pattern in patterns)


def _bare(name: str) -> str:
    """Removes a bracketed unit from a column name, and writes any index as `_1`.

    For example, `obs[1]_(k)` becomes `obs_1`.
    """
    name = re.sub(r"^([a-z_]+?)_?(?:[.-]([0-9]+)|\[([0-9]+)\]|\(([0-9]+)\))", r"\1_\2\3\4", name)
    return re.sub(r"_?(\(.*\)|\[.*\])$", "", name)


def _usual(field: str, name: str) -> re.Match[str] | None:
    """Matches `name` against the field's usual column names. For `obs_2`, the groups are `obs` and `2`."""
    number = "_?([0-9]{0,9})" if field in NUMBERED else "()"
    return re.fullmatch(f"({'|'.join(USUAL_NAMES[field])}){number}", name)


def _in_order(sheet: Spreadsheet, field: str, parts: dict[str, tuple[str, ...]]) -> list[str]:
    """Sorts column names by their number, and raises unless they count from 0 or 1 without a gap.

    `parts` maps each name to its stem and number, such as `("obs", "2")`.
    """
    ordered = sorted(parts, key=lambda name: int(parts[name][1] or -1))
    where, advice = f"{sheet.path}, row {sheet.header_row}", f"Say which to read in dataset.columns.{field}."
    stem, first = parts[ordered[0]]
    for number, name in enumerate(ordered, min(int(first or 0), 1)):
        if name != ordered[0] and (parts[name][0] != stem or not first or int(parts[name][1] or 0) < number):
            raise PresetError(f"{where}: both {ordered[0]} and {name} could hold the {field}. {advice}")
        if first and int(parts[name][1]) != number:
            raise PresetError(f"{where}: there is a column {name}, but no {stem}_{number}. {advice}")
    return ordered


def _key(name: str) -> str:
    """Returns the name without its observation prefix: `obs_0`, `state_0` and `obs[0]` all give `0`."""
    return re.sub(r"^(obs|observations?|state feature|state)\b ?", "", " ".join(_tokens(_bare(name))))


def _before_next(name: str) -> str | None:
    """If `name` is a column of the next step, returns the `_key` of the matching column of this step.

    For example, `next_obs_0`, `obs_next_0` and `obs_0_next` all give `_key("obs_0")`. Other names give None.
    """
    rest, count = re.subn(r"^next_?|[\W_]next(?![^\W\d_])", "", name, count=1)
    return _key(rest) if count else None


class _Part(NamedTuple):
    path: list[Any]
    size: int


def _matched_to_parts(
    columns: Positions, sheet: Spreadsheet, spaces: Spaces, *, is_ordered: bool
) -> Positions:
    """Sorts each field's columns into the order of the space's parts, by matching their names.

    Gymnasium sorts a Dict's keys, so the space's order often differs from the order in the user's code.
    `is_ordered` says that the user has numbered or listed the observation's columns.
    """
    leaves = spaces.actions.leaves
    parts = {
        "observation": [
            _Part(part["path"], math.prod(part["shape"])) for part in spaces.observations.ordinary
        ],
        "action": [_Part(path, np.size(leaf.low)) for path, leaf in leaves],
        "action_mask": [_Part(path, leaf.size) for path, leaf in leaves if leaf.discrete],
    }
    matched = dict(columns)
    for field in parts.keys() & columns.keys():
        count = sum(part.size for part in parts[field])
        own, slots = columns[field][:count], columns[field][count:]
        has_slots = field == "observation" and spaces.observations.slots_in_log(len(columns[field]))
        if not (len(columns[field]) == count or has_slots) or len(parts[field]) < 2:
            # Either there is nothing to sort, or the number of columns is wrong. `encode` reports the latter.
            continue
        ordered, unnamed = _by_name(own, sheet.header, parts[field])
        keys = [".".join(map(str, part.path)) for part in unnamed if str in map(type, part.path)]
        if field == "observation" and not is_ordered and len(keys) > 1:
            raise PresetError(
                f"{sheet.path}, row {sheet.header_row}: the header does not say which columns hold the "
                f"observation's parts {', '.join(keys):.300}. Name the columns after them, as in "
                f"obs_{keys[0]}, or list them in dataset.columns.observation in the space's order: "
                f"{', '.join(observation_names(spaces.observations)):.300}."
            )
        matched[field] = ordered + slots
        if following := columns.get(f"next_{field}"):
            next_of = dict(zip(columns[field], following, strict=True))
            matched[f"next_{field}"] = [next_of[position] for position in matched[field]]
    return matched


def _by_name(positions: list[int], header: list[str], parts: list[_Part]) -> tuple[list[int], list[_Part]]:
    """Returns the columns in the order of `parts`, and a list of the parts that too few columns name.

    Those parts get the leftover columns, in the file's order.
    """
    names = _part_names(parts)
    # For each part, a dict of the columns whose names match the part's name. It maps a column's position to
    # the remaining words of its name, such as `["1"]` for `steer_1`.
    claims: list[dict[int, list[str]]] = [{} for _ in parts]
    for position in positions:
        if found := _named_part(header[position], names):
            claims[found[0]][position] = found[1]
    chosen: list[list[int]] = []
    for part, own in zip(parts, claims, strict=True):
        numbered = {position: rest for position, rest in own.items() if all(map(str.isdecimal, rest))}
        # Too many columns match this part, as when `temp_outside` is taken for a column of `temp`.
        if len(own) > part.size:
            own = numbered if len(numbered) <= part.size else {}
        if own == numbered and len(own) == part.size:
            own = dict(sorted(own.items(), key=lambda claim: list(map(int, claim[1]))))
        chosen.append(list(own))
    unnamed = [part for part, own in zip(parts, chosen, strict=True) if len(own) < part.size]
    taken = {position for own in chosen for position in own}
    others = iter(position for position in positions if position not in taken)
    for part, filled in zip(parts, chosen, strict=True):
        filled += [next(others) for _ in range(part.size - len(filled))]
    return [position for own in chosen for position in own], unnamed


def _part_names(parts: list[_Part]) -> dict[str, int]:
    """Maps the names by which a column can refer to a part to that part's index in `parts`.

    A part's names are its full path and the last key of that path. Ambiguous names are left out.
    """
    names: dict[str, int] = {}
    for first in (-1, 0):
        own = [_joined(_tokens(" ".join(map(str, part.path[first:])))) for part in parts]
        counts = Counter(own)
        names |= {name: n for n, name in enumerate(own) if counts[name] == 1 and any(map(str.isalpha, name))}
    return names


def _named_part(column: str, names: dict[str, int]) -> tuple[int, list[str]] | None:
    """Finds the part of the space that a column's name refers to, or returns None.

    Returns the part's index, and the words that follow the part's name. For example, `Steer`, `steer [deg]`,
    `action_steer_1` and `action_0 (steer)` all refer to the part `steer`.
    """
    before, _, bracketed = re.sub(r"\[(\d+)\]", r" \1 ", column).replace("[", "(").partition("(")
    bare = " ".join(_tokens(before))
    if re.fullmatch(rf"{_STEM} \d+", bare):
        readings = [bracketed]
    else:
        readings = [bare, re.sub(f"^{_STEM} ", "", bare), column, bracketed]
    found = [
        (names[name], tokens[length:])
        for tokens in map(_tokens, readings)
        for length in range(len(tokens), 0, -1)
        if (name := _joined(tokens[:length])) in names
    ]
    return min(found, key=lambda match: len(match[1]), default=None)


def _tokens(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.casefold())


def _joined(tokens: list[str]) -> str:
    """Joins words without spaces, so that `roomTemp` and `room_temp` are one name."""
    return re.sub(r"(?<=\D) (?=\D)", "", " ".join(tokens))
