"""How a CSV header is read with `dataset.strict` off.

Runs that were started by earlier releases have `strict` off. They must still read the same data from their
log as they did then.
"""

import logging
import re

from coachlite.datasets.csv_columns import CsvHeader, Positions, listed
from coachlite.datasets.log import action_names, observation_names
from coachlite.environments.spaces.description import Spaces

log = logging.getLogger(__name__)


class LenientHeader(CsvHeader):
    """Ignores `next_obs` columns, and keeps the observation's columns in the file's order."""

    def _named_observation(self, width: int | None) -> list[str]:
        return self._like_observation

    def _completed(self, found: Positions, spaces: Spaces | None) -> Positions:
        sheet, seen = self.sheet, found["observation"]
        unread = [each for name in self._like_observation if (each := self._positions[name][0]) not in seen]
        if unread and "observation" not in self._given:
            log.warning(
                "%s: the observation is %s, without %s. To choose, list its columns in "
                "dataset.columns.observation.",
                sheet.path,
                listed(sheet, seen),
                listed(sheet, unread),
            )
        if not spaces:
            return found
        names = observation_names(spaces.observations)
        if (ordered := _by_exact_name(seen[: len(names)], sheet.header, names)) != seen[: len(names)]:
            log.warning(
                "The observation's columns are read in another order than the space's, which is: %.300s. "
                "A new run with dataset.strict set to true matches them by name.",
                ", ".join(sheet.header[position].strip() for position in ordered),
            )
        return found | {"action": _by_exact_name(found["action"], sheet.header, action_names(spaces.actions))}


def _by_exact_name(positions: list[int], header: list[str], names: list[str]) -> list[int]:
    """Moves each column whose name is in `names` to that name's position. The others keep their order."""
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
    """Returns the names that a column may stand for: `steer [deg]` and `action_0 (steer)` give `steer`."""
    before, _, bracketed = column.replace("[", "(").partition("(")
    bare = _words(before)
    return [_words(column), bare, re.sub(r"^(action|obs|observation) ", "", bare), _words(bracketed)]


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
