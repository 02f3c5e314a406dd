"""Dicts and Tuples, as their leaves and the paths that lead to those."""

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
    """Each value at its path. A Tuple comes out as a dict of its positions."""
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
    """Where each of several leaves stands in one flat row, given their widths."""
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(widths, initial=start))))


# A structure is plain data that also tells a Tuple from a Dict. A leaf is None.


def structure_of(space: Any) -> dict[str, Any] | None:
    if isinstance(space, spaces.Dict):
        return {"keys": list(space.keys()), "inner": list(map(structure_of, space.values()))}
    return {"inner": list(map(structure_of, space))} if isinstance(space, spaces.Tuple) else None


def paths_of(structure: dict[str, Any] | None) -> list[Path]:
    if structure is None:
        return [[]]
    return [[key, *path] for key, inner in _branches(structure) for path in paths_of(inner)]


def assembled(structure: dict[str, Any] | None, values: Iterator[Any]) -> Any:
    """Dicts and tuples that hold the values as their leaves."""
    if structure is None:
        return next(values)
    inner = [assembled(each, values) for each in structure["inner"]]
    return dict(zip(structure["keys"], inner, strict=True)) if "keys" in structure else tuple(inner)


def taken_apart(structure: dict[str, Any] | None, value: Any) -> list[Any]:
    """The leaves, with None for those that are absent. Raises `ValueError` for another structure."""
    if structure is None:
        return [value]
    given = dict(enumerate(value)) if isinstance(value, tuple | list) and "keys" not in structure else value
    if not (given is None or isinstance(given, Mapping)):
        raise ValueError(f"{value!r:.60} is no {'dict' if 'keys' in structure else 'tuple'}")
    branches, given = dict(_branches(structure)), given or {}
    # A vector environment's `info` marks under `_key` which copies have `key`.
    if unknown := [key for key in given if key not in branches and not str(key).startswith("_")]:
        raise ValueError(f"it has {unknown[0]!r}, where the space has {', '.join(map(repr, branches))}")
    return [leaf for key, inner in branches.items() for leaf in taken_apart(inner, given.get(key))]


def _branches(structure: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    return zip(structure.get("keys", range(len(structure["inner"]))), structure["inner"], strict=True)
