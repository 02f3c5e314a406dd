"""A CSV file with a row for each step."""

import logging
from pathlib import Path

import numpy as np

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.csv_columns import NUMBERED, ColumnNames, listed, no_column
from coachlite.datasets.csv_episodes import sort_into_episodes
from coachlite.datasets.csv_next import NEXT, SEEN, with_final_observations
from coachlite.datasets.csv_policies import keep_policy
from coachlite.datasets.log import Log, value_count
from coachlite.datasets.part_names import (
    action_names,
    matched_to_parts,
    observation_names,
    with_actions_matched,
)
from coachlite.environments.spaces.actions import Actions, DiscreteActions
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError
from coachlite.memories.minibatches import Columns
from coachlite.runs.spreadsheet import Spreadsheet

log = logging.getLogger(__name__)

TEXTS = ("episode", "all_action_probabilities", "time")
FLAGS = ("terminated", "truncated", "action_mask")


def read_csv_log(path: Path, settings: DatasetSettings, spaces: Spaces | None) -> Log:
    names = ColumnNames(settings)
    sheet = Spreadsheet(path, names.is_known, literal=settings.literal, savetxt=settings.strict)
    columns = names.find(sheet, value_count(spaces.observations) if spaces else None)
    is_ordered = names.is_ordered(sheet, columns["observation"])
    ending = _ending(sheet, columns, settings)
    if spaces and settings.strict:
        columns = matched_to_parts(columns, sheet, spaces, is_ordered=is_ordered)
    elif spaces:
        columns = with_actions_matched(columns, sheet.header, spaces)
    if not len(sheet.rows):
        raise PresetError(f"{path} has no rows below its header.")
    whose = keep_policy(sheet, settings.policy)
    fields, is_step, step_numbers = _read_fields(sheet, columns, settings)

    never = np.zeros(len(is_step), bool)
    terminated, truncated = fields.pop("terminated", never), fields.pop("truncated", never)
    order, starts = sort_into_episodes(
        sheet,
        columns,
        is_step=is_step,
        ends=terminated | truncated,
        step_numbers=step_numbers,
        settings=settings,
    )
    choices = None
    if "all_action_probabilities" in columns and "action_probability" not in fields:
        choices = _read_listed_probabilities(sheet, columns["all_action_probabilities"][0], fields, is_step)
    fields = {field: fields.pop(field)[order] for field in list(fields)}
    is_step, terminated, truncated = is_step[order], terminated[order], truncated[order]
    # A final observation's flags are those of the step that led to it.
    before_final = np.append(~starts[1:] & ~is_step[1:], False)
    if ending == "terminated":
        terminated = np.append(starts[1:], True) & ~truncated & ~np.roll(truncated & before_final, 1)
    fields["terminated"] = is_step & (terminated | before_final & np.roll(terminated, -1))

    def place(row: int, field: str, component: int) -> str:
        return sheet.place(order[row], columns[field][component] if field in columns else None)

    layout = _layout(sheet, columns) + whose
    if spaces and spaces.actions.has_parts:
        layout += f" The action's values are, in that order: {', '.join(action_names(spaces.actions)):.300}."
    if spaces and len(spaces.observations.ordinary) > 1:
        parts = ", ".join(observation_names(spaces.observations))
        layout += f" The observation's values are, in that order: {parts:.300}."
    following = {name: fields.pop(name) for name in NEXT if name in fields}
    unordered = columns["observation"] if settings.strict and not is_ordered else []
    read = Log(
        str(path),
        fields,
        starts,
        is_step,
        place,
        actions=choices,
        layout=layout,
        observation_columns=tuple(sheet.header[position].strip() for position in unordered),
    )
    return with_final_observations(read, following, sheet, columns, order) if following else read


def _layout(sheet: Spreadsheet, columns: dict[str, list[int]]) -> str:
    read = {position for positions in columns.values() for position in positions}
    others = [position for position, name in enumerate(sheet.names) if name and position not in read]
    uses = [
        names if (names := listed(sheet, positions)) == field else f"{names} as the {field}"
        for field, positions in columns.items()
    ]
    return f"The header is row {sheet.header_row}. Columns read: {'; '.join(uses)}." + (
        f" Not read: {listed(sheet, others)}." if others else ""
    )


