"""Reads a CSV file that has a row for each step."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from coachlite.config.dataset import ALL_POLICIES, DatasetSettings
from coachlite.datasets.csv_columns import (
    NEXT,
    NUMBERED,
    SEEN,
    CsvHeader,
    Positions,
    listed,
    no_column,
    unread_columns,
)
from coachlite.datasets.csv_episodes import sort_into_episodes
from coachlite.datasets.log import Log, action_names, observation_names
from coachlite.datasets.older_rules import LenientHeader
from coachlite.environments.spaces.actions import Actions, DiscreteActions
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError, suggest
from coachlite.memories.minibatches import Columns
from coachlite.runs.results import POLICY
from coachlite.runs.spreadsheet import Spreadsheet

log = logging.getLogger(__name__)

TEXTS = ("episode", "all_action_probabilities", "time")
FLAGS = ("terminated", "truncated", "action_mask")
# A row's next observation may differ by this much from the observation in the following row, to allow for
# rounding. The unit is the standard deviation of the observation's column.
_ROUNDING = 0.01


def read_csv_log(path: Path, settings: DatasetSettings, spaces: Spaces | None) -> Log:
    header = (CsvHeader if settings.strict else LenientHeader)(path, settings)
    sheet, columns = header.sheet, header.find(spaces)
    ending = _ending(sheet, columns, settings)
    if not len(sheet.rows):
        raise PresetError(f"{path} has no rows below its header.")
    whose = _keep_policy(sheet, settings.policy)
    fields, is_step, step_numbers = _read_fields(sheet, columns, settings)

    never = np.zeros(len(is_step), bool)
    terminated, truncated = fields.pop("terminated", never), fields.pop("truncated", never)
    ends = terminated | truncated
    order, starts = sort_into_episodes(
        sheet, columns, is_step=is_step, ends=ends, step_numbers=step_numbers, settings=settings
    )
    choices = None
    if "all_action_probabilities" in columns and "action_probability" not in fields:
        choices = _read_listed_probabilities(sheet, columns["all_action_probabilities"][0], fields, is_step)
    fields = {field: fields.pop(field)[order] for field in list(fields)}
    is_step, terminated, truncated = is_step[order], terminated[order], truncated[order]
    # If a row holds only a final observation, its `terminated` and `truncated` apply to the step before it.
    before_final = np.append(~starts[1:] & ~is_step[1:], False)
    if ending == "terminated":
        terminated = np.append(starts[1:], True) & ~truncated & ~np.roll(truncated & before_final, 1)
    fields["terminated"] = is_step & (terminated | before_final & np.roll(terminated, -1))

    following = {name: fields.pop(name) for name in NEXT if name in fields}

    def place(row: int, field: str, component: int) -> str:
        return sheet.place(order[row], columns[field][component] if field in columns else None)

    layout = _layout(sheet, columns) + whose + (_part_order(spaces) if spaces else "")
    names = header.unordered_names
    read = Log(str(path), fields, starts, is_step, place, None, choices, layout, observation_columns=names)
    return _with_final_observations(read, following, sheet, columns, order) if following else read


def _layout(sheet: Spreadsheet, columns: Positions) -> str:
    others = unread_columns(sheet, columns)
    uses = [
        names if (names := listed(sheet, positions)) == field else f"{names} as the {field}"
        for field, positions in columns.items()
    ]
    return f"The header is row {sheet.header_row}. Columns read: {'; '.join(uses)}." + (
        f" Not read: {listed(sheet, others)}." if others else ""
    )


def _part_order(spaces: Spaces) -> str:
    names = {
        "action": action_names(spaces.actions) if spaces.actions.has_parts else [],
        "observation": observation_names(spaces.observations) if spaces.observations.ordinary[1:] else [],
    }
    return "".join(
        f" The {field}'s values are, in that order: {', '.join(own):.300}."
        for field, own in names.items()
        if own
    )


def _keep_policy(sheet: Spreadsheet, chosen: str | None) -> str:
    """Keeps only the `chosen` policy's rows in `sheet`, and returns a sentence that tells the user so."""
    if chosen == ALL_POLICIES or (chosen is None and POLICY not in sheet.names):
        return ""
    if POLICY not in sheet.names:
        raise PresetError(f"dataset.policy is {chosen!r}, but {sheet.path} has no column {POLICY}.")
    column = sheet.names.index(POLICY)
    policies = sheet.literal_texts(column)
    names = list(dict.fromkeys(policies))
    shown = f"{', '.join(map(repr, names)):.300}"
    if chosen is None:
        # A trace from an evaluation calls the trained policy "policy", and also has rows from the baselines,
        # so the user must choose. Any other log may mix policies on purpose.
        if len(names) > 1 and POLICY in names:
            raise PresetError(
                f"{sheet.path} holds several policies: {shown}. Choose one with dataset.policy, or give "
                f"{ALL_POLICIES!r} there to ignore the column."
            )
        return f" It mixes the policies {shown}; dataset.policy would choose one." if len(names) > 1 else ""
    if chosen not in names:
        raise PresetError(f"{sheet.path} has no policy {chosen!r}{suggest(chosen, names)} It has {shown}.")
    sheet.keep([policy == chosen for policy in policies])
    others = len(policies) - len(sheet.rows)
    return f" These are the rows of the policy {chosen!r}; {others:,} of other policies are left out."


