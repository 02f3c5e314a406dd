"""Whether each episode's rows go forward in time, by a column of steps or of times."""

import itertools
import logging
import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from coachlite.config.dataset import DatasetSettings
from coachlite.errors import PresetError
from coachlite.runs.spreadsheet import Spreadsheet

log = logging.getLogger(__name__)

# Without `dataset.strict`, this share of the rows may go back. Shuffled rows go back half of the time.
_RARE = 0.25
_HOUR = 3_600e6  # in microseconds
_DAY = 24 * _HOUR
_DAY_LENGTHS = (24, 1_440, 86_400)  # in hours, minutes and seconds
_DATES = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%Y", "%d-%b-%y", "%Y-%m")
_CLOCKS = ("%H:%M:%S%.f", "%H:%M:%S%.f%#z", "%I:%M:%S%.f %p")


def check_order(
    sheet: Spreadsheet,
    columns: dict[str, list[int]],
    pairs: tuple[np.ndarray, np.ndarray],
    *,
    ids: np.ndarray,
    step_numbers: np.ndarray | None,
    settings: DatasetSettings,
) -> None:
    """`pairs` are the rows that have a next one with the same id, and those next ones."""
    earlier, later = pairs
    readings: list[tuple[np.ndarray, float | None]]
    if step_numbers is not None:
        column, readings = columns["step"][0], [(step_numbers, None)]
    elif "time" in columns:
        column, readings = columns["time"][-1], list(_times(sheet, columns["time"]))
        if settings.strict and not readings:
            readings = list(_unusual_times(sheet, columns["time"]))
    else:
        return
    if not readings:
        log.warning(
            "%s: these are no times that can be read, so the order is not checked.", sheet.place(0, column)
        )
        return

    def goes_back(times: np.ndarray, cycle: float | None) -> tuple[np.ndarray, int]:
        rise = times[later] - times[earlier]
        if cycle:
            rise = (rise + cycle / 2) % cycle - cycle / 2
        back = rise < 0
        if settings.strict and step_numbers is None and (rise > 0).any():
            back[back] = ~_ends_summer_time(times[later][back], rise[back])
        if back.any() and (rise > 0).any():  # an id that is used again begins anew, with numbers it has had
            rows = pl.DataFrame({"id": ids, "time": times}, nan_to_null=True)
            time = pl.col("time")
            restarts = rows.select(((time == time.min()) & time.is_duplicated().any()).over("id"))
            back &= ~restarts.to_series().fill_null(False).to_numpy()[later]
        return np.flatnonzero(back), int(np.count_nonzero(np.abs(rise) > 0))

    # Where a date can be read both ways, the rows need to be in order by only one of them.
    back, moves = min(itertools.starmap(goes_back, readings), key=lambda found: len(found[0]))
    if not len(back):
        return
    first, texts = back[later[back].argmin()], sheet.texts(column)
    found = (
        f"{sheet.place(later[first], column)}: {texts[int(later[first])]} comes after "
        f"{texts[int(earlier[first])]} in row {sheet.rows[earlier[first]]}"
    )
    remedy = f"Sort the rows by {sheet.header[column].strip()}, the oldest first"
    if len(back) > _RARE * moves or (settings.strict if step_numbers is None else not settings.reused_ids):
        order = "in reverse order, the newest first" if len(back) == moves else "out of order"
        raise PresetError(
            f"{found}, so the rows are {order}. {remedy}"
            + (
                "."
                if step_numbers is not None
                else ", or set dataset.check_order to false if they are right."
            )
        )
    if step_numbers is None:
        log.warning(
            "%s, and %d more rows are out of order. They are read as they stand. %s, unless the clock was "
            "set back.",
            found,
            len(back) - 1,
            remedy,
        )


def _ends_summer_time(times: np.ndarray, rise: np.ndarray) -> np.ndarray:
    """Local clocks go back by an hour early on a Sunday in October or November, or in the south in April."""
    dates = pl.Series(times).cast(pl.Int64, strict=False).clip(0, 10**16).cast(pl.Datetime("us")).dt
    is_then = (dates.weekday() == 7) & dates.month().is_in([4, 10, 11]) & dates.hour().is_between(1, 3)
    return is_then.fill_null(False).to_numpy() & (rise >= -_HOUR)


def _cells(sheet: Spreadsheet, positions: list[int]) -> pl.Series:
    return pl.select(pl.concat_str(map(sheet.texts, positions), separator=" ")).to_series()


def _unusual_times(sheet: Spreadsheet, positions: list[int]) -> Iterator[tuple[np.ndarray, float | None]]:
    """Dates in words, such as `Mon, 5 January 2026 9:00`, or else cells that differ only in their numbers."""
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
    # A point stands before decimals in `1.5 s`, and between a day and a month in `31.01.`.
    for number in r"(^-)?[0-9]+(\.[0-9]+)?", "[0-9]+":
        if cells.str.replace_all(number, "0").n_unique() == 1 and cells.str.contains(number).all():
            numbers = cells.str.extract_all(number).explode().cast(float).to_numpy().reshape(len(cells), -1).T
            # The day, month and year before a clock may stand in any order.
            count = min(len(re.findall(number, re.sub(r"\d+:.*", "", cells[0]))), 3)
            for date in itertools.permutations(numbers[:count]):
                ranks = pl.DataFrame([*date, *numbers[count:]]).to_struct().rank("dense")
                yield ranks.cast(float).to_numpy(), None


def _times(sheet: Spreadsheet, positions: list[int]) -> Iterator[tuple[np.ndarray, float | None]]:
    """The times under each spelling that reads most of them, and after how long they begin again."""
    cells = _cells(sheet, positions)
    is_clock = cells.head(100).str.contains(":", literal=True).all()
    for decimal in () if is_clock else ("point", "comma"):
        numbers = sheet.numbers(positions[-1:], decimal, advice="")[positions[-1]]
        if np.isfinite(numbers).mean() > 0.5:
            yield numbers, None
            # A time of day, such as the hour, begins again at midnight.
            latest = np.nanmax(numbers)
            yield from ((numbers, day) for day in _DAY_LENGTHS if 0.8 * day < latest <= day)
            return
    yield from _dates(cells)


def _dates(cells: pl.Series) -> Iterator[tuple[np.ndarray, float | None]]:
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
                # A date that is no date under this spelling rules the spelling out.
                if not (times.is_null() & cells.str.contains(r"^\d+-\w+-\d+ ?")).any() or cycle:
                    yield times.dt.epoch("us").cast(float).to_numpy(), cycle


def _parsed(cells: pl.Series, spelling: str) -> pl.Series:
    return cells.str.to_datetime(spelling, strict=False, time_unit="us")
