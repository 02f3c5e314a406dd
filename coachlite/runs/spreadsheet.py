"""Reading CSV files with any common separator and decimal mark.

Error messages number the rows as a spreadsheet program would.
"""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from coachlite.errors import PresetError
from coachlite.system.resources import shortage, spare_memory

HEADER_WITHIN_ROWS = 50
MAX_COLUMNS = 50_000
# The header is searched for in this many leading characters, which is enough for MAX_COLUMNS names.
_TOP = 1 << 21
# The minimum memory for each number, which is held twice: as parsed, and as stored.
_CELL_BYTES = 12
_COLUMN_BYTES = 50_000  # Polars's overhead for each column
SEPARATORS = ",;\t|"
# Spreadsheet programs translate TRUE and FALSE into the user's language.
TRUTH_VALUES = dict.fromkeys(
    ["true", "yes", "wahr", "vrai", "verdadero", "vero", "waar"], "1"
) | dict.fromkeys(["false", "no", "falsch", "faux", "falso", "onwaar"], "0")
# Each decimal mark, with a pattern for the thousands separators that go with it.
MARKS = {"point": (".", r"[,'\s]"), "comma": (",", r"[.'\s]")}
# Matches text that a spreadsheet would convert to a formula, date, time or number. Plain integers of up to 11
# digits do not match, since they stay unchanged.
_CONVERTED_TEXT = re.compile(r"[=+\-@'].*|(?!(0|[1-9]\d{0,10})$)[.,]?\d[\d\s.,:/%eE+-]*", re.DOTALL)

_NUMBER = re.compile(r'[\s"+-]*[0-9][0-9.,eE+-]*[\s"]*')
# This is appended to the input as an extra line. If it ends up inside a cell, that cell's quote was not
# closed.
_END = "\0"


def plain_name(name: str) -> str:
    """Normalises the letter case and spacing of a column's name: `Obs 0 ` becomes `obs_0`."""
    return re.sub(r"[\s_]+", "_", name.strip().strip('"').casefold())


def uncommented(name: str) -> str:
    """Removes the `#` that `numpy.savetxt` puts before the first column's name."""
    return re.sub(r"^\s*#+[\s_]*", "", name)


