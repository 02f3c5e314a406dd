"""The episodes on which a policy is to be judged, from a CSV file, a YAML file or a list."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from coachlite.config.document import Document, Origin, Problem
from coachlite.config.scalars import YesOrNo, read_plain
from coachlite.config.settings import Count, Keywords, Settings, validate
from coachlite.config.yaml_files import document_from, parse_value, read_yaml
from coachlite.errors import PresetError, suggest
from coachlite.runs.spreadsheet import TRUTH_VALUES, Spreadsheet, plain_name

_SECTIONS = ("options", "kwargs")
_REMARKS = re.compile(r"(note|comment|remark|description)s?")
_FOOTER = re.compile(r"(grand )?totals?:?|sum|average|```", re.IGNORECASE)
_NO_NUMBER = re.compile(r".*\d.*|nan|n/?a|\W+", re.IGNORECASE)  # but meant for one
_KEYED = re.compile(rf"({'|'.join(_SECTIONS)})\s*\.\s*(\S.*)", re.IGNORECASE)
_FORMULA_ERROR = re.compile(r"#+|#[A-Z/0]+[!?]|#N/?[AV]")
_OR_TEXT = "or text with ' before it"


class Scenario(NamedTuple):
    name: str
    seed: int | None = None
    options: dict[str, Any] = {}  # for `reset`
    kwargs: dict[str, Any] = {}  # for the constructor


class _Written(Settings):
    name: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    seed: Annotated[Count, Field(lt=2**32)] | None = None
    options: Keywords | None = None
    kwargs: Keywords | None = None


class _FromPython(_Written):
    options: dict[str, Any] | None = None
    kwargs: dict[str, Any] | None = None


def read_scenarios(source: Any) -> list[Scenario]:
    """One without a name has its number, from 1."""
    is_file = isinstance(source, str | Path)
    where = str(source) if is_file else "scenarios"
    if not is_file:
        documents = _listed(source, {(): Origin(where)})
    elif Path(source).suffix.lower() in (".yaml", ".yml", ".json"):
        documents = _listed(*read_yaml(Path(source)))
    elif Path(source).suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise PresetError(f"{source} is a workbook. Save its sheet as CSV UTF-8.")
    else:
        documents = _rows(Path(source))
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


def _nested(values: Mapping[str, Any], origin: Origin) -> Document:
    return Document(document_from(values, "").data, {(): origin})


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
        yield _nested(entry, origin)


def _rows(path: Path) -> Iterator[Document]:
    sheet = Spreadsheet(path, lambda name: name in ("name", "seed") or bool(_KEYED.fullmatch(name)))
    keys = _keys(sheet)
    _refuse_stray_text(sheet, keys)
    values = [column for column, key in keys.items() if key != "name"]
    advice = "Write it without that mark, or with more or fewer than three decimals."
    numbers = sheet.numbers(values, None, advice) if values and len(sheet.rows) else {}
    columns = {
        key: _values(sheet, column, numbers[column]) if column in numbers else sheet.literal_texts(column)
        for column, key in keys.items()
    }
    for row in range(len(sheet.rows)):
        given = {key: cells[row] for key, cells in columns.items() if cells[row] != ""}
        yield _nested(given, Origin(sheet.place(row)))


def _keys(sheet: Spreadsheet) -> dict[int, str]:
    """The dotted key of each column that has one. Past its first part, it keeps its letter case."""
    keys: dict[int, str] = {}
    where = f"{sheet.path}, row {sheet.header_row}"
    for column, (title, name) in enumerate(zip(map(str.strip, sheet.header), sheet.names, strict=True)):
        if _REMARKS.fullmatch(name) or (not name and (column == 0 or not any(sheet.texts(column)))):
            continue  # a first column with no name numbers the rows
        keyed = _KEYED.fullmatch(title)
        if not (keyed or name in ("name", "seed")):
            key = title.rpartition(".")[2]
            near = suggest(title, ["name", "seed", *(f"{section}.{key}" for section in _SECTIONS)])
            named = repr(title) if title else f"column {column + 1}"
            raise PresetError(
                f"{where}: {named} is no column of a scenario{near} "
                "They are name, seed, options.<key> for reset, kwargs.<key> for the constructor, and notes."
            )
        key = f"{plain_name(keyed[1])}.{keyed[2]}" if keyed else name
        if key in keys.values():
            raise PresetError(f"{where}: two columns are called {key}. Remove one.")
        keys[column] = key
    return keys


def _refuse_stray_text(sheet: Spreadsheet, keys: dict[int, str]) -> None:
    """Any row would pass for a scenario, and any text for a value."""
    for column, key in keys.items():
        texts = sheet.texts(column)
        if len(garbled := texts.str.contains("\N{REPLACEMENT CHARACTER}").arg_true()):
            raise PresetError(f"{sheet.place(garbled[0], column)}: this is not UTF-8. Save it as CSV UTF-8.")
        if key == "name" and len(texts) and _FOOTER.fullmatch(texts[-1]):
            raise PresetError(
                f"{sheet.place(-1)}: {texts[-1]!r} looks like no scenario. Remove it, or put ' before it."
            )


def _values(sheet: Spreadsheet, column: int, numbers: np.ndarray) -> list[Any]:
    """Numbers, truth values, `[lists]` and text. An empty cell stays empty."""
    texts = sheet.texts(column).to_list()
    words = {text.lower() for text in texts if text}
    # Among other words, `NO` is as likely to be Norway.
    has_flags = words <= TRUTH_VALUES.keys() | {"0", "1"}
    has_numbers = not np.isnan(numbers).all()

    def value(row: int, text: str, number: float) -> Any:
        if text.startswith("'") or not text:
            return text[1:]
        if text.lower() in TRUTH_VALUES:
            return bool(number) if has_flags or text.lower() in ("true", "false") else text
        if text[0] in "[{":
            return parse_value(text, sheet.place(row, column))
        if (plain := read_plain(text)) is None or type(plain) is int:
            return plain
        if not np.isnan(number):
            is_grouped_count = number.is_integer() and f"{abs(number):.0f}" == re.sub(r"\D", "", text)
            return int(number) if is_grouped_count else number
        if words <= {"on", "off"}:
            raise sheet.refusal(row, column, f"true or false, {_OR_TEXT}")
        is_spoiled = type(plain) not in (str, YesOrNo) or (has_numbers and _NO_NUMBER.fullmatch(text))
        if is_spoiled or _FORMULA_ERROR.fullmatch(text):
            raise sheet.refusal(row, column, f"a number like the file's others, {_OR_TEXT}")
        return text

    return [value(row, *cell) for row, cell in enumerate(zip(texts, numbers.tolist(), strict=True))]
