"""The names of a Dict's or a Tuple's values: written into a trace's header, and found again in a log's.

Gymnasium sorts a Dict's keys, so the space's order is often not the one that its author wrote.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations
from coachlite.errors import PresetError
from coachlite.runs.spreadsheet import Spreadsheet

log = logging.getLogger(__name__)

_STEM = r"(action ?mask|mask|action|obs|observations?|state ?feature)"


class _Part(NamedTuple):
    path: list[Any]
    size: int


def value_names(path: list[Any], shape: Sequence[int]) -> list[str]:
    """One for each value of a part, such as `speed 1`. They are empty for a space without parts."""
    name, size = " ".join(" ".join(map(str, path)).split()), math.prod(shape)
    return [name] * size if size == 1 or not name else [f"{name} {index}" for index in range(size)]


def action_names(actions: Actions) -> list[str]:
    return [name for path, leaf in actions.leaves for name in value_names(path, np.shape(leaf.low))]


def observation_names(observations: Observations) -> list[str]:
    return [name for part in observations.ordinary for name in value_names(part["path"], part["shape"])]


def matched_to_parts(
    columns: dict[str, list[int]], sheet: Spreadsheet, spaces: Spaces, *, is_ordered: bool
) -> dict[str, list[int]]:
    """`is_ordered` says that the user has numbered or listed the observation's columns."""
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
        own, sets = columns[field][:count], columns[field][count:]
        if len(own) < count or (sets and not spaces.observations.sets) or len(parts[field]) < 2:
            continue  # a wrong count is refused later
        ordered, unnamed = _by_name(own, sheet.header, parts[field])
        keys = [".".join(map(str, part.path)) for part in unnamed if str in map(type, part.path)]
        if field == "observation" and not is_ordered and len(keys) > 1:
            raise PresetError(
                f"{sheet.path}, row {sheet.header_row}: the header does not say which columns hold the "
                f"observation's parts {', '.join(keys):.300}. Name the columns after them, as in "
                f"obs_{keys[0]}, or list them in dataset.columns.observation in the space's order: "
                f"{', '.join(observation_names(spaces.observations)):.300}."
            )
        matched[field] = ordered + sets
        if following := columns.get(f"next_{field}"):
            next_of = dict(zip(columns[field], following, strict=True))
            matched[f"next_{field}"] = [next_of[position] for position in matched[field]]
    return matched


def _by_name(positions: list[int], header: list[str], parts: list[_Part]) -> tuple[list[int], list[_Part]]:
    """The columns in the parts' order, and the parts that were filled from those left over, in order."""
    names = _part_names(parts)
    claims: list[dict[int, list[str]]] = [{} for _ in parts]  # columns, and their words after the name
    for position in positions:
        if found := _named_part(header[position], names):
            claims[found[0]][position] = found[1]
    chosen: list[list[int]] = []
    for part, own in zip(parts, claims, strict=True):
        numbered = {position: rest for position, rest in own.items() if all(map(str.isdecimal, rest))}
        if len(own) > part.size:  # such as `temp` and `temp_outside`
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
    """A part goes by its whole path or by its last key, where no other part does."""
    names: dict[str, int] = {}
    for first in (-1, 0):
        own = [_joined(_tokens(" ".join(map(str, part.path[first:])))) for part in parts]
        counts = Counter(own)
        names |= {name: n for n, name in enumerate(own) if counts[name] == 1 and any(map(str.isalpha, name))}
    return names


def _named_part(column: str, names: dict[str, int]) -> tuple[int, list[str]] | None:
    """`Steer`, `steer [deg]`, `action_steer_1` and `action_0 (steer)` all name the part `steer`."""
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
    """So that `roomTemp` and `room_temp` are one name."""
    return re.sub(r"(?<=\D) (?=\D)", "", " ".join(tokens))


def with_actions_matched(
    columns: dict[str, list[int]], header: list[str], spaces: Spaces
) -> dict[str, list[int]]:
    """The rule without `dataset.strict`, by which a stored run learned: its observations do not move."""
    seen, names = columns["observation"], observation_names(spaces.observations)
    if (ordered := _by_exact_name(seen[: len(names)], header, names)) != seen[: len(names)]:
        log.warning(
            "The observation's columns are read in another order than the space's, which is: %.300s. "
            "A new run with dataset.strict set to true matches them by name.",
            ", ".join(header[position].strip() for position in ordered),
        )
    return columns | {"action": _by_exact_name(columns["action"], header, action_names(spaces.actions))}


def _by_exact_name(positions: list[int], header: list[str], names: list[str]) -> list[int]:
    """A column that bears a value's name goes to that value's place, and the others keep their order."""
    places = {_words(name): place for place, name in enumerate(names) if any(map(str.isalpha, name))}
    if not places or len(positions) != len(names):
        return positions
    named: dict[int, int] = {}
    for position in positions:
        if found := [places[name] for name in _readings(header[position]) if name in places]:
            named.setdefault(found[0], position)
    others = iter(position for position in positions if position not in named.values())
    return [named[place] if place in named else next(others) for place in range(len(names))]


def _readings(column: str) -> list[str]:
    """`Steer`, `steer [deg]`, `action_steer` and `action_0 (steer)` can all be read as `steer`."""
    before, _, bracketed = column.replace("[", "(").partition("(")
    bare = _words(before)
    return [_words(column), bare, re.sub(r"^(action|obs|observation) ", "", bare), _words(bracketed)]


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
