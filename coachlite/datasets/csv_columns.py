"""Which columns of a CSV file hold what."""

import re

from coachlite.config.dataset import ColumnSettings
from coachlite.errors import PresetError, suggest
from coachlite.runs.spreadsheet import Spreadsheet, plain_name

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


class ColumnNames:
    def __init__(self, settings: ColumnSettings) -> None:
        self._given = {
            field: [names] if isinstance(names, str) else list(names) for field, names in settings if names
        }
        self._taken = {plain_name(name) for names in self._given.values() for name in names}

    def is_known(self, name: str) -> bool:
        return name in self._taken or any(_usual(field, name) for field in USUAL_NAMES)

    def find(self, sheet: Spreadsheet) -> dict[str, list[int]]:
        """For each field that the file has, the positions of its columns."""
        found = {}
        for field in USUAL_NAMES:
            if field in self._given:
                found[field] = [_position(sheet, field, name) for name in self._given[field]]
            elif usual := [name for name in sheet.names if name not in self._taken and _usual(field, name)]:
                found[field] = [_position(sheet, field, name) for name in _in_order(sheet, field, usual)]
            elif field in REQUIRED:
                raise no_column(sheet, field, USUAL_NAMES[field][0] + "_0" * (field == "observation"))
        return found


def no_column(sheet: Spreadsheet, field: str, name: str, otherwise: str = "") -> PresetError:
    header = [cell.strip() for cell in sheet.header]
    problem = f"has no column {name}{suggest(name, header)}"
    if plain_name(name) in sheet.names:
        problem = f"has no column for the {field}, since dataset.columns gives {name} another use."
    return PresetError(
        f"{sheet.path} {problem} Its header, in row {sheet.header_row}, "
        f"is: {', '.join(header):.300}. Name the column in dataset.columns.{field}{otherwise}."
    )


def _usual(field: str, name: str) -> re.Match[str] | None:
    number = "_?([0-9]{0,9})" if field in NUMBERED else "()"
    return re.fullmatch(f"({'|'.join(USUAL_NAMES[field])}){number}", name)


def _position(sheet: Spreadsheet, field: str, name: str) -> int:
    positions = [position for position, other in enumerate(sheet.names) if other == plain_name(name)]
    if not positions:
        raise no_column(sheet, field, name)
    if len(positions) > 1:
        raise PresetError(
            f"{sheet.path}, row {sheet.header_row}: columns {positions[0] + 1} and {positions[1] + 1} "
            f"are both called {name}. Rename one."
        )
    return positions[0]


def _in_order(sheet: Spreadsheet, field: str, names: list[str]) -> list[str]:
    """One name, or one series of them that is numbered from 0 or 1 with no gap."""
    parts = {name: match.groups() for name in names if (match := _usual(field, name))}
    ordered = sorted(parts, key=lambda name: int(parts[name][1] or -1))
    where, advice = f"{sheet.path}, row {sheet.header_row}", f"Say which to read in dataset.columns.{field}."
    stem, first = parts[ordered[0]]
    for number, name in enumerate(ordered, min(int(first or 0), 1)):
        if name != ordered[0] and (parts[name][0] != stem or not first or int(parts[name][1] or 0) < number):
            raise PresetError(f"{where}: both {ordered[0]} and {name} could hold the {field}. {advice}")
        if first and int(parts[name][1]) != number:
            raise PresetError(f"{where}: there is a column {name}, but no {stem}_{number}. {advice}")
    return ordered
