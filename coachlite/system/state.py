"""Passes global state to subprocesses through `StateSaver` objects, which are registered here."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Result = TypeVar("Result")


class StateSaver(ABC):
    """Carries one piece of global state from a process to the subprocesses that it starts."""

    @abstractmethod
    def collect_state(self) -> Any:
        """Runs in the parent, when a `Process` starts or a `Pool` is made."""

    @abstractmethod
    def restore_state(self, state: Any) -> None:
        """Runs in the child, before any of the user's code."""


_built_in: dict[str, StateSaver] = {}
_extra: list[StateSaver] = []


def register_saver(name: str, saver: StateSaver) -> None:
    """Registers one of coachlite's own `StateSaver`s. A child restores them in the order of registration."""
    _built_in[name] = saver


def built_in_savers() -> list[StateSaver]:
    return list(_built_in.values())


def extra_savers() -> list[StateSaver]:
    return list(_extra)


def enable_interactive_mode(extra_state_savers: Iterable[StateSaver] = ()) -> None:
    """Registers the user's `StateSaver`s where there is no main function to wrap, as in a notebook.

    Each call replaces those of the previous call.
    """
    savers = list(extra_state_savers)
    for saver in savers:
        if not isinstance(saver, StateSaver):
            raise TypeError(f"extra_state_savers takes StateSaver instances, not {saver!r}")
    _extra[:] = {id(saver): saver for saver in savers}.values()


def handle_main(
    parent_main_fn: Callable[..., Result],
    *args: Any,
    extra_state_savers: Iterable[StateSaver] = (),
    **kwargs: Any,
) -> Result:
    """Calls `parent_main_fn`, with `extra_state_savers` registered for the duration of the call.

    Subprocesses that the function starts through `get_context()` receive the state of those `StateSaver`s.
    """
    outer = extra_savers()
    enable_interactive_mode([*outer, *extra_state_savers])
    try:
        return parent_main_fn(*args, **kwargs)
    finally:
        enable_interactive_mode(outer)


# Tests can use the same function, since child processes never import the main module.
handle_test_main = handle_main


class LogLevelSaver(StateSaver):
    def collect_state(self) -> dict[str, int]:
        return {name: logging.getLogger(name).level for name in ("", "coachlite")}

    def restore_state(self, state: dict[str, int]) -> None:
        for name, level in state.items():
            logging.getLogger(name).setLevel(level)


register_saver("log level", LogLevelSaver())
