"""Which rows of a CSV file make up each episode."""

import numpy as np

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.csv_order import check_order
from coachlite.errors import PresetError
from coachlite.runs.spreadsheet import Spreadsheet

NEW_EPISODE = "If the id is used again for a new episode, set dataset.reused_ids to true."


def sort_into_episodes(
    sheet: Spreadsheet,
    columns: dict[str, list[int]],
    *,
    is_step: np.ndarray,
    ends: np.ndarray,
    step_numbers: np.ndarray | None,
    settings: DatasetSettings,
) -> tuple[np.ndarray, np.ndarray]:
    """The rows, episode after episode as these begin in the file; and which of those begin an episode."""
    (id_column,), reused_ids = columns["episode"], settings.reused_ids
    texts = sheet.texts(id_column)
    if len(missing := (texts == "").arg_true()):
        raise sheet.refusal(missing[0], id_column, "the episode's id")
    order = np.argsort(ids := texts.rank("dense").to_numpy(), kind="stable")
    # The arrays from here on have an entry for each pair of neighbours in that order.
    earlier, later = order[:-1], order[1:]
    goes_on = ids[earlier] == ids[later]
    if settings.check_order:
        pairs = earlier[goes_on], later[goes_on]
        check_order(sheet, columns, pairs, ids=ids, step_numbers=step_numbers, reused_ids=reused_ids)

    def separate(pairs: np.ndarray, column: int, problem: str) -> None:
        """Begins a new episode between these pairs, if the user has said that ids are used again."""
        if (pairs := pairs & goes_on).any() and not reused_ids:
            first = np.flatnonzero(pairs)[later[pairs].argmin()]
            episode, row = texts[int(later[first])], sheet.rows[earlier[first]]
            raise PresetError(
                f"{sheet.place(later[first], column)}: episode {episode} {problem.format(row=row)}"
            )
        goes_on[pairs] = False

    problem = "has ended, in row {row}. If the rows are not in order, sort them, the oldest first. "
    separate(ends[earlier] & is_step[later], id_column, problem + NEW_EPISODE)
    if reused_ids:
        goes_on &= is_step[earlier]
    if len(early := earlier[goes_on & ~is_step[earlier]]):
        expected = "an action, since the episode goes on if the rows are in order"
        raise sheet.refusal(early.min(), columns["action"][0], expected)

    if step_numbers is not None:
        (step_column,) = columns["step"]
        rise = step_numbers[later] - step_numbers[earlier]  # NaN where a final observation has no number
        separate(rise <= 0, step_column, "was as far in row {row}. Sort the rows by step. " + NEW_EPISODE)
        if len(skips := later[goes_on & (rise > 1)]) and (rise[goes_on] == 1).mean() > 0.5:
            raise PresetError(
                f"{sheet.place(skips.min(), step_column)}: a step is missing before this one. "
                "Give the rows from here on an episode id of their own."
            )
    elif reused_ids is not False:
        # Simulators that run side by side take turns row by row. Blocks of rows may be two logs, joined.
        returns = goes_on & (later - earlier > 1)
        begins_block = np.append(True, returns | ~goes_on)[:-1]
        if not (returns & begins_block).any():
            problem = "broke off in row {row}. If it goes on here, set dataset.reused_ids to false. "
            separate(returns, id_column, problem + NEW_EPISODE)

    starts = np.append(True, ~goes_on)
    first_rows = order[starts][np.cumsum(starts) - 1]
    by_beginning = np.argsort(first_rows, kind="stable")
    return order[by_beginning], starts[by_beginning]
