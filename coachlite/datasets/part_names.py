"""The names of a Dict's or a Tuple's values: written into a trace's header, and found again in a log's."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from coachlite.environments.spaces.actions import Actions
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.observations import Observations

log = logging.getLogger(__name__)


def value_names(path: list[Any], shape: Sequence[int]) -> list[str]:
    """One for each value of a part, such as `speed 1`. They are empty for a space without parts."""
    name, size = " ".join(" ".join(map(str, path)).split()), math.prod(shape)
    return [name] * size if size == 1 or not name else [f"{name} {index}" for index in range(size)]


def action_names(actions: Actions) -> list[str]:
    return [name for path, leaf in actions.leaves for name in value_names(path, np.shape(leaf.low))]


def observation_names(observations: Observations) -> list[str]:
    return [name for part in observations.ordinary for name in value_names(part["path"], part["shape"])]


def matched_to_parts(
    columns: dict[str, list[int]], header: list[str], spaces: Spaces
) -> dict[str, list[int]]:
    """Gymnasium sorts a Dict's keys, so the space's order is often not the one that its author wrote."""
    seen, names = columns["observation"], observation_names(spaces.observations)
    # A stored run must read its observations as it did, so these are not moved.
    if (ordered := _in_order(seen[: len(names)], header, names)) != seen[: len(names)]:
        log.warning(
            "The observation's columns are read in another order than the space's, which is: %.300s. "
            "List them so in dataset.columns.observation.",
            ", ".join(header[position].strip() for position in ordered),
        )
    return columns | {"action": _in_order(columns["action"], header, action_names(spaces.actions))}


def _in_order(positions: list[int], header: list[str], names: list[str]) -> list[int]:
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
