"""Helpers for nested Dict and Tuple spaces. A path is the list of keys that leads to one leaf."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gymnasium import spaces

Path = list[Any]


def leaves(space: Any, path: Path | None = None) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(inner, [*(path or ()), key])
    else:
        yield path or [], space


def nested(paths: Iterable[Path], values: Iterable[Any]) -> Any:
    """Builds nested dicts with each value at its path. A Tuple becomes a dict keyed by position."""
    root: dict[Any, Any] = {}
    for path, value in zip(paths, values, strict=True):
        node, keys = root, [None, *path]
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = value
    return root[None]


def at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def subscripts(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def spans(widths: Iterable[int], start: int = 0) -> list[slice]:
    """Returns consecutive slices of the given widths, beginning at `start`."""
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(widths, initial=start))))


def structure_of(space: Any) -> dict[str, Any] | None:
    """Describes a space's nesting in plain data.

    A Dict gives `{"keys": ..., "inner": ...}`, a Tuple gives only `inner`, and any other space gives None.
    """
    if isinstance(space, spaces.Dict):
        return {"keys": list(space.keys()), "inner": list(map(structure_of, space.values()))}
    return {"inner": list(map(structure_of, space))} if isinstance(space, spaces.Tuple) else None


def paths_of(structure: dict[str, Any] | None) -> list[Path]:
    if structure is None:
        return [[]]
    return [[key, *path] for key, inner in _branches(structure) for path in paths_of(inner)]


def assembled(structure: dict[str, Any] | None, values: Iterator[Any]) -> Any:
    """Builds the dicts and tuples of `structure`, with `values` as the leaves."""
    if structure is None:
        return next(values)
    inner = [assembled(each, values) for each in structure["inner"]]
    return dict(zip(structure["keys"], inner, strict=True)) if "keys" in structure else tuple(inner)


def taken_apart(structure: dict[str, Any] | None, value: Any) -> list[Any]:
    """Returns the leaves of `value`, with None for missing ones.

    Raises `ValueError` if `value` is not nested as `structure` says.
    """
    if structure is None:
        return [value]
    given = dict(enumerate(value)) if isinstance(value, tuple | list) and "keys" not in structure else value
    if not (given is None or isinstance(given, Mapping)):
        raise ValueError(f"{value!r:.60} is no {'dict' if 'keys' in structure else 'tuple'}")
    branches, given = dict(_branches(structure)), given or {}
    # Skip keys such as `_x`, which a vector environment adds to say which sub-environments have `x`.
    if unknown := [key for key in given if key not in branches and not str(key).startswith("_")]:
        raise ValueError(f"it has {unknown[0]!r}, where the space has {', '.join(map(repr, branches))}")
    return [leaf for key, inner in branches.items() for leaf in taken_apart(inner, given.get(key))]


def _branches(structure: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    return zip(structure.get("keys", range(len(structure["inner"]))), structure["inner"], strict=True)
