"""Global state that subprocesses inherit, and the entry points that register its savers."""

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
    """Adds a built-in saver. Savers are restored in the order of their registration."""
    _built_in[name] = saver


def built_in_savers() -> list[StateSaver]:
    return list(_built_in.values())


def extra_savers() -> list[StateSaver]:
    return list(_extra)


def enable_interactive_mode(extra_state_savers: Iterable[StateSaver] = ()) -> None:
    """Sets the extra savers in a notebook, which has no main function. They apply until the next call."""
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
    """Calls `parent_main_fn`. Subprocesses that it starts through `get_context()` get the savers' state."""
    outer = extra_savers()
    enable_interactive_mode([*outer, *extra_state_savers])
    try:
        return parent_main_fn(*args, **kwargs)
    finally:
        enable_interactive_mode(outer)


# Children never import the main module, so tests need no separate entry point.
handle_test_main = handle_main


class LogLevelSaver(StateSaver):
    def collect_state(self) -> dict[str, int]:
        return {name: logging.getLogger(name).level for name in ("", "coachlite")}

    def restore_state(self, state: dict[str, int]) -> None:
        for name, level in state.items():
            logging.getLogger(name).setLevel(level)


register_saver("log level", LogLevelSaver())
