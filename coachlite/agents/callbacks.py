"""The preset's `callbacks`: curricula, outside loggers, and stopping the run."""

import dataclasses
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coachlite.config import imports
from coachlite.config.sections import CallbackSettings
from coachlite.environments.runner import failure
from coachlite.errors import PresetError, one_line
from coachlite.runs.archive import savable_copy
from coachlite.runs.results import Episode, Evaluation

log = logging.getLogger(__name__)

EVENTS = {"on_episode_end": Episode, "on_evaluation": Evaluation}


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
    if hasattr(found, "get_state") != hasattr(found, "set_state"):
        raise PresetError(f"{reference} must have both get_state and set_state, or neither")
    return found


class Callbacks:
    """An event stays queued until its callback returns, so a resumed run delivers what a failure held up."""

    def __init__(self, settings: tuple[CallbackSettings, ...]) -> None:
        self._named: dict[str, Any] = {}
        self._queue: deque[tuple[str, str, Any]] = deque()
        for entry in settings:
            name = entry.type if entry.type not in self._named else f"{entry.type} {len(self._named) + 1}"
            try:
                self._named[name] = callback_class(entry.type)(**entry.model_copy(deep=True).kwargs)
            except Exception as error:
                raise PresetError(f"callbacks: making {entry.type} failed with {one_line(error)}") from error

    def post(self, event: str, subject: Episode | Evaluation) -> None:
        self._queue.extend((name, event, subject) for name in self._named)

    def deliver(self, run: Run) -> None:
        while self._queue:
            name, event, subject = self._queue[0]
            if method := getattr(self._named.get(name), event, None):
                try:
                    method(run, subject)
                except (Exception, SystemExit) as error:
                    raise failure(f"{name}.{event}", error) from error
            self._queue.popleft()

    def get_state(self) -> dict[str, Any]:
        own, lost = {}, []
        for name, callback in self._named.items():
            if hasattr(callback, "get_state"):
                try:
                    own[name] = savable_copy(callback.get_state(), "get_state()")
                except Exception as error:
                    log.warning("Saving without the state of %s. %s", name, one_line(error))
                    lost.append(name)
        queue = [(name, event, dataclasses.asdict(subject)) for name, event, subject in self._queue]
        return {"own": own, "lost": lost, "queue": queue}

    def set_state(self, state: dict[str, Any]) -> list[str]:
        """Returns the callbacks whose state could not be saved."""
        self._queue.extend((name, event, EVENTS[event](**fields)) for name, event, fields in state["queue"])
        for name, callback in self._named.items():
            if name in state["own"]:
                try:
                    callback.set_state(state["own"][name])
                except Exception as error:
                    raise failure(f"{name}.set_state", error) from error
        return [name for name in state["lost"] if name in self._named]
