"""Maps the `type` names in presets to classes."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any, TypeVar

from coachlite.config import imports
from coachlite.errors import PresetError, suggest
from coachlite.system.context import pack, unpack
from coachlite.system.state import StateSaver, register_saver

Class = TypeVar("Class", bound=type)

# The classes that the user registered, by kind and name. They are kept outside the registries, so that a
# child process can receive them before it has imported a registry's module.
_added: dict[str, dict[str, Any]] = {}


def is_bundled(agent_class: type) -> bool:
    return agent_class.__module__.startswith("coachlite.")


class Registry:
    """Maps names to the classes of one kind, such as agents.

    Built-in classes are held as `module:name` references, and are imported on first use.
    """

    def __init__(
        self,
        kind: str,
        built_in: dict[str, str],
        *,
        aliases: dict[str, str] | None = None,
        entry_points: str | None = None,
    ) -> None:
        self.kind = kind
        self.built_in = built_in
        self.aliases = aliases or {}
        self._entry_points = entry_points
        self._added = _added.setdefault(kind, {})

    def _entries(self) -> dict[str, Any]:
        if group := self._entry_points:
            self._entry_points = None
            try:
                for entry_point in importlib.metadata.entry_points(group=group):
                    self._add(entry_point.name, f"{entry_point.module}:{entry_point.attr}")
            except PresetError as error:
                # Read the entry points again at the next lookup, so that it raises this error too.
                self._entry_points = group
                raise PresetError(f"the entry point {entry_point.value} in {group}: {error}") from None
        return self.built_in | self._added

    def names(self) -> list[str]:
        return list(self._entries())

    def canonical(self, name: object) -> str | None:
        """Returns the registered spelling of a name, ignoring letter case and an `Agent` suffix."""
        spellings = {known: known for known in self._entries()} | self.aliases
        return next((known for spelling, known in spellings.items() if _key(spelling) == _key(name)), None)

    def same(self, first: object, second: object) -> bool:
        """Returns whether two names mean the same class. Neither name needs to be registered yet."""
        return _key(self.canonical(first) or first) == _key(self.canonical(second) or second)

    def find(self, name: object) -> tuple[str, Any]:
        """Returns the name's registered spelling and its class. Raises `PresetError` for an unknown name."""
        known = self.canonical(name)
        if known is None:
            advice = suggest(name, [*self.names(), *self.aliases])
            raise PresetError(
                f"unknown {self.kind} {name!r}{advice} The choices are {', '.join(self.names())}."
            )
        entry = self._entries()[known]
        if isinstance(entry, str):
            return known, imports.resolve(entry)
        return known, entry.cls if isinstance(entry, _Packed) else entry

    def register(self, name: str) -> Callable[[Class], Class]:
        if not isinstance(name, str):
            raise TypeError(f'the {self.kind} needs a name: write the decorator with ("Name") after it')

        def add(cls: Class) -> Class:
            self._add(name, cls)
            return cls

        return add

    def _add(self, name: str, entry: Any) -> None:
        known = self.canonical(name)
        if known and not _same_class(holder := self._entries()[known], entry):
            raise PresetError(f"the {self.kind} name {name!r} is taken by {_reference(holder)}")
        self._added[known or name] = entry


def _key(name: object) -> str:
    return str(name).lower().removesuffix("agent")


def _same_class(holder: Any, entry: Any) -> bool:
    """Returns whether two entries are one class, perhaps imported twice or re-exported by its package."""
    (held_module, held_name), (module, name) = (_reference(each).split(":") for each in (holder, entry))
    exported = isinstance(holder, str) and module.startswith(f"{held_module}.")
    return name == held_name and (module == held_module or exported)


def _reference(entry: Any) -> str:
    if isinstance(entry, _Packed):
        return entry.reference
    return entry if isinstance(entry, str) else f"{entry.__module__}:{entry.__qualname__}"


class _Packed:
    """A class that is pickled for a child process.

    It is unpickled only at first use, since unpickling it may import TensorFlow.
    """

    def __init__(self, cls: type) -> None:
        self.reference, self._payload = _reference(cls), pack(cls)

    @functools.cached_property
    def cls(self) -> type:
        return unpack(self._payload)


class RegistriesSaver(StateSaver):
    def collect_state(self) -> dict[str, dict[str, Any]]:
        return {
            kind: {
                name: _Packed(entry) if isinstance(entry, type) else entry for name, entry in entries.items()
            }
            for kind, entries in _added.items()
        }

    def restore_state(self, state: dict[str, dict[str, Any]]) -> None:
        for kind, entries in state.items():
            _added.setdefault(kind, {}).update(entries)


register_saver("registries", RegistriesSaver())