def as_text(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula, or otherwise convert."""
    return (
        f"'{text}" if _CONVERTED_TEXT.fullmatch(text.strip()) or text.lower() in ("true", "false") else text
    )


def _number_pattern(decimal: str) -> str:
    mark, grouping = MARKS[decimal]
    return rf"^[+-]?([0-9]*|[1-9][0-9]{{0,2}}({grouping}[0-9]{{3}})+)([{mark}][0-9]*)?([eE][+-]?[0-9]+)?$"


def _ambiguous_number(marks: str) -> str:
    """Returns a pattern for numbers such as 1.125, where the mark may separate decimals or thousands."""
    return rf"^[+-]?[1-9][0-9]{{0,2}}[{marks}][0-9]{{3}}(e-2)?$"


class Spreadsheet:
    """Reads a CSV file's columns by index, skipping empty rows.

    The header need not be the first row. Of the rows near the top, the one with the most column names that
    `is_known` accepts is used.
    """

    def __init__(
        self,
        path: Path,
        is_known: Callable[[str], bool],
        content: bytes | None = None,
        *,
        literal: bool = False,
        savetxt: bool = True,
    ) -> None:
        """Finds the header and checks the rows. If `content` is given, it is read in place of the file.

        `literal` skips the repair of irregular quotation marks.

        `savetxt` allows what `numpy.savetxt` writes: a `#` before the header, and spaces between cells.
        """
        self.path = path
        try:
            with _as_text(path, content) as file:
                top = file.read(_TOP)
                line_end = "\r" if file.newlines == "\r" else "\n"
        except OSError as error:
            raise PresetError(f"{path} cannot be read as a CSV file: {error}") from None
        if not top.strip():
            raise PresetError(f"{path} is empty.")
        if "\0" in top:
            raise PresetError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")
        self.separator, self.header_row, lines, self.header = _find_header(top, is_known, savetxt)
        self.names = [plain_name(name) for name in self.header]
        self._require_room(top, path.stat().st_size if content is None else len(content), is_known)
        # The index of an extra column, which is read only to detect rows with too many cells.
        surplus = len(self.header)
        source = path.absolute() if content is None else content
        # Space-separated files always go through `_requoted`, since it also collapses repeated spaces.
        if self.separator == " " or not (literal or self._has_regular_quotes(source, lines, line_end)):
            source, lines, line_end = self._requoted(content, lines), 0, "\n"
        self._cells = _scan(source, lines, line_end, surplus + 1, separator=self.separator)
        filled = [self._cell(column) != "" for column in range(surplus + 1)]
        self._filled, is_too_long = self._collect(
            self._cells.select(filled=pl.any_horizontal(filled), too_long=filled[-1])
        )
        self.rows: np.ndarray = np.flatnonzero(self._filled.to_numpy()) + self.header_row + 1
        if len(too_long := is_too_long.filter(self._filled).arg_true()):
            raise PresetError(
                f"{self.place(too_long[0])}: there are more cells than the header's {surplus}. "
                f"A cell that holds {self.separator!r} must be in quotes."
            )

    def place(self, index: int, column: int | None = None) -> str:
        where = f"{self.path}, row {self.rows[index]}"
        return where if column is None else f"{where}, column {self.header[column].strip()}"

    def texts(self, column: int) -> pl.Series:
        return self._select([self._cell(column)]).to_series()

    def literal_texts(self, column: int) -> list[str]:
        """Returns a column's cells without the apostrophe that `as_text` adds."""
        return self.texts(column).str.strip_prefix("'").to_list()

    def keep(self, is_kept: Sequence[bool]) -> None:
        """Restricts all later reads to the rows for which `is_kept` is true."""
        self.rows = self.rows[np.array(is_kept, bool)]
        numbers = np.arange(len(self._filled)) + self.header_row + 1
        self._filled = pl.Series(np.isin(numbers, self.rows))

    def numbers(self, columns: Sequence[int], decimal: str | None, advice: str) -> dict[int, np.ndarray]:
        """Parses these columns as numbers. Truth values become 1 and 0, and any other text becomes NaN.

        Without `decimal`, the decimal mark is inferred. If that fails, the error ends with `advice`.
        """
        decimal = decimal or self.decimal_mark(columns, advice)
        # A plain cast is enough for most columns, and is several times as fast as `_standardized`.
        cells = [self._cell(column) for column in columns]
        if decimal == "comma":
            cells = [cell.str.replace_many([",", "."], [".", ","]) for cell in cells]
        read = self._select([cell.cast(float, strict=False) for cell in cells])
        values = {int(series.name): series for series in read if not series.has_nulls()}
        if others := [column for column in columns if column not in values]:
            read = self._select(
                [self._standardized(column, decimal).cast(float, strict=False) for column in others]
            )
            values |= {int(series.name): series for series in read}
        return {column: values.pop(column).to_numpy() for column in columns}

    def refuse_lone_points(self, columns: Sequence[int], advice: str) -> None:
        """Refuses a cell such as 1.125 in a file with decimal commas, since the point is ambiguous there.

        It is accepted if another cell, such as 1.125,5, shows that points separate thousands.
        """
        cells = [self._unformatted(column) for column in columns]
        if any(map(pl.Series.any, self._select([cell.str.contains(r"\d\.\d{3}[.,]\d") for cell in cells]))):
            return
        why = "other cells have a decimal comma, so its point may separate thousands"
        self._refuse_ambiguous(columns, ".", f"{why}. {advice}")

    def _refuse_ambiguous(self, columns: Sequence[int], marks: str, why: str) -> None:
        """Raises for the first number in which one of `marks` may separate either decimals or thousands."""
        pattern = _ambiguous_number(marks)
        for series in self._select([self._unformatted(column).str.contains(pattern) for column in columns]):
            if series.any():
                index, column = series.arg_true()[0], int(series.name)
                text = self.texts(column)[index]
                raise PresetError(f"{self.place(index, column)}: {text} is ambiguous, since {why}")

    def refusal(self, index: int, column: int, expected: str) -> PresetError:
        text = self.texts(column)[int(index)]
        found = f"not {text[:40]!r}" if text else "but the cell is empty"
        return PresetError(f"{self.place(index, column)}: expected {expected}, {found}.")

    def _require_room(self, top: str, size: int, is_known: Callable[[str], bool]) -> None:
        if not self.header:
            raise PresetError(f"{self.path} has no header. Is a quotation mark in its first row left open?")
        if len(self.header) > MAX_COLUMNS:
            raise PresetError(f"{self.path} has more columns than the limit of {MAX_COLUMNS:,}.")
        rows = top.count("\n") * size // len(top.encode())
        needed = sum(map(is_known, self.names)) * (rows * _CELL_BYTES + _COLUMN_BYTES)
        if needed > (spare := spare_memory()):
            raise PresetError(
                f"{self.path} has about {rows:,} rows, which need {shortage(needed, spare)}. Use fewer."
            )

    def _has_regular_quotes(self, source: Path | bytes, skipped: int, line_end: str) -> bool:
        """Whether quotation marks occur only around whole cells. Polars misreads cells like `12" pipe`."""
        separator = rf"\x{ord(self.separator):02x}"
        cell = rf'("([^"]|"")*"|[^"{separator}]*)'
        lines, line = _scan(source, skipped, line_end, 1, separator="\0", quote_char=None), pl.col("0")
        is_regular = line.str.contains(rf"^{cell}({separator}{cell})*\r?$")
        quoted = lines.filter(line.str.contains('"', literal=True))
        return self._collect(quoted.select(is_regular.all())).item()

    def _requoted(self, content: bytes | None, skipped: int) -> bytes:
        """Returns the rows with standard CSV quoting. A quotation mark inside a cell is kept as text."""
        row_lines: list[str] = []  # the lines that the reader has taken for its current row

        def lines() -> Iterator[str]:
            with _as_text(self.path, content) as file:
                for line in itertools.chain(itertools.islice(file, skipped, None), [_END]):
                    row_lines.append(line)
                    yield line

        requoted = io.BytesIO()
        text = io.TextIOWrapper(requoted, "utf-8", newline="")
        writer = csv.writer(text, delimiter=self.separator, lineterminator="\n")
        rows = csv.reader(lines(), delimiter=self.separator, skipinitialspace=True)
        for row in itertools.count():
            try:
                cells = next(rows)
            except csv.Error:  # an unclosed quote has made a cell exceed the csv module's size limit
                raise self._open_quote_error(row) from None
            if row_lines == [_END]:
                break
            if len(row_lines) > 1:
                opened = next((index for index, cell in enumerate(cells) if "\n" in cell), len(cells) - 1)
                is_array = cells[opened].startswith("[")  # NumPy prints a long array on several lines
                if row_lines[-1] == _END or (not is_array and self._look_like_rows(row_lines)):
                    raise self._open_quote_error(row, opened)
            writer.writerow(cells)
            row_lines.clear()
        text.flush()
        return requoted.getvalue()

    def _look_like_rows(self, lines: list[str]) -> bool:
        """Whether these lines look like separate rows of data, rather than one row with a multi-line cell."""
        split = [line.split(self.separator) for line in lines]
        numbers = [sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) for cells in split]
        whole = sum(
            len(cells) >= len(self.header) and count > 1 for cells, count in zip(split, numbers, strict=True)
        )
        return whole > 1 or max(numbers[1:-1], default=0) > 2

    def _open_quote_error(self, row: int, column: int | None = None) -> PresetError:
        named = ""
        if column is not None and column < len(self.header):
            named = f", column {self.header[column].strip()}"
        return PresetError(
            f"{self.path}, row {self.header_row + 1 + row}{named}: a quotation mark is left open, "
            "and would make the rows after it part of this cell. Close it, or remove it."
        )

    def _cell(self, column: int) -> pl.Expr:
        return pl.col(str(column)).str.strip_chars().fill_null("")

    def _select(self, expressions: list[pl.Expr]) -> pl.DataFrame:
        """Evaluates the expressions, and then drops empty rows.

        Dropping the rows first would make Polars parse every column.
        """
        return self._collect(self._cells.select(expressions)).filter(self._filled)

    def _collect(self, query: pl.LazyFrame) -> pl.DataFrame:
        try:
            return query.collect(engine="streaming")
        except pl.exceptions.PolarsError as error:
            raise PresetError(
                f"{self.path} cannot be read as a CSV file. Is a quotation mark left open? "
                f"{str(error).splitlines()[0][:200]}"
            ) from None

    def _unformatted(self, column: int) -> pl.Expr:
        """Rewrites a typographic minus sign as `-`, and a per cent sign as `e-2`."""
        cell = self._cell(column).str.replace("\N{MINUS SIGN}", "-", literal=True)
        return cell.str.replace(r"\s?%$", "e-2")

    def _standardized(self, column: int, decimal: str) -> pl.Expr:
        """Converts a column's numbers to the form `1234.5`, and its truth values to 1 or 0."""
        mark, grouping = MARKS[decimal]
        cell = self._unformatted(column)
        return (
            pl.when(cell.str.contains(_number_pattern(decimal)))
            .then(cell.str.replace_all(grouping, "").str.replace(mark, ".", literal=True))
            .otherwise(cell.str.to_lowercase().replace_strict(TRUTH_VALUES, default=None))
        )

    def decimal_mark(self, columns: Sequence[int], advice: str) -> str:
        """Returns "point" or "comma", whichever decimal mark lets more cells be read as numbers.

        Only the first 1,000 rows are checked, unless they give a tie.
        """
        for cells in (self._cells.head(1000), self._cells):
            readable = {
                decimal: pl.sum_horizontal(
                    self._unformatted(column).str.contains(_number_pattern(decimal)).sum()
                    for column in columns
                )
                for decimal in MARKS
            }
            point, comma = self._collect(cells.select(**readable)).row(0)
            if point != comma:
                return "point" if point > comma else "comma"
        # In a comma-separated file, a point is nearly always a decimal mark, so it is taken as one.
        why = "no number in the file shows whether that mark separates decimals or thousands"
        self._refuse_ambiguous(columns, "," if self.separator == "," else ".,", f"{why}. {advice}")
        return "point"