def _ending(sheet: Spreadsheet, columns: Positions, settings: DatasetSettings) -> str | None:
    if "terminated" in columns:
        if settings.ending:
            log.warning("dataset.ending has no effect, since %s has a column terminated.", sheet.path)
        return None
    if settings.ending or sheet.names[columns["observation"][0]].startswith("state_feature"):
        return settings.ending or "terminated"
    otherwise = ", or set dataset.ending to terminated or truncated to say how every episode ends"
    raise no_column(sheet, "terminated", "terminated", otherwise)


def _read_fields(
    sheet: Spreadsheet, columns: Positions, settings: DatasetSettings
) -> tuple[Columns, np.ndarray, np.ndarray | None]:
    """Returns the numeric and boolean fields, flags for the rows with an action, and any step numbers."""
    numeric = {field: positions for field, positions in columns.items() if field not in TEXTS}
    read = sorted({position for positions in numeric.values() for position in positions})
    advice = "Set dataset.decimal to point or comma."
    decimal = settings.decimal or sheet.decimal_mark(read, advice)
    if settings.strict and not settings.decimal and decimal == "comma" and sheet.separator == ",":
        sheet.refuse_lone_points(read, advice)
    numbers = sheet.numbers(read, decimal, advice)
    # A row with neither an action nor a reward holds only an episode's final observation.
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
    """Adds `action_probability` to `fields`, from a column with cells such as `[0.2, 0.8]`.

    Returns the discrete action space that the cells imply. Intel's Coach requires this column, so its users
    fill it with placeholders if they do not know the probabilities. A column of placeholders is ignored with
    a warning, and the result is None.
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


def _with_final_observations(
    log: Log, following: Columns, sheet: Spreadsheet, columns: Positions, order: np.ndarray
) -> Log:
    """Adds a row for each episode's final observation, which is read from columns such as `next_obs_0`.

    `following` holds those columns, with NaN for blanks. `order` maps each row of `log` to its row in
    `sheet`.
    """
    is_last = np.roll(log.episode_start, -1)
    _require_next_rows_agree(log, following["next_observation"], sheet, columns, order)
    if lacking := [name for name, field in NEXT.items() if field in log.fields and name not in following]:
        advice = f" Without columns {lacking[0]}_0, ..., the last row of an episode gives no transition."
        return dataclasses.replace(log, layout=log.layout + advice)
    is_given = ~np.isnan(following["next_observation"]).all(1)
    last = np.flatnonzero(is_last & log.is_step & is_given)
    is_complete = np.ones(len(last), bool)
    for name, values in following.items():
        is_blank = np.isnan(values[last])
        is_complete &= ~is_blank.any(1)
        # The observation after a termination is never learned from, so it may be blank.
        if len(blanks := np.argwhere(is_blank & ~log.fields["terminated"][last, None])):
            row, component = blanks[0]
            raise sheet.refusal(order[last[row]], columns[name][component], "a number")
    last = last[is_complete]

    def inserted(values: np.ndarray, added: np.ndarray | int = 0) -> np.ndarray:
        return np.insert(values, last + 1, added, 0)

    fields = {
        field: inserted(values, following[f"next_{field}"][last] if field in SEEN else 0)
        for field, values in log.fields.items()
    }
    source, is_added = inserted(np.arange(len(order)), last), inserted(np.zeros(len(order), bool), 1)

    def place(row: int, field: str, component: int) -> str:
        return log.place(source[row], f"next_{field}" if is_added[row] else field, component)

    return dataclasses.replace(
        log,
        fields=fields,
        episode_start=inserted(log.episode_start),
        is_step=inserted(log.is_step),
        place=place,
        added_rows=len(last),
    )


def _require_next_rows_agree(
    log: Log, following: np.ndarray, sheet: Spreadsheet, columns: Positions, order: np.ndarray
) -> None:
    """Raises unless each row's next observation equals the observation in the episode's following row.

    Learning assumes that no steps are missing between rows.
    """
    for component, observed in enumerate(log.fields["observation"].T):
        stated = following[:-1, component]
        agrees = np.isclose(stated, observed[1:], atol=_ROUNDING * observed.std(dtype=float))
        if len(faults := np.flatnonzero(~(agrees | np.isnan(stated) | log.episode_start[1:]))):
            row = faults[0]
            raise PresetError(
                f"{sheet.place(order[row], columns['next_observation'][component])}: the next observation "
                f"is {stated[row]:g}, but the episode's next row, {sheet.rows[order[row + 1]]}, has "
                f"{observed[row + 1]:g}. Sort the rows, the oldest first, and begin a new episode id where "
                "steps are missing. To ignore these columns, set dataset.columns.next_observation to []."
            )
