"""The preset's `callbacks`: curricula, outside loggers, and stopping the run."""

import dataclasses
import difflib
import inspect
import logging
import random
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from coachlite.config import imports
from coachlite.config.objects import PythonObject, as_arguments, is_missing
from coachlite.config.sections import CallbackSettings
from coachlite.environments.given import ask_again
from coachlite.environments.runner import failure
from coachlite.errors import PresetError, one_line
from coachlite.runs.archive import savable_copy
from coachlite.runs.results import Episode, Evaluation
from coachlite.system.watchdog import watched

log = logging.getLogger(__name__)

EVENTS = {"on_episode_end": Episode, "on_evaluation": Evaluation}
_LIKENESS_OF_A_SLIP = 0.85
_LEAST_LIKENESS = 0.65  # of a method's name to an event's, for it to count as a misspelling


@dataclass(frozen=True)
class Run:
    """What a callback may do to the run."""

    run_dir: Path
    stop: Callable[[], None]
    log: Callable[[str, float], None]
    set_attribute: Callable[[str, Any], None]


def check_callback(entry: CallbackSettings) -> None:
    if is_missing(entry.type):
        raise PresetError(ask_again(entry.type, "callbacks=[module:Name], or callbacks=[] for none"))
    found, name = imports.resolve(entry.type), _name_of(entry)
    _check_method_names(found, name)
    is_object = isinstance(entry.type, PythonObject) and not isinstance(found, type)
    if not ((is_object or isinstance(found, type)) and any(hasattr(found, event) for event in EVENTS)):
        raise PresetError(
            f"{name} must be a class with {' or '.join(EVENTS)}, or from Python an instance of one"
        )
    if is_object and entry.kwargs:
        raise PresetError(f"{name} is already made, so it takes no kwargs")
    if hasattr(found, "get_state") != hasattr(found, "set_state"):
        raise PresetError(f"{name} must have both get_state and set_state, or neither")


def _name_of(entry: CallbackSettings) -> str:
    """Its state is saved under this name, which is the same for a class, an instance and a reference."""
    if not isinstance(entry.type, PythonObject):
        return entry.type
    named = entry.type.value if hasattr(entry.type.value, "__qualname__") else type(entry.type.value)
    return f"{named.__module__}:{named.__qualname__}"


def _check_method_names(callback: Any, name: str) -> None:
    """A method that is named like an event, and that the callback does not use itself, is never called."""
    events = {_letters(event): event for event in EVENTS}
    members = {member: inspect.getattr_static(callback, member, None) for member in dir(callback)}
    used = {each for member in members.values() for each in _names_in(getattr(member, "__code__", None))}
    for method in sorted(members.keys() - used - EVENTS.keys()):
        if not (callable(members[method]) or isinstance(members[method], classmethod)):
            continue
        letters = _letters(method)
        looks_like_event = re.match(r"_?[oO]n[_A-Z]", method)
        if looks_like_event or letters in events:
            # Beside the event itself, only a slip of a letter or two can have been meant for it.
            absent = [key for key, event in events.items() if event not in members]
            nearest = difflib.get_close_matches(letters, events, n=1, cutoff=_LIKENESS_OF_A_SLIP)
            nearest = nearest or difflib.get_close_matches(letters, absent, n=1, cutoff=_LEAST_LIKENESS)
        else:  # such as `episode_end`, which may well have another use if the event is there too
            nearest = [key for key in events if key == f"on{letters}" and events[key] not in members]
        if nearest:
            raise PresetError(f"{name}.{method} would never be called; did you mean {events[nearest[0]]!r}?")
        if looks_like_event:
            log.warning("%s.%s is never called. The events are %s.", name, method, " and ".join(EVENTS))


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _names_in(code: Any) -> Iterator[str]:
    """The attributes and the texts in a function, and in those that it defines."""
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from [constant] if isinstance(constant, str) else _names_in(constant)


class Callbacks:
    """An event stays queued until its callback returns, so a resumed run delivers what a failure held up."""

    def __init__(self, settings: tuple[CallbackSettings, ...]) -> None:
        self._named: dict[str, Any] = {}
        self._queue: deque[tuple[str, str, Any]] = deque()
        # Whether the call under way may have changed something, which getting its event again would repeat.
        self.has_acted = False
        for entry in settings:
            name = _name_of(entry)
            name = name if name not in self._named else f"{name} {len(self._named) + 1}"
            try:
                found = imports.resolve(entry.type)
                self._named[name] = found(**as_arguments(entry.kwargs)) if isinstance(found, type) else found
            except Exception as error:
                raise PresetError(f"callbacks: making {name} failed with {one_line(error)}") from error

    def post(self, event: str, subjects: Iterable[Episode] | Iterable[Evaluation]) -> None:
        if self._named:
            self._queue.extend((name, event, subject) for subject in subjects for name in self._named)

    def deliver(self, run: Run) -> None:
        while self._queue:
            name, event, subject = self._queue[0]
            if method := getattr(self._named.get(name), event, None):
                self.has_acted = hasattr(self._named[name], "get_state")
                self._call(name, event, method, run, subject)
            self._queue.popleft()
        self.has_acted = False

    @watched
    def _call(self, name: str, event: str, method: Callable[..., None], *arguments: Any) -> None:
        drawn_so_far = random.getstate(), np.random.get_state()
        try:
            method(*arguments)
        except BaseException as error:
            # It will get the event again, and must then draw the same.
            random.setstate(drawn_so_far[0])
            np.random.set_state(drawn_so_far[1])
            if isinstance(error, KeyboardInterrupt):
                raise
            raise failure(f"{name}.{event}", error) from error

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