def _ending(sheet: Spreadsheet, columns: dict[str, list[int]], settings: DatasetSettings) -> str | None:
    if "terminated" in columns:
        if settings.ending:
            log.warning("dataset.ending has no effect, since %s has a column terminated.", sheet.path)
        return None
    if settings.ending or sheet.names[columns["observation"][0]].startswith("state_feature"):
        return settings.ending or "terminated"
    otherwise = ", or set dataset.ending to terminated or truncated to say how every episode ends"
    raise no_column(sheet, "terminated", "terminated", otherwise)


def _read_fields(
    sheet: Spreadsheet, columns: dict[str, list[int]], settings: DatasetSettings
) -> tuple[Columns, np.ndarray, np.ndarray | None]:
    """The fields that are numbers or flags, which rows have an action, and the steps' numbers."""
    numeric = {field: positions for field, positions in columns.items() if field not in TEXTS}
    read = sorted({position for positions in numeric.values() for position in positions})
    advice = "Set dataset.decimal to point or comma."
    decimal = settings.decimal or sheet.decimal_mark(read, advice)
    if settings.strict and not settings.decimal and decimal == "comma" and sheet.separator == ",":
        sheet.refuse_lone_points(read, advice)
    numbers = sheet.numbers(read, decimal, advice)
    # A row is a final observation if it has neither action nor reward.
    is_step = np.zeros(len(sheet.rows), bool)
    for position in columns["action"] + columns["reward"]:
        is_step |= ~np.isnan(numbers[position])
    if not is_step.all():
        for position in columns["action"] + columns["reward"]:
            is_step |= ~_is_blank(sheet, position)
    for position in numeric.get("action_probability", []):
        if np.isnan(numbers[position]).all() and (sheet.texts(position) == "").all():
            del numeric["action_probability"]
    step_numbers = None
    for position in numeric.pop("step", []):
        step_numbers = numbers[position]
        if len(faults := np.flatnonzero(~np.isfinite(step_numbers) & is_step)):
            raise sheet.refusal(faults[0], position, "the step's number")

    fields = {}
    for field, positions in numeric.items():
        values = np.empty((len(is_step), len(positions)), bool if field in FLAGS else np.float32)
        for component, position in enumerate(positions):
            column = numbers[position]
            is_flag = NEXT.get(field, field) in FLAGS
            valid = (column == 0) | (column == 1) if is_flag else np.abs(column) < 3e38
            is_needed = is_step | (field in SEEN)
            if field in NEXT and not valid.all():
                is_needed &= ~_is_blank(sheet, position)
            if len(faults := np.flatnonzero(~valid & is_needed)):
                raise sheet.refusal(faults[0], position, "true or false" if is_flag else "a number")
            values[:, component] = np.where(valid, column, np.nan if field in NEXT else 0)
        fields[field] = values if field in NUMBERED or field in NEXT else values[:, 0]
    return fields, is_step, step_numbers


def _is_blank(sheet: Spreadsheet, column: int) -> np.ndarray:
    return sheet.texts(column).str.to_lowercase().is_in(["", "nan"]).to_numpy()


def _read_listed_probabilities(
    sheet: Spreadsheet, column: int, fields: Columns, is_step: np.ndarray
) -> Actions | None:
    """Adds `action_probability` from Coach's cells such as `[0.2, 0.8]`, and returns their choices.

    Coach demands the column, so files fill it with anything where the probabilities are not known.
    """
    cells = sheet.texts(column).filter(is_step).str.extract_all(r"[^\s,;\[\]()]+")
    lengths, action = cells.list.len().to_numpy(), fields["action"][is_step, 0]
    count = int(lengths.max(initial=0))
    valid = (lengths == count) & np.isin(action, np.arange(count))
    if valid.all() and count:
        chances = cells.explode().cast(float, strict=False).to_numpy().reshape(-1, count)
        taken = chances[np.arange(len(action)), action.astype(int)]
        valid = (np.abs(chances.sum(1) - 1) < 0.02) & (taken > 0)
        if valid.all():
            fields["action_probability"] = np.zeros(len(is_step), np.float32)
            fields["action_probability"][is_step] = taken
            return DiscreteActions({"shape": [], "dtype": "int64", "sizes": [count], "starts": [0]})
    if not valid.all():
        log.warning(
            "%s: these are not probabilities that sum to 1 and allow the action, so the column is ignored.",
            sheet.place(np.flatnonzero(is_step)[valid.argmin()], column),
        )
    return None
