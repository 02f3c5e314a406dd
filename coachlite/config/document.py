"""A preset's data together with the place where each key was written."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

from coachlite.errors import PresetError

KeyPath = tuple[Any, ...]
Sections = dict[str, dict[str, Any]]  # a preset's keys and values, by section
SameType = Callable[[str, Any, Any], bool]


class Origin(NamedTuple):
    source: str
    line: int | None = None
    folder: Path = Path()  # the folder against which the file's relative paths are resolved

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


class Problem(NamedTuple):
    path: KeyPath
    message: str

    @classmethod
    def at(cls, dotted_key: str, message: str) -> "Problem":
        return cls(tuple(dotted_key.split(".")), message)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


@dataclass
class Document:
    data: dict[Any, Any] = field(default_factory=dict)
    origins: dict[KeyPath, Origin] = field(default_factory=dict)

    def value(self, dotted_key: str) -> Any:
        """Returns the value as it was written, or None if the key is absent."""
        value: Any = self.data
        for name in dotted_key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def origin(self, path: KeyPath) -> Origin:
        """Returns where the key was written. For an absent key, returns where its nearest parent was."""
        while path and path not in self.origins:
            path = path[:-1]
        return self.origins.get(path, Origin("preset"))

    def error(self, problems: Iterable[Problem]) -> PresetError:
        located = [(self.origin(problem.path), problem) for problem in problems]
        located.sort(key=lambda pair: (pair[0].source, pair[0].line or 0))
        lines = [f"{origin}: {dotted(path)}: {message}" for origin, (path, message) in located]
        return PresetError("\n".join(dict.fromkeys(lines)))

    def under(self, upper: "Document", same_type: SameType) -> "Document":
        """Returns this document with `upper` merged over it. A section whose `type` changes is replaced."""
        inherited = {
            section: value
            for section, value in self.data.items()
            if not changes_type(section, value, upper.data.get(section), same_type)
        }
        origins = {path: origin for path, origin in self.origins.items() if not path or path[0] in inherited}
        # When `--set` changes a key inside a section, the section's origin stays the file and line where it
        # was written.
        passing = {path for path, origin in upper.origins.items() if origin.line is None} & set(origins)
        passing = {path for path in passing if isinstance(reduce(getitem, path, upper.data), dict)}
        origins |= {path: origin for path, origin in upper.origins.items() if path not in passing}
        return Document(merge(inherited, upper.data), origins)


def merge(lower: Any, upper: Any) -> Any:
    """Merges mappings key by key, with `upper` winning. Any other value, even a list, is replaced whole."""
    if not (isinstance(lower, dict) and isinstance(upper, dict)):
        return upper
    return lower | {key: merge(lower.get(key), value) for key, value in upper.items()}


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the path and value of every nested item that is not a mapping, list or tuple."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def changes_type(section: str, lower: Any, upper: Any, same_type: SameType) -> bool:
    """Returns whether `upper` gives the section a different `type` from the one in `lower`."""
    both_sections = isinstance(lower, dict) and isinstance(upper, dict)
    return both_sections and "type" in upper and not same_type(section, lower.get("type"), upper["type"])
