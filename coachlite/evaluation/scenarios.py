"""Reads an evaluation's scenarios from a CSV file, a YAML file or a list.

Almost any spreadsheet row would pass as a scenario, and any cell as a value. So this module looks for rows of
totals, comments or units, and for mistyped numbers, which no later check would catch.
"""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from coachlite.config.document import Document, KeyPath, Origin, Problem, dotted
from coachlite.config.settings import Count, Keywords, Settings, validate
from coachlite.config.yaml_files import (
    YesOrNo,
    document_from,
    is_zero_padded,
    parse_value,
    read_plain,
    read_yaml,
)
from coachlite.errors import PresetError, suggest
from coachlite.evaluation.loop import Scenario
from coachlite.runs.spreadsheet import TRUTH_VALUES, Spreadsheet, plain_name

REMARKS = re.compile(r"(note|comment|remark|description)s?", re.IGNORECASE)
_SECTIONS = ("options", "kwargs")
_KEYED = re.compile(rf"({'|'.join(_SECTIONS)})\s*\.\s*(\S.*)", re.IGNORECASE)
_OR_TEXT = "or text with ' before it"

_TOTAL = re.compile(r"((grand|sub)[ -]?)?totals?|sum|summe|gesamt|```", re.IGNORECASE)
_SUMMARY = re.compile(
    r"(overall )?(mean|average|avg|median)|overall|count|std\.? ?(dev)?|stdev|standard deviation|mittelwert"
    r"|durchschnitt|moyenne|promedio|ø|⌀",
    re.IGNORECASE,
)
_EXTREME = re.compile(r"(min|max)(imum)?", re.IGNORECASE)
_COMMENT = re.compile(r"(#+|//)\s.*|#+\s*[-=].*|-{3,}|={3,}", re.DOTALL)
_LABEL_OF_COMMENT = re.compile(r"#(?!\d)|(note|source|comment)s?:\s", re.IGNORECASE)
# Text that may be a mistyped number.
_BAD_NUMBER = re.compile(r".*\d.*|nan|n/?a|#.*|(?-i:None)|tbd|\W+", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#+|#[A-Z/0]+[!?]|#N/?[AV]")
# Other words for true and false. They are refused, since Python treats any text, even "nein", as true.
_OTHER_FLAGS = (
    *(("y", "n"), ("j", "n"), ("t", "f"), ("on", "off"), ("ja", "nein"), ("ja", "nee")),
    *(("oui", "non"), ("sim", "não")),
)


def read_rows(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each scenario of a CSV file, as a dict with dotted keys and a location for error messages."""
    sheet = Spreadsheet(path, lambda name: name in ("name", "seed") or bool(_KEYED.fullmatch(name)))
    keys = _keys(sheet)
    _drop_comments(sheet, keys)
    for column in keys:
        if len(garbled := sheet.texts(column).str.contains("\N{REPLACEMENT CHARACTER}").arg_true()):
            raise PresetError(f"{sheet.place(garbled[0], column)}: this is not UTF-8. Save it as CSV UTF-8.")
    numbers = _numbers(sheet, keys)
    _refuse_headings(sheet, keys, numbers)
    _refuse_summaries(sheet, keys, numbers)
    columns = {
        key: _values(sheet, column, numbers[column], key)
        if column in numbers
        else sheet.literal_texts(column)
        for column, key in keys.items()
    }
    for row in range(len(sheet.rows)):
        yield {key: cells[row] for key, cells in columns.items() if cells[row] != ""}, sheet.place(row)


def _keys(sheet: Spreadsheet) -> dict[int, str]:
    """Maps column indices to keys such as `seed` or `options.speed`, leaving out columns of notes.

    In a dotted key, only the part before the dot is lower-cased.
    """
    keys: dict[int, str] = {}
    where = f"{sheet.path}, row {sheet.header_row}"
    for column, (title, name) in enumerate(zip(map(str.strip, sheet.header), sheet.names, strict=True)):
        if REMARKS.fullmatch(name) or (not name and (column == 0 or not any(sheet.texts(column)))):
            continue  # an unnamed first column holds row numbers
        keyed = _KEYED.fullmatch(title)
        if not (keyed or name in ("name", "seed")):
            key = title.rpartition(".")[2]
            near = suggest(title, ["name", "seed", *(f"{section}.{key}" for section in _SECTIONS)])
            named = repr(title) if title else f"column {column + 1}"
            raise PresetError(
                f"{where}: {named} is not a column of a scenario{near} "
                "The columns are name, seed, options.<key> for reset, kwargs.<key> for the constructor, "
                "and notes."
            )
        key = f"{plain_name(keyed[1])}.{keyed[2]}" if keyed else name
        if key in keys.values():
            raise PresetError(f"{where}: two columns are called {key}. Remove one.")
        keys[column] = key
    return keys


def _drop_comments(sheet: Spreadsheet, keys: dict[int, str]) -> None:
    """Drops comment rows such as `# winter`. Raises if it is unclear whether a row is a comment."""
    is_kept = []
    for row, cells in enumerate(zip(*map(sheet.texts, range(len(sheet.header))), strict=True)):
        column, first = next((column, cell) for column, cell in enumerate(cells) if cell)
        # A value such as `#ff0000` and a name such as `#2` are not comments.
        is_label = keys.get(column, "name") == "name" and _LABEL_OF_COMMENT.match(first)
        is_comment = bool(is_label or _COMMENT.fullmatch(first))
        is_comment &= column == 0 or not any(cells[column + 1 :])
        is_comment &= not (column in keys and _FORMULA_ERROR.fullmatch(first) and column > 0)
        given = [other for other in keys if cells[other]]
        if is_comment and set(given) - {column}:
            raise PresetError(
                f"{sheet.place(row, column)}: {first[:40]!r} begins like a comment, but the row has values. "
                "Remove the row, or put ' before this cell."
            )
        if not (is_comment or given):
            raise PresetError(
                f"{sheet.place(row, column)}: this row holds only {first[:40]!r}. Give it a name if it is a "
                "scenario, and otherwise remove it or begin it with #."
            )
        is_kept.append(not is_comment)
    sheet.keep(is_kept)


def _numbers(sheet: Spreadsheet, keys: dict[int, str]) -> dict[int, np.ndarray]:
    """Parses every column except `name` as numbers, with NaN for a cell that is not a number."""
    values = [column for column, key in keys.items() if key != "name"]
    if not (values and len(sheet.rows)):
        return {}
    advice = "Write it without that mark, or with more or fewer than three decimals."
    decimal = sheet.decimal_mark(values, advice)
    if decimal == "comma" and (fractional := [column for column in values if keys[column] != "seed"]):
        sheet.refuse_lone_points(fractional, "Use one decimal mark throughout, and none between thousands.")
    return sheet.numbers(values, decimal, advice)


def _refuse_headings(sheet: Spreadsheet, keys: dict[int, str], numbers: dict[int, np.ndarray]) -> None:
    """Refuses a second header row, as left by concatenating files, and a row of units below the header."""
    rows = list(zip(*map(sheet.texts, keys), strict=True))
    header = tuple(sheet.header[column].strip() for column in keys)
    if header in rows:
        raise PresetError(f"{sheet.place(rows.index(header))}: this row repeats the header. Remove it.")
    names = [sheet.texts(column) for column, key in keys.items() if key == "name"]
    if len(rows) > 1 and names and not names[0][0] and names[0][1]:
        given = [each for column, each in numbers.items() if sheet.texts(column)[0]]
        if all(np.isnan(each[0]) and not np.isnan(each[1:]).any() for each in given):
            raise PresetError(
                f"{sheet.place(0)}: this row looks like units, with text above numbers. Remove it, or give "
                "it a name if it is a scenario."
            )


def _refuse_summaries(sheet: Spreadsheet, keys: dict[int, str], numbers: dict[int, np.ndarray]) -> None:
    """Refuses a row of totals or averages.

    A row named `mean` or `max` is accepted as a scenario, unless its numbers really are the mean or maximum
    of the rows above. However, a row named `mean` is always refused if it comes after the last ordinary row.
    """
    table = np.transpose([each for each in numbers.values() if not np.isnan(each).all()])
    # A row's label is its name, or its note if it has no name.
    columns = [column for column in range(len(sheet.header)) if column not in numbers]
    cells = [sheet.texts(column) for column in sorted(columns, key=lambda column: column not in keys)]
    texts = [
        next((text for text in row if text and not text.isdecimal()), "") for row in zip(*cells, strict=True)
    ]
    last = max((row for row, text in enumerate(texts) if not _is_statistic(text)), default=len(texts))
    for row, text in enumerate(texts):
        label = text.rstrip(":. ")
        # A label of several words, such as `Mean of all`, is treated as a possible summary only in the last
        # row. A label such as `max load` never is, since a real scenario of that name may hold the largest
        # values.
        words = re.findall(r"[^\W_]+", label) if row == len(texts) - 1 else []
        statistics: list[Any] = [np.mean, np.min, np.max] if _is_statistic(label) else []
        statistics += [np.mean for word in words if _SUMMARY.fullmatch(word)]
        statistics += [np.sum for word in words if _TOTAL.fullmatch(word)]
        if (
            _TOTAL.fullmatch(label)
            or (row > last and _SUMMARY.fullmatch(label))
            or (statistics and len(table) and _is_statistic_of(table[row], table[:row], statistics))
        ):
            raise PresetError(
                f"{sheet.place(row)}: {text!r} looks like a summary row. Remove it, or put ' before it."
            )


def _is_statistic(text: str) -> bool:
    return any(pattern.fullmatch(text.rstrip(":. ")) for pattern in (_TOTAL, _SUMMARY, _EXTREME))


def _is_statistic_of(row: np.ndarray, above: np.ndarray, statistics: list[Any]) -> bool:
    """Returns whether `row` summarises the rows directly above it.

    Each function in `statistics` is tried on the last two rows of `above`, the last three, and so on.
    """
    given = ~np.isnan(row)
    blocks = (above[start:, given] for start in range(len(above) - 1))
    return bool(given.any()) and any(
        np.allclose(row[given], statistic(block, 0), rtol=0.005, atol=0)
        for block in blocks
        for statistic in statistics
    )


def _values(sheet: Spreadsheet, column: int, numbers: np.ndarray, key: str) -> list[Any]:
    """Parses a column's cells as numbers, booleans, `[lists]` or text. An empty cell stays empty."""
    texts = sheet.texts(column).to_list()
    words = {text.lower() for text in texts if text and not text.startswith("'")} - {"null", "~"}
    has_flags = {text.lower() for text in texts} <= TRUTH_VALUES.keys() | {"", "0", "1", "null", "~"}
    has_numbers = any(
        not np.isnan(number) and text.lower() not in TRUTH_VALUES
        for text, number in zip(texts, numbers, strict=True)
    )
    if (unclear := _unclear_flag(texts, words)) is not None:
        raise sheet.refusal(unclear, column, f"true or false, {_OR_TEXT}")

    def value(row: int, text: str, number: float) -> Any:
        if text.startswith("'") or not text:
            return text[1:]
        if text.lower() in TRUTH_VALUES:
            return bool(number) if has_flags or text != "NO" else text
        if text[0] in "[{":
            return parse_value(text, sheet.place(row, column), tuple(key.split(".")))
        if is_zero_padded(text) and key != "seed":
            raise sheet.refusal(row, column, f"a number with no leading zero, {_OR_TEXT}")
        if (plain := read_plain(text)) is None or type(plain) is int:
            return plain
        if not np.isnan(number):
            is_grouped_count = number.is_integer() and f"{abs(number):.0f}" == re.sub(r"\D", "", text)
            return int(number) if is_grouped_count else number
        is_mistyped = has_numbers and (_BAD_NUMBER.fullmatch(text) or (column == 0 and _is_statistic(text)))
        if is_mistyped or type(plain) not in (str, YesOrNo) or _FORMULA_ERROR.fullmatch(text):
            raise sheet.refusal(row, column, f"a number like the file's others, {_OR_TEXT}")
        return text

    return [value(row, *cell) for row, cell in enumerate(zip(texts, numbers.tolist(), strict=True))]


def _unclear_flag(texts: list[str], words: set[str]) -> int | None:
    """Returns the index of the first cell that may or may not be meant as a boolean, or None.

    Examples are an unusual word for true or false, and other text in a column of booleans.
    """
    others = {word for word in words if word not in TRUTH_VALUES and not re.match(r"[-+.,\d\[{]", word)}
    flags = {text for text in texts if text.lower() in TRUTH_VALUES}
    if flags == {"NO"}:  # a lone `NO` may mean Norway, unless another cell looks like a mistyped `YES`
        unclear = {word for word in others if difflib.get_close_matches(word, ["yes"], cutoff=0.65)}
        unclear |= others & {"y", "n"}
        unclear -= {"es", "ye"}  # these are the country codes of Spain and Yemen, not typos
    elif flags:
        # In a column that is mostly text (`low`, `high`, `no`), report the cell that looks like a boolean. In
        # a column that is mostly booleans (`no`, `yes`, `ys`), report the other text.
        is_text = len(others) > len(flags) or any(text.startswith("'") for text in texts)
        unclear = ({flag.lower() for flag in flags} - {"true", "false"} if is_text else set()) or others
    else:
        is_flags = any(others <= set(pair) for pair in _OTHER_FLAGS) and others not in ({"t"}, {"f"}, {"j"})
        unclear = others if is_flags or {"y", "n"} <= others else set()
    return next((row for row, text in enumerate(texts) if text.lower() in unclear), None)


class _Written(Settings):
    name: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    seed: Annotated[Count, Field(lt=2**32)] | None = None
    options: Keywords | None = None
    kwargs: Keywords | None = None


class _FromPython(_Written):
    options: dict[str, Any] | None = None
    kwargs: dict[str, Any] | None = None


def read_scenarios(source: Any) -> list[Scenario]:
    """Reads scenarios from a file or a list. An unnamed scenario is named by its position, from 1."""
    is_file = isinstance(source, str | Path)
    where = str(source) if is_file else "scenarios"
    if not is_file:
        documents = _listed(source, {(): Origin(where)})
    elif Path(source).suffix.lower() in (".yaml", ".yml", ".json"):
        documents = _listed(*read_yaml(Path(source), is_text=_is_text))
    elif Path(source).suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise PresetError(f"{source} is a workbook. Save its sheet as CSV UTF-8.")
    else:
        documents = (_nested(values, Origin(place)) for values, place in read_rows(Path(source)))
    scenarios = []
    for number, document in enumerate(documents, 1):
        problems: list[Problem] = []
        if (given := validate(_Written if is_file else _FromPython, document.data, (), problems)) is None:
            raise document.error(problems)
        scenarios.append(
            Scenario(given.name or str(number), given.seed, given.options or {}, given.kwargs or {})
        )
    if not scenarios:
        raise PresetError(f"{where}: there is no scenario.")
    return scenarios


def _is_text(path: KeyPath) -> bool:
    """Returns whether `path` is a scenario's name. Names are read as text, so `1.10` does not become 1.1."""
    return path[1:] == ("name",)


def _nested(values: Mapping[str, Any], origin: Origin) -> Document:
    """Expands dotted keys, and refuses two keys that set the same value."""
    paths = [path for key, value in values.items() for path in _leaves(tuple(str(key).split(".")), value)]
    for first, second in itertools.pairwise(sorted(paths)):
        if second[: len(first)] == first:
            raise PresetError(f"{origin}: {dotted(first)} is given twice. Remove one.")
    return Document(document_from(values, "").data, {(): origin})


def _leaves(path: KeyPath, value: Any) -> Iterator[KeyPath]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves((*path, key if isinstance(key, str) else f"<{key!r}>"), inner)
    elif value is not None or len(path) > 1:
        yield path


def _listed(entries: Any, origins: Mapping[Any, Origin]) -> Iterator[Document]:
    expected = (
        "expected a list with an entry for each scenario, such as `- {name: cold, options: {outside: -5}}`"
    )
    if not isinstance(entries, Sequence) or isinstance(entries, str):
        raise PresetError(f"{origins[()]}: {expected}.")
    for index, entry in enumerate(entries):
        origin = origins.get((index,), Origin(f"scenario {index + 1}"))
        if not isinstance(entry, Mapping):
            raise PresetError(f"{origin}: {expected}, not {entry!r:.60}.")
        values = {key: value for key, value in entry.items() if not REMARKS.fullmatch(str(key))}
        if entry and not values:
            raise PresetError(f"{origin}: this entry holds only a note. Give it a name, or remove it.")
        yield _nested(values, origin)
