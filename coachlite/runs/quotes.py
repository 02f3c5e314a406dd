"""Quotation marks as people type them into a CSV file. To Polars, each one opens or closes a cell."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_NUMBER = re.compile(r'[\s"+-]*[0-9][0-9.,eE+-]*[\s"]*')
_END = "\0"  # a line after the last, which a cell that is never closed takes in


class OpenQuoteError(ValueError):
    """A cell's quotation mark takes in the rows after it."""

    def __init__(self, row: int, column: int | None) -> None:
        self.row, self.column = row, column


class Dialect(NamedTuple):
    separator: str
    columns: int

    def regular_line(self) -> str:
        """The pattern of a line whose quotation marks all enclose whole cells."""
        cell = rf'("([^"]|"")*"|[^"\x{ord(self.separator):02x}]*)'
        return rf"^{cell}(\x{ord(self.separator):02x}{cell})*\r?$"

    def requoted(self, lines: Iterable[str]) -> bytes:
        """The same cells, quoted by the rules. A mark inside a cell, as in `12" pipe`, is part of it."""
        of_row: list[str] = []  # the lines that the reader has taken for its current row

        def noted() -> Iterator[str]:
            for line in itertools.chain(lines, [_END]):
                of_row.append(line)
                yield line

        content = io.BytesIO()
        text = io.TextIOWrapper(content, "utf-8", newline="")
        writer = csv.writer(text, delimiter=self.separator, lineterminator="\n")
        rows = csv.reader(noted(), delimiter=self.separator, skipinitialspace=True)
        for row in itertools.count():
            try:
                cells = next(rows)
            except csv.Error:  # the cell has grown past any real length
                raise OpenQuoteError(row, None) from None
            if of_row == [_END]:
                break
            if len(of_row) > 1:
                opened = next((index for index, cell in enumerate(cells) if "\n" in cell), len(cells) - 1)
                is_array = cells[opened].startswith("[")  # NumPy prints a long one on several lines
                if of_row[-1] == _END or (not is_array and self._are_rows(of_row)):
                    raise OpenQuoteError(row, opened)
            writer.writerow(cells)
            of_row.clear()
        text.flush()
        return content.getvalue()

    def _are_rows(self, lines: list[str]) -> bool:
        """Rather than one row with a note of several lines."""
        split = [line.split(self.separator) for line in lines]
        numbers = [sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) for cells in split]
        whole = sum(
            len(cells) >= self.columns and count > 1 for cells, count in zip(split, numbers, strict=True)
        )
        return whole > 1 or max(numbers[1:-1], default=0) > 2
