"""Removes possible secrets and absolute paths from shared data, such as a preset that is sent to MLflow."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from coachlite.config.document import KeyPath
from coachlite.config.env import WrapperSettings
from coachlite.config.objects import is_missing, recorded

# This has the same form as the placeholder for a Python object that could not be stored. Loading a preset
# that contains it therefore asks the user for the real value.
WITHHELD = "<missing: withheld>"
_WITHHELD_PATH = "<missing: path to "

_ABSOLUTE_PATH = re.compile(r"""(?<![^\s'"(\[=,])/[^\s'",;)\]]+""")
_ADDRESS_OR_LOGIN = re.compile(r"://|:\S*@|@[\w-]+\.[a-z]|(pass|pwd|secret|token|key)\w*=", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase|code)|secret|credential|api_?key|(^|[^a-z])(pass|pwd|pin|token|otp)$", re.IGNORECASE
)
_SECRET_TEXT_NAME = re.compile(r"(^|_)(key|auth\w*|login|user(name)?|host|licen[cs]e|dsn)$", re.IGNORECASE)
# Secrets with fewer characters than this are not removed from messages, since a match is more likely to be an
# ordinary word.
_SHORTEST_QUOTED_SECRET = 4
# The user chooses the keys of these sections, so a key such as `host` there does not mark a secret.
_NAMED_BY_THE_USER = ("kpis", "teams")


def shareable(data: Any, disclose: Sequence[str] = (), private: Iterable[str] = (), at: str = "") -> Any:
    """Copies plain data, such as a preset or a summary, with `WITHHELD` in place of possible secrets.

    `disclose` and `private` list dotted keys. Everything under a `disclose` key is kept. All text under a
    `private` key, or under any `kwargs`, is withheld. `at` is the dotted key of `data` itself.
    """
    shown, hidden = [_path_of(key) for key in disclose], [_path_of(key) for key in private]

    def copy(value: Any, path: KeyPath) -> Any:
        names = _names_in(path)
        if value is None or isinstance(value, bool) or is_missing(value):
            return value
        if any(_is_disclosed(names, key) for key in shown):
            return value
        in_kwargs = any(name.endswith("kwargs") for name in names)
        is_private = in_kwargs or any(_contains_key(names, key) for key in hidden)
        if isinstance(value, dict):
            # A dict's keys may be sensitive too: they may be addresses, or user names under `passwords`.
            has_addresses = any(re.search("[/@:=]", str(key)) for key in value)
            holds_secrets = is_private and path[0] != "search" and _SECRET_NAME.search(names[-1])
            if is_private and value and (has_addresses or holds_secrets):
                must_be_mapping = names[-1].endswith("kwargs") or path[0] == "search"
                return {WITHHELD: WITHHELD} if must_be_mapping else WITHHELD
            return {key: copy(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [copy(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        # Numbers may be secret too, since YAML reads a password of digits as a number.
        if not isinstance(value, str):
            is_long = isinstance(value, int) and len(str(value)) >= _SHORTEST_QUOTED_SECRET
            is_secret = any(map(_SECRET_NAME.search, names)) or (is_long and _names_a_secret(names))
            return WITHHELD if is_private and is_secret else value
        return WITHHELD if is_private or _names_a_secret(names) else shareable_text(value)

    return copy(data, _path_of(at) if at else ())


def is_withheld(record: str) -> bool:
    return record == WITHHELD or record.startswith(_WITHHELD_PATH)


def shareable_text(text: Any) -> Any:
    """Shortens a path to its last component. Text that holds an address or a login is withheld entirely."""
    if not isinstance(text, str):
        return text
    if _ADDRESS_OR_LOGIN.search(text):
        return WITHHELD
    if text.startswith("/"):
        return f"{_WITHHELD_PATH}{PurePath(text).name}>"
    return shareable_sentence(text)


def shareable_sentence(text: str, withheld: Iterable[Any] = ()) -> str:
    """Returns the message with folders, addresses and any of the `withheld` values removed."""
    text = _ABSOLUTE_PATH.sub(lambda path: f".../{PurePath(path[0]).name}", text)
    for value in sorted(map(str, withheld), key=len, reverse=True):
        if len(value) >= _SHORTEST_QUOTED_SECRET:
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "<withheld>", text)
    return re.sub(r"\S+", lambda word: "<withheld>" if _ADDRESS_OR_LOGIN.search(word[0]) else word[0], text)


def shareable_wrappers(wrappers: Sequence[WrapperSettings], disclose: Sequence[str]) -> list[WrapperSettings]:
    return [
        wrapper.model_copy(
            update={
                "kwargs": shareable(recorded(wrapper.kwargs), disclose, at=f"env.wrappers.{index}.kwargs")
            }
        )
        for index, wrapper in enumerate(wrappers)
    ]


def changes(data: Any, shared: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the path and the original value of everything that `shareable` withheld."""
    if isinstance(data, dict) and isinstance(shared, dict) and data.keys() == shared.keys():
        for key, item in data.items():
            yield from changes(item, shared[key], (*path, key))
    elif isinstance(data, list | tuple):
        for index, pair in enumerate(zip(data, shared, strict=True)):
            yield from changes(*pair, (*path, index))
    elif data is not shared and data != shared:
        yield path, data


def _path_of(key: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^.\[\]]+", key))


def _names_in(path: KeyPath) -> tuple[str, ...]:
    """Splits a key path at its dots, and drops a leading `search`.

    `search.agent.discount` is therefore treated like `agent.discount`.
    """
    names = tuple(name for key in path for name in _path_of(str(key)))
    return names[1:] if names[:1] == ("search",) else names


def _is_disclosed(names: tuple[str, ...], key: tuple[str, ...]) -> bool:
    """Returns whether the path `names` equals `key` or lies under it.

    `key` may omit list indices, so `env.wrappers.kwargs` also matches `env.wrappers.0.kwargs`.
    """
    without_positions = tuple(name for name in names if not name.isdigit())
    return bool(key) and key in (names[: len(key)], without_positions[: len(key)])


def _contains_key(names: tuple[str, ...], key: tuple[str, ...]) -> bool:
    return any(names[start : start + len(key)] == key for start in range(len(names)))


def _names_a_secret(names: tuple[str, ...]) -> bool:
    own = [
        name for parent, name in zip(("", *names), names, strict=False) if parent not in _NAMED_BY_THE_USER
    ]
    return any(_SECRET_NAME.search(name) or _SECRET_TEXT_NAME.search(name) for name in own)
