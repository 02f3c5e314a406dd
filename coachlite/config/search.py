"""The `search` section."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import WrapValidator, model_validator

from coachlite.config.document import Document, KeyPath, Problem, dotted
from coachlite.config.sb3_names import sb3_hint
from coachlite.config.settings import Keywords, Number, Settings
from coachlite.errors import suggest

# The sections whose keys may be tuned. The other sections only control how a trial is run and scored.
SEARCHABLE = ("env", "agent", "network", "exploration", "memory", "schedule", "dataset")


def _as_written(value: Any, validate: Any) -> Any:
    checked = validate(value)
    return value if type(value) is int else checked


Bound = Annotated[Number, WrapValidator(_as_written)]
PlainData: Any = get_args(Keywords)[1]


class Dimension(Settings):
    """The values that `coachlite tune` may give one key."""

    low: Bound | None = None
    """The lower end of the range to search."""
    high: Bound | None = None
    """The upper end of the range to search."""
    log: bool = False
    """Sample the range uniformly on a logarithmic scale."""
    choices: tuple[PlainData, ...] | None = None
    """A list of the values to try, in place of a range."""

    @model_validator(mode="before")
    @classmethod
    def _is_mapping(cls, value: Any) -> Any:
        if not isinstance(value, dict | cls):
            raise ValueError(f"expected {{low: ..., high: ...}} or {{choices: [...]}}, not {value!r:.60}")
        return value

    @model_validator(mode="after")
    def _is_range_or_choices(self) -> Self:
        if self.choices is not None:
            if self.log or (self.low, self.high) != (None, None):
                raise ValueError("give choices, or low and high, but not both")
            if not self.choices:
                raise ValueError("choices is empty")
        elif self.low is None or self.high is None:
            raise ValueError("give both low and high, or else choices")
        elif self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g})")
        elif self.high - self.low > sys.float_info.max:
            raise ValueError("low and high are too far apart to draw between")
        elif self.log and self.low <= 0:
            raise ValueError(f"with log, low must be above 0, not {self.low:g}")
        return self


def join_nested_keys(document: Document) -> None:
    """Flattens the nested keys that `--set` creates in the `search` section.

    For example, `agent: {discount: x}` becomes `agent.discount: x`.
    """

    def dimensions(path: KeyPath, value: Any) -> Iterator[tuple[KeyPath, Any]]:
        if isinstance(value, dict) and value and all(isinstance(inner, dict) for inner in value.values()):
            for key, inner in value.items():
                yield from dimensions((*path, key), inner)
        else:
            yield path, value

    if not isinstance(section := document.data.get("search"), dict):
        return
    joined = document.data["search"] = {}
    origins = {
        place: origin
        for place, origin in document.origins.items()
        if place[:1] != ("search",) or not place[1:]
    }
    for path, value in (found for key in section for found in dimensions((key,), section[key])):
        if dotted(path) in joined:
            raise document.error([Problem(("search", *path), "given twice")])
        joined[dotted(path)] = value
        for place, origin in document.origins.items():
            if place[: len(path) + 1] == ("search", *path):
                origins["search", dotted(path), *place[len(path) + 1 :]] = origin
    document.origins = origins


@dataclasses.dataclass(frozen=True)
class Setting:
    """The value and the allowed types of one dotted key in a resolved preset."""

    value: Any
    types: frozenset[Any]  # empty if the key has no declared type, as inside `env.kwargs`

    def takes_whole_numbers(self, dimension: Dimension) -> bool:
        if self.types:
            return float not in self.types
        return type(dimension.low) is type(dimension.high) is int and not isinstance(self.value, float)


def settings_by_key(parameters: Any) -> dict[str, Setting]:
    def walk(key: str, value: Any, annotation: Any) -> Iterator[tuple[str, Setting]]:
        plain = value.model_dump() if isinstance(value, Settings) else value
        yield key, Setting(plain, frozenset(_types_in(annotation)))
        if isinstance(value, Settings):
            for name, field in type(value).model_fields.items():
                yield from walk(f"{key}.{field.alias or name}", getattr(value, name), field.annotation)
        elif isinstance(value, dict):
            for name, inner in value.items():
                yield from walk(f"{key}.{name}", inner, Any)

    sections = {name: getattr(parameters, name, None) for name in SEARCHABLE}
    return {
        key: setting
        for name, section in sections.items()
        for key, setting in walk(name, section, Any)
        if key != name
    }


def _types_in(annotation: Any) -> Iterator[Any]:
    """Yields the types that an annotation allows. For `list[int]`, that is `list` and not `int`."""
    origin = getattr(annotation, "__origin__", None)
    if isinstance(annotation, type) and annotation is not Any:
        yield annotation
    elif isinstance(origin, type):
        yield from _types_in(origin)
    else:
        for argument in get_args(annotation):
            yield from [str] if isinstance(argument, str) else _types_in(argument)


def setting_at(key: str, settings: Mapping[str, Setting]) -> Setting | None:
    """Returns the `Setting` for a dotted key, or None if there is no such key.

    Any key inside a free-form dict such as `kwargs` is accepted, even if the preset does not set it.
    """
    owner = settings.get(key.rpartition(".")[0])
    return settings.get(key) or (Setting(None, frozenset()) if owner and dict in owner.types else None)


def search_problems(search: dict[str, Dimension], settings: dict[str, Setting]) -> Iterator[Problem]:
    """Reports each searched key that is not in `settings`, or that cannot take the values to be tried."""
    for key, dimension in search.items():
        if fault := _fault(key, dimension, settings, search):
            yield Problem(("search", key), fault)


def _fault(key: str, dimension: Dimension, settings: dict[str, Setting], search: Iterable[str]) -> str | None:
    if (setting := setting_at(key, settings)) is None:
        same_ending = [known for known in settings if known.endswith(f".{key}")]
        advice = f"; did you mean {same_ending[0]!r}?" if same_ending else suggest(key, settings)
        if not same_ending and (hint := sb3_hint(tuple(key.split(".")))):
            advice = f"; {hint}"
        return f"this preset has no such key to search{advice}"
    if outer := [other for other in search if key.startswith(f"{other}.")]:
        return f"{outer[0]} is searched as a whole, so a part of it cannot be"
    if dimension.low is None or dimension.high is None:
        return None
    if setting.types and not setting.types & {int, float}:
        return "this key takes no number, so give its values as {choices: [...]}"
    if setting.takes_whole_numbers(dimension) and math.ceil(dimension.low) > dimension.high:
        return f"this key takes whole numbers, and none lies from {dimension.low:g} to {dimension.high:g}"
    return None
