"""Columns such as `next_obs_0`, which hold what was observed after the row's action."""

import dataclasses

import numpy as np

from coachlite.datasets.log import Log
from coachlite.errors import PresetError
from coachlite.memories.minibatches import Columns
from coachlite.runs.spreadsheet import Spreadsheet

SEEN = ("observation", "action_mask", "measurements")  # what a row with no action still has
NEXT = {f"next_{field}": field for field in SEEN}
ROUNDING = 0.01  # of a column's standard deviation


def with_final_observations(
    log: Log, following: Columns, sheet: Spreadsheet, columns: dict[str, list[int]], order: np.ndarray
) -> Log:
    """Adds a row after each episode's last step. `following` has the fields of `NEXT`, with NaN for blanks.

    `order` gives the sheet's row for each of the log's.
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
        # Nothing is learned from what follows a termination, so it may be left out.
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
    source, is_added = inserted(order, order[last]), inserted(np.zeros(len(order), bool), 1)

    def place(row: int, field: str, component: int) -> str:
        field = f"next_{field}" if is_added[row] else field
        return sheet.place(source[row], columns[field][component] if field in columns else None)

    return dataclasses.replace(
        log,
        fields=fields,
        episode_start=inserted(log.episode_start),
        is_step=inserted(log.is_step),
        place=place,
        added_rows=len(last),
    )


def _require_next_rows_agree(
    log: Log, following: np.ndarray, sheet: Spreadsheet, columns: dict[str, list[int]], order: np.ndarray
) -> None:
    """Returns, n-step targets and replay all take an episode's rows for consecutive steps."""
    for component, observed in enumerate(log.fields["observation"].T):
        stated = following[:-1, component]
        agrees = np.isclose(stated, observed[1:], atol=ROUNDING * observed.std(dtype=float))
        if len(faults := np.flatnonzero(~(agrees | np.isnan(stated) | log.episode_start[1:]))):
            row = faults[0]
            raise PresetError(
                f"{sheet.place(order[row], columns['next_observation'][component])}: the next observation "
                f"is {stated[row]:g}, but the episode's next row, {sheet.rows[order[row + 1]]}, has "
                f"{observed[row + 1]:g}. Sort the rows, the oldest first, and begin a new episode id where "
                "steps are missing. To ignore these columns, set dataset.columns.next_observation to []."
            )