def _as_text(path: Path, content: bytes | None) -> io.TextIOWrapper:
    binary = path.open("rb") if content is None else io.BytesIO(content)
    return io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace")


def _scan(source: Path | bytes, skipped: int, line_end: str, columns: int, **dialect: Any) -> pl.LazyFrame:
    return pl.scan_csv(
        source,
        glob=False,
        has_header=False,
        skip_lines=skipped,
        eol_char=line_end,
        encoding="utf8-lossy",
        schema={str(column): pl.String for column in range(columns)},
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        **dialect,
    )


def _find_header(top: str, is_known: Callable[[str], bool], savetxt: bool) -> tuple[str, int, int, list[str]]:
    """Locates the header in `top`, the start of the file.

    Returns the separator, the header's row number, the number of lines up to and including the header, and
    the header's cells.
    """
    candidates = []
    for separator in SEPARATORS + " " * savetxt:
        reader = csv.reader(io.StringIO(top), delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # an unclosed quote below the header is reported later
            for row, cells in enumerate(itertools.islice(reader, HEADER_WITHIN_ROWS), 1):
                if is_comment := savetxt and bool(cells) and cells[0].startswith("#"):
                    first = uncommented(cells[0])
                    cells = cells[1:] if separator == " " and not first else [first, *cells[1:]]
                known = sum(is_known(name) for name in set(map(plain_name, cells)))
                if separator == " " and (known < 4 or 2 * known <= len(cells)):
                    # Too few of the words are known column names, so this line may just be a sentence.
                    continue
                rank = known, separator != " ", not is_comment, len(cells), -row
                candidates.append((rank, (separator, row, reader.line_num, cells)))
    return max(candidates, key=lambda candidate: candidate[0], default=((), (",", 0, 0, [])))[1]
