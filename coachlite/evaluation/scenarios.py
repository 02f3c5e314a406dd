"""Reading the scenarios of an evaluation from a CSV file, a YAML file or a list."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from coachlite.config.document import Document, KeyPath, Origin, Problem, dotted
from coachlite.config.settings import Count, Keywords, Settings, validate
from coachlite.config.yaml_files import document_from, read_yaml
from coachlite.datasets.scenario_table import REMARKS, read_rows
from coachlite.errors import PresetError
from coachlite.evaluation.loop import Scenario


class _Written(Settings):
    name: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    seed: Annotated[Count, Field(lt=2**32)] | None = None
    options: Keywords | None = None
    kwargs: Keywords | None = None


class _FromPython(_Written):
    options: dict[str, Any] | None = None
    kwargs: dict[str, Any] | None = None


def read_scenarios(source: Any) -> list[Scenario]:
    """A scenario without a name is named by its number, counted from 1."""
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
    """Names are read as text, so that `1.10` does not become the number 1.1."""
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
