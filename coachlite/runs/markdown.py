"""Figures and tables that read well in a terminal, and can be pasted into a report."""

import math
from collections.abc import Sequence

NOTHING = "-"


def figure(value: float | None, sign: str = "") -> str:
    """A number with four significant digits, or with all its digits before the point."""
    if value is None:
        return NOTHING
    if not value:
        return "0"
    decimals = 3 - math.floor(math.log10(abs(value))) if math.isfinite(value) else 0
    return f"{value:{sign},.{max(decimals, 0)}f}" if -12 < decimals < 8 else f"{value:{sign}.3e}"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first row is the header. Columns after the first `text_columns` are aligned right."""
    cells = [[_escaped(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    is_text = [column < text_columns for column in range(len(widths))]
    cells.insert(1, ["-" * (width - 1) + ":-"[text] for width, text in zip(widths, is_text, strict=True)])

    def line(row: list[str]) -> str:
        padded = (
            cell.ljust(width) if text else cell.rjust(width)
            for cell, width, text in zip(row, widths, is_text, strict=True)
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, cells))


def _escaped(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).replace("|", r"\|")
