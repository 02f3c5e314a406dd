"""The preset's `callbacks`: curricula, outside loggers, and stopping the run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coachlite.config import imports
from coachlite.config.sections import CallbackSettings
from coachlite.environments.runner import failure
from coachlite.errors import PresetError, one_line

EVENTS = ("on_episode_end", "on_evaluation")


@dataclass(frozen=True)
class Run:
    """What a callback may do to the run."""

    run_dir: Path
    stop: Callable[[], None]
    log: Callable[[str, float], None]
    set_attribute: Callable[[str, Any], None]


def callback_class(reference: str) -> type:
    found = imports.resolve(reference)
    if not (isinstance(found, type) and any(hasattr(found, event) for event in EVENTS)):
        raise PresetError(f"{reference} must be a class with {' or '.join(EVENTS)}")
    return found


class Callbacks:
    def __init__(self, settings: tuple[CallbackSettings, ...]) -> None:
        self._named: dict[str, Any] = {}
        for entry in settings:
            name = entry.type if entry.type not in self._named else f"{entry.type} {len(self._named) + 1}"
            try:
                self._named[name] = callback_class(entry.type)(**entry.kwargs)
            except Exception as error:
                raise PresetError(f"callbacks: making {entry.type} failed with {one_line(error)}") from error

    def notify(self, event: str, run: Run, subject: Any) -> None:
        for name, callback in self._named.items():
            if method := getattr(callback, event, None):
                try:
                    method(run, subject)
                except Exception as error:
                    raise failure(f"{name}.{event}", error) from error

    def get_state(self) -> dict[str, Any]:
        return {
            name: callback.get_state()
            for name, callback in self._named.items()
            if hasattr(callback, "get_state")
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for name in self._named.keys() & state.keys():
            self._named[name].set_state(state[name])
