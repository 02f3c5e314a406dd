"""Groups a CSV log's rows into episodes, and checks that each episode goes forward in time."""

import itertools
import logging
import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from coachlite.config.dataset import DatasetSettings
from coachlite.datasets.csv_columns import Positions
from coachlite.errors import PresetError
from coachlite.runs.spreadsheet import Spreadsheet

log = logging.getLogger(__name__)

NEW_EPISODE = "If the id is used again for a new episode, set dataset.reused_ids to true."
# If time goes backwards in more than this fraction of a log's steps, the rows are probably shuffled, and the
# log is refused. In a fully shuffled log, the fraction is about a half.
_MAX_BACKWARD_SHARE = 0.25
_HOUR = 3_600e6  # in microseconds
_DAY = 24 * _HOUR
_DAY_LENGTHS = (24, 1_440, 86_400)  # in hours, minutes and seconds
_DATES = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%Y", "%d-%b-%y", "%Y-%m")
_CLOCKS = ("%H:%M:%S%.f", "%H:%M:%S%.f%#z", "%I:%M:%S%.f %p")
# A pair: the time of each row, and the period after which the times wrap around. The period is a day for
# times of day, and None for times that do not wrap.
_Times = tuple[np.ndarray, float | None]


def sort_into_episodes(
    sheet: Spreadsheet,
    columns: Positions,
    *,
    is_step: np.ndarray,
    ends: np.ndarray,
    step_numbers: np.ndarray | None,
    settings: DatasetSettings,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row indices grouped by episode, and flags that mark the first row of each episode.

    Episodes are ordered by their first row in the file. `ends` marks the terminated and truncated rows.
    """
    (id_column,), reused_ids = columns["episode"], settings.reused_ids
    texts = sheet.texts(id_column)
    if len(missing := (texts == "").arg_true()):
        raise sheet.refusal(missing[0], id_column, "the episode's id")
    if not settings.literal:
        texts = texts.str.normalize("NFC")  # Unicode has two encodings for an accented letter
        _refuse_mistyped_ids(sheet, id_column, texts, ends | ~is_step)
    order = np.argsort(ids := texts.rank("dense").to_numpy(), kind="stable")
    # The arrays below have one entry for each pair of rows that are adjacent in `order`.
    earlier, later = order[:-1], order[1:]
    goes_on = ids[earlier] == ids[later]
    if settings.check_order:
        pairs = earlier[goes_on], later[goes_on]
        _check_order(sheet, columns, pairs, ids=ids, step_numbers=step_numbers, settings=settings)

    def separate(pairs: np.ndarray, column: int, problem: str) -> None:
        """Splits the episode between these pairs of rows if `reused_ids` is on, and otherwise raises."""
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
        # NaN for a row that holds a final observation and has no step number.
        rise = step_numbers[later] - step_numbers[earlier]
        separate(
            rise <= 0,
            step_column,
            "already reached this step in row {row}. Sort the rows by step. " + NEW_EPISODE,
        )
        if len(skips := later[goes_on & (rise > 1)]) and (rise[goes_on] == 1).mean() > 0.5:
            raise PresetError(
                f"{sheet.place(skips.min(), step_column)}: a step is missing before this one. "
                "Give the rows from here on an episode id of their own."
            )
    elif reused_ids is not False:
        # If ids alternate row by row, they come from parallel simulators, and each id is one episode. But if
        # an id has a block of rows and reappears later, that is ambiguous: the episode may continue, or a
        # second log with the same ids may have been appended.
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
    """Raises for a likely typo in an episode id, such as one row of `Mon` or `mon.` among rows of `mon`.

    Similar ids such as `aB` and `Ab` are accepted if each has a row that ends its episode.
    """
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
            f"{other!r}. Use one spelling if they are one episode, and clearly different ids if not."
        )


def _check_order(
    sheet: Spreadsheet,
    columns: Positions,
    pairs: tuple[np.ndarray, np.ndarray],
    *,
    ids: np.ndarray,
    step_numbers: np.ndarray | None,
    settings: DatasetSettings,
) -> None:
    """Raises or warns if step numbers or times go backwards within an episode.

    `pairs` is two arrays of row indices: each row, and the next row that has the same episode id.
    """
    earlier, later = pairs
    readings: list[_Times]
    if step_numbers is not None:
        column, readings = columns["step"][0], [(step_numbers, None)]
    elif times := columns.get("time"):
        column, readings = times[-1], list(_times(sheet, times))
        if settings.strict and not readings:
            readings = list(_unusual_times(sheet, times))
    else:
        return
    if not readings:
        log.warning("%s: these times cannot be parsed, so the order is not checked.", sheet.place(0, column))
        return

    def goes_back(times: np.ndarray, cycle: float | None) -> tuple[np.ndarray, int]:
        rise = times[later] - times[earlier]
        if cycle:
            rise = (rise + cycle / 2) % cycle - cycle / 2
        back = rise < 0
        if settings.strict and step_numbers is None and (rise > 0).any():
            back[back] = ~_ends_summer_time(times[later][back], rise[back])
        # If an id is reused for a new episode, its time may jump back to that id's earliest time. Such a jump
        # does not count as going backwards.
        if back.any() and (rise > 0).any():
            rows = pl.DataFrame({"id": ids, "time": times}, nan_to_null=True)
            time = pl.col("time")
            restarts = rows.select(((time == time.min()) & time.is_duplicated().any()).over("id"))
            back &= ~restarts.to_series().fill_null(False).to_numpy()[later]
        return np.flatnonzero(back), int(np.count_nonzero(np.abs(rise) > 0))

    # If the dates fit several formats, use the format that puts the fewest rows out of order.
    back, moves = min(itertools.starmap(goes_back, readings), key=lambda found: len(found[0]))
    if not len(back):
        return
    first, texts = back[later[back].argmin()], sheet.texts(column)
    found = (
        f"{sheet.place(later[first], column)}: {texts[int(later[first])]} comes after "
        f"{texts[int(earlier[first])]} in row {sheet.rows[earlier[first]]}"
    )
    remedy = f"Sort the rows by {sheet.header[column].strip()}, the oldest first"
    order = "in reverse order, the newest first" if len(back) == moves else "out of order"
    refusal = f"{found}, so the rows are {order}. {remedy}"
    is_shuffled = len(back) > _MAX_BACKWARD_SHARE * moves
    if step_numbers is not None:
        if is_shuffled or not settings.reused_ids:
            raise PresetError(f"{refusal}.")
    elif is_shuffled or settings.strict:
        raise PresetError(f"{refusal}, or set dataset.check_order to false if they are right.")
    else:
        log.warning(
            "%s, and %d more rows are out of order. They are read as they stand. %s, unless the clock was "
            "set back.",
            found,
            len(back) - 1,
            remedy,
        )


def _ends_summer_time(times: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """Returns which backward jumps in time can be explained by the end of daylight saving time.

    Clocks go back by an hour early on a Sunday in October or November, or in April in the southern
    hemisphere.
    """
    dates = pl.Series(times).cast(pl.Int64, strict=False).clip(0, 10**16).cast(pl.Datetime("us")).dt
    is_then = (dates.weekday() == 7) & dates.month().is_in([4, 10, 11]) & dates.hour().is_between(1, 3)
    return is_then.fill_null(False).to_numpy() & (rise >= -_HOUR)


def _cells(sheet: Spreadsheet, positions: list[int]) -> pl.Series:
    return pl.select(pl.concat_str(map(sheet.texts, positions), separator=" ")).to_series()


def _unusual_times(sheet: Spreadsheet, positions: list[int]) -> Iterator[_Times]:
    """Parses dates in words, such as `Mon, 5 January 2026 9:00`.

    If that fails and the cells differ only in the numbers that they contain, yields each cell's rank by those
    numbers in place of a time.
    """
    cells = _cells(sheet, positions).str.replace(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[,. ]+", "")
    cells = (
        cells.str.replace(r"^([A-Za-z]{3})[a-z]*\.? +(\d{1,2}),? (\d{4})", "$2-$1-$3")
        .str.replace(r"^(\d{1,2})\.? ([A-Za-z]{3})[a-z]*,? (\d{4})", "$1-$2-$3")
        .str.replace(r" ([A-Z]{1,2}[SDEM]T)$", "")
        .str.replace(r"(?i)(^| )(\d{1,2}) ?([AP]M)$", "$1$2:00 $3")
    )
    if dated := list(_dates(cells)):
        yield from dated
        return
    # Try reading "." as a decimal point, as in `1.5 s`, and as a separator, as in the date `31.01.`.
    for number in r"(^-)?[0-9]+(\.[0-9]+)?", "[0-9]+":
        if cells.str.replace_all(number, "0").n_unique() == 1 and cells.str.contains(number).all():
            numbers = cells.str.extract_all(number).explode().cast(float).to_numpy().reshape(len(cells), -1).T
            # The order of day, month and year is unknown, so try each.
            count = min(len(re.findall(number, re.sub(r"\d+:.*", "", cells[0]))), 3)
            for date in itertools.permutations(numbers[:count]):
                ranks = pl.DataFrame([*date, *numbers[count:]]).to_struct().rank("dense")
                yield ranks.cast(float).to_numpy(), None


def _times(sheet: Spreadsheet, positions: list[int]) -> Iterator[_Times]:
    """Parses the cells as numbers, clock times or dates, and yields a result for each format that fits."""
    cells = _cells(sheet, positions)
    is_clock = cells.head(100).str.contains(":", literal=True).all()
    for decimal in () if is_clock else ("point", "comma"):
        numbers = sheet.numbers(positions[-1:], decimal, advice="")[positions[-1]]
        if np.isfinite(numbers).mean() > 0.5:
            yield numbers, None
            # The numbers may be a time of day, such as the hour, which wraps around at midnight.
            latest = np.nanmax(numbers)
            yield from ((numbers, day) for day in _DAY_LENGTHS if 0.8 * day < latest <= day)
            return
    yield from _dates(cells)


def _dates(cells: pl.Series) -> Iterator[_Times]:
    cells = (
        cells.str.replace(r"^(\d{1,4})[./ ](\d{1,2}|[A-Za-z]{3})[./ ](\d{1,4})", "$1-$2-$3")
        .str.replace(r"(\d)(T|,? +)(\d+:)", "$1 $3")
        .str.replace(r"(^| )(\d+:\d\d)($|[^:])", "$1$2:00$3")
        .str.replace(r"(:\d\d),(\d)", "$1.$2")
        .str.replace(r" UTC$", "")
    )
    spellings = [*_DATES, *(f"{date} {clock}" for date in _DATES[:-1] for clock in _CLOCKS)]
    for prefix, cycle, tried in (("", None, spellings), ("2000-01-01 ", _DAY, [f"%F {c}" for c in _CLOCKS])):
        dated = prefix + cells
        for spelling in tried:
            if _parsed(dated.head(100), spelling).null_count() * 2 < min(len(cells), 100):
                times = _parsed(dated, spelling)
                # The format is wrong if it fails on any cell that looks like a date.
                if not (times.is_null() & cells.str.contains(r"^\d+-\w+-\d+ ?")).any() or cycle:
                    yield times.dt.epoch("us").cast(float).to_numpy(), cycle


def _parsed(cells: pl.Series, spelling: str) -> pl.Series:
    return cells.str.to_datetime(spelling, strict=False, time_unit="us")
