"""Which rows of a CSV file make up each episode."""

import numpy as np
import polars as pl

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
    if not settings.literal:
        texts = texts.str.normalize("NFC")  # an accent is saved in two ways
        _refuse_mistyped_ids(sheet, id_column, texts, ends | ~is_step)
    order = np.argsort(ids := texts.rank("dense").to_numpy(), kind="stable")
    # The arrays from here on have an entry for each pair of neighbours in that order.
    earlier, later = order[:-1], order[1:]
    goes_on = ids[earlier] == ids[later]
    if settings.check_order:
        pairs = earlier[goes_on], later[goes_on]
        check_order(sheet, columns, pairs, ids=ids, step_numbers=step_numbers, settings=settings)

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


def _refuse_mistyped_ids(sheet: Spreadsheet, column: int, texts: pl.Series, ends: np.ndarray) -> None:
    """One row's `Mon` or `mon.` beside `mon`. Ids such as `aB` and `Ab` that each have an ending are two."""
    ids = (
        pl.DataFrame({"id": texts, "ends": ends})
        .with_row_index()
        .group_by("id")
        .agg(pl.col("ends").any(), rows=pl.len(), first=pl.col("index").min(), last=pl.col("index").max())
        .with_columns(plain=pl.col("id").str.normalize("NFKC").str.to_lowercase().str.strip_chars_end("."))
        .filter(pl.col("plain").is_duplicated())
    )
    pairs = ids.filter(pl.col("rows") == 1).join(ids, on="plain", suffix="_other")
    is_beside = (
        pl.col("first").cast(int).is_between(pl.col("first_other").cast(int) - 1, pl.col("last_other") + 1)
    )
    strays = pairs.filter(
        is_beside, pl.col("id") != pl.col("id_other"), ~(pl.col("ends") & pl.col("ends_other"))
    )
    if len(strays):
        row, spelling, other = strays.sort("first").select("first", "id", "id_other").row(0)
        raise PresetError(
            f"{sheet.place(row, column)}: only this row has the id {spelling!r}, and those beside it have "
            f"{other!r}. Spell them alike if they are one episode, and further apart if not."
        )
