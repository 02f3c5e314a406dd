"""Which of a callback's methods are hooks, and which were meant to be.

The first release had two hooks. A callback of that time may use a later hook's name for something else.
"""

import difflib
import functools
import inspect
import logging
import re
from collections.abc import Callable, Container, Iterator
from types import CodeType, FunctionType
from typing import Any

from coachlite.errors import PresetError

log = logging.getLogger(__name__)

_FIRST_HOOKS = {"on_episode_end": ("run", "episode"), "on_evaluation": ("run", "evaluation")}
_LATER_HOOKS = {"on_start": ("run",), "on_signals": ("run", "step", "signals"), "on_end": ("run", "summary")}
HOOKS = _FIRST_HOOKS | _LATER_HOOKS
_LIKENESS_OF_A_SLIP = 0.85
_LEAST_LIKENESS = 0.65  # of a method's name to a hook's, for it to count as a misspelling


def hooks_of(callback: Any) -> dict[str, Callable[..., None]]:
    return {
        hook: method
        for hook in HOOKS
        if (method := getattr(callback, hook, None)) and not _why_no_hook(callback, hook)
    }


def check_methods(callback: Any, name: str) -> None:
    """Objects to those that are named like a hook and would never be called. `callback` may be a class."""
    methods = [
        member
        for member, value in _members(callback).items()
        if callable(value) or isinstance(value, classmethod)
    ]
    for hook in (method for method in methods if method in _LATER_HOOKS):
        if why := _why_no_hook(callback, hook):
            told = f"{name}.{hook} is not called as the hook {hook}({', '.join(HOOKS[hook])}), since {why}"
            if not _first_hooks_of(callback):
                raise PresetError(told)
            log.warning("%s.", told)
    for method in sorted(set(methods) - _used_by(callback) - HOOKS.keys()):
        if meant := _meant_by(callback, method):
            raise PresetError(f"{name}.{method} would never be called; did you mean {meant!r}?")
        if _looks_like_hook(method):
            log.warning("%s.%s is never called. The hooks are %s.", name, method, ", ".join(HOOKS))


def _why_no_hook(callback: Any, hook: str) -> str | None:
    if hook in _FIRST_HOOKS:
        return None
    if not _suits(callback, hook, hook):
        return "it takes other arguments"
    if _first_hooks_of(callback) and hook in _used_by(callback, apart_from=_LATER_HOOKS):
        return "the callback calls it itself"
    return None


def _first_hooks_of(callback: Any) -> list[str]:
    return [hook for hook in _FIRST_HOOKS if hasattr(callback, hook)]


def _suits(callback: Any, method: str, hook: str) -> bool:
    """Whether it can take the hook's arguments and, if the callback may be an old one, expects the run."""
    names = _names_given(callback, method, hook)
    if names is None or not (first_hooks := _first_hooks_of(callback)):
        return names is not None
    own_words = [word for each in first_hooks for word in (_names_given(callback, each, each) or [])[:1]]
    return names[0].strip("_") in ("", "run", "args") or names[0] in own_words


def _names_given(callback: Any, method: str, hook: str) -> list[str] | None:
    """The method's parameters that the hook's arguments would go to, or None if it cannot take them."""
    function = getattr(callback, method)
    try:
        if isinstance(callback, type) and inspect.isfunction(inspect.getattr_static(callback, method)):
            function = functools.partial(function, None)  # for `self`
        return list(inspect.signature(function).bind(*HOOKS[hook]).arguments)
    except (TypeError, ValueError):
        return None


def _meant_by(callback: Any, method: str) -> str | None:
    letters = _letters(method)
    first = {_letters(hook): hook for hook in _FIRST_HOOKS}
    absent = [key for key, hook in first.items() if not hasattr(callback, hook)]
    if not (_looks_like_hook(method) or letters in first):
        # Such as `episode_end`, which may well have another use if the hook is there too.
        return first[f"on{letters}"] if f"on{letters}" in absent else None
    hooks = first | {_letters(hook): hook for hook in _LATER_HOOKS if _suits(callback, method, hook)}
    # Beside the hook itself, only a slip of a letter or two can have been meant for it.
    nearest = difflib.get_close_matches(letters, hooks, n=1, cutoff=_LIKENESS_OF_A_SLIP)
    nearest = nearest or difflib.get_close_matches(letters, absent, n=1, cutoff=_LEAST_LIKENESS)
    return hooks[nearest[0]] if nearest else None


def _looks_like_hook(method: str) -> bool:
    return bool(re.match(r"_?[oO]n[_A-Z]", method))


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _members(callback: Any) -> dict[str, Any]:
    return {member: inspect.getattr_static(callback, member, None) for member in dir(callback)}


def _used_by(callback: Any, apart_from: Container[str] = ()) -> set[str]:
    """The names that its methods mention, under decorators too."""
    members = (value for member, value in _members(callback).items() if member not in apart_from)
    functions: list[Any] = [
        each for each in members if isinstance(each, FunctionType | classmethod | staticmethod)
    ]
    functions += [inspect.unwrap(each) for each in functions]
    return {name for each in functions for name in _names_in(getattr(each, "__code__", None))}


def _names_in(code: Any) -> Iterator[str]:
    """The attributes and the texts in a function, and in those that it defines."""
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from [constant] if isinstance(constant, str) else _names_in(constant)
