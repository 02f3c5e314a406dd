"""Checking and calling the user's callbacks, which can run a curriculum, log values or stop the run."""

import copy
import dataclasses
import difflib
import functools
import inspect
import logging
import random
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.config import imports
from coachlite.config.objects import PythonObject, as_arguments, is_missing
from coachlite.config.sections import CallbackSettings
from coachlite.environments.given import ask_again
from coachlite.environments.runner import failure
from coachlite.errors import PresetError, UserCodeError, one_line
from coachlite.runs.archive import savable_copy
from coachlite.runs.results import Episode, Evaluation, Summary
from coachlite.system.seeds import globals_kept
from coachlite.system.signals import Stuck
from coachlite.system.watchdog import watched

log = logging.getLogger(__name__)

HOOKS = {
    "on_episode_end": ("run", "episode"),
    "on_evaluation": ("run", "evaluation"),
    "on_start": ("run",),
    "on_signals": ("run", "step", "signals"),
    "on_end": ("run", "summary"),
}
# A method's name counts as a misspelt hook if its `difflib` similarity to the hook's name is at least this.
# Short hook names need a closer match, since unrelated names such as `on_restart` resemble them by chance.
_SIMILARITY = dict.fromkeys(HOOKS, 0.85) | {"on_episode_end": 0.65, "on_evaluation": 0.65}
_TYPO_SIMILARITY = 0.9  # replaces `_SIMILARITY` if the callback also defines the correctly spelt hook
_WITHOUT_PREFIX = {"episodeend": "on_episode_end", "evaluation": "on_evaluation"}


@dataclass(frozen=True)
class Run:
    """The `run` argument of every hook: facts about the run, and the actions that a callback may take."""

    run_dir: Path
    stop: Callable[[], None]
    log: Callable[[str, float], None]
    set_attribute: Callable[[str, Any], None]
    preset: dict[str, Any]
    start_step: int


@dataclass(frozen=True)
class _Signals:
    step: int
    values: dict[str, float]


_SUBJECTS = {"on_episode_end": Episode, "on_evaluation": Evaluation, "on_signals": _Signals}


def check_callback(entry: CallbackSettings, *, is_resuming: bool = False) -> None:
    """Raises a `PresetError` if the entry is not a usable callback.

    A hook with a misspelt name or wrong parameters is normally an error. On a resume it is only a warning,
    since the run may have begun under an older release that accepted it.
    """
    if is_missing(entry.type):
        raise PresetError(ask_again(entry.type, "callbacks=[module:Name], or callbacks=[] for none"))
    found, name = imports.resolve(entry.type), _name_of(entry)
    for problem in _method_problems(found, name):
        if not is_resuming:
            raise PresetError(problem)
        log.warning("%s", problem)
    is_object = isinstance(entry.type, PythonObject) and not isinstance(found, type)
    if not ((is_object or isinstance(found, type)) and any(hasattr(found, hook) for hook in HOOKS)):
        raise PresetError(
            f"{name} must be a class with {' or '.join(HOOKS)}, or from Python an instance of one"
        )
    if is_object and entry.kwargs:
        raise PresetError(f"{name} is already an instance, so it takes no kwargs")
    if hasattr(found, "get_state") != hasattr(found, "set_state"):
        raise PresetError(f"{name} must have both get_state and set_state, or neither")


def _method_problems(callback: Any, name: str) -> Iterator[str]:
    """Yields a message for each hook that has wrong parameters or a misspelt name.

    `callback` may be a class or an instance.
    """
    for method in dir(callback):
        member = inspect.getattr_static(callback, method, None)
        if not (callable(member) or isinstance(member, classmethod)):
            continue
        if method in HOOKS:
            if not _accepts(callback, method, HOOKS[method]):
                yield f"{name}.{method} must take the arguments ({', '.join(HOOKS[method])}) to be called."
        elif intended := _intended_hook(callback, method):
            yield f"{name}.{method} would never be called; did you mean {intended!r}? If not, rename it."
        elif _looks_like_hook(method):
            log.warning("%s.%s is never called as a hook. The hooks are %s.", name, method, ", ".join(HOOKS))


def _intended_hook(callback: Any, method: str) -> str | None:
    """Returns the hook of which `method` seems to be a misspelling, or None."""
    letters = method.replace("_", "").lower()
    for hook, arguments in HOOKS.items():
        hook_letters = hook.replace("_", "")
        similarity = difflib.SequenceMatcher(None, hook_letters, letters).ratio()
        if hasattr(callback, hook):
            # The callback already defines this hook, so a similar method such as `_on_evaluation` is probably
            # a helper. Only a very close name counts as a misspelling.
            is_misspelt = _looks_like_hook(method) and _TYPO_SIMILARITY <= similarity < 1
        elif _looks_like_hook(method):
            is_misspelt = similarity >= _SIMILARITY[hook]
        else:  # such as `onevaluation` or `episode_end`
            is_misspelt = letters == hook_letters or _WITHOUT_PREFIX.get(letters) == hook
        if is_misspelt and _accepts(callback, method, arguments):
            return hook
    return None


def _looks_like_hook(method: str) -> bool:
    return bool(re.match(r"_?[oO]n[_A-Z]", method))


def _accepts(callback: Any, method: str, arguments: tuple[str, ...]) -> bool:
    function = getattr(callback, method)
    if isinstance(callback, type) and inspect.isfunction(inspect.getattr_static(callback, method)):
        function = functools.partial(function, None)  # None stands in for `self`
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature to check
        pass
    return True


def _hooks_of(callback: Any) -> dict[str, Callable[..., None]]:
    return {
        hook: method
        for hook, arguments in HOOKS.items()
        if callable(method := getattr(callback, hook, None)) and _accepts(callback, hook, arguments)
    }


def _name_of(entry: CallbackSettings) -> str:
    """Returns the callback's `module:Class` name, under which a checkpoint stores its state."""
    if not isinstance(entry.type, PythonObject):
        return entry.type
    named = entry.type.value if hasattr(entry.type.value, "__qualname__") else type(entry.type.value)
    return f"{named.__module__}:{named.__qualname__}"


class Callbacks:
    """Delivers a run's events to the preset's callbacks, and to MLflow and W&B `trackers`.

    An event stays queued until its callback returns, so a resumed run delivers it again after a failure.
    Trackers cannot fail or affect the run, so they get each event at once, without the queue.
    """

    _run: Run  # set by `start`

    def __init__(self, settings: tuple[CallbackSettings, ...], trackers: Sequence[Any] = ()) -> None:
        self._named: dict[str, Any] = {}
        self._trackers = trackers
        self._started: list[str] | None = None  # the callbacks whose `on_start` was called
        self._is_delivering_signals = False
        self._queue: deque[tuple[str, str, Any]] = deque()
        # Whether the hook that is being called may have had side effects. If such a hook fails, a resume
        # would call it again and repeat them.
        self.has_acted = False
        for entry in settings:
            name = _name_of(entry)
            name = name if name not in self._named else f"{name} {len(self._named) + 1}"
            try:
                found = imports.resolve(entry.type)
                self._named[name] = found(**as_arguments(entry.kwargs)) if isinstance(found, type) else found
            except Exception as error:
                raise PresetError(f"callbacks: making {name} failed with {one_line(error)}") from error
        self._hooks = {name: _hooks_of(callback) for name, callback in self._named.items()}

    def start(self, run: Run) -> None:
        self._run, self._started = run, []
        for tracker in self._trackers:
            tracker.on_start(run)
        for name in self._having("on_start"):
            self._started.append(name)
            # `on_start` runs again at each resume, so it must not advance the global random generators.
            with globals_kept():
                self._call(name, "on_start")

    def end(self, summary: Summary) -> None:
        """Calls the `on_end` hooks. An error in one is only a warning, since the run is already saved."""
        if self._started is None:
            return
        try:
            for name in self._having("on_end"):
                if name in self._started or "on_start" not in self._hooks[name]:
                    try:
                        self._call(name, "on_end", copy.deepcopy(summary))
                    except (UserCodeError, Stuck) as error:
                        log.warning("%s", error)
        finally:
            for tracker in self._trackers:
                tracker.on_end(self._run, summary)

    def post(self, event: str, subjects: Iterable[Episode] | Iterable[Evaluation]) -> None:
        if (names := self._having(event)) or self._trackers:
            for subject in subjects:
                self._queue.extend((name, event, subject) for name in names)
                for tracker in self._trackers:
                    getattr(tracker, event)(self._run, subject)

    def post_signals(self, step: int, values: Mapping[str, float]) -> None:
        # If an `on_signals` hook itself logs a value, do not pass that value to the `on_signals` hooks. Doing
        # so would cause an endless loop.
        names = [] if self._is_delivering_signals else self._having("on_signals")
        if values and (names or self._trackers):
            signals = _Signals(step, {name: float(value) for name, value in values.items()})
            self._queue.extend((name, "on_signals", signals) for name in names)
            for tracker in self._trackers:
                tracker.on_signals(self._run, step, signals.values)

    def _having(self, hook: str) -> list[str]:
        return [name for name, hooks in self._hooks.items() if hook in hooks]

    def deliver(self) -> None:
        while self._queue:
            name, event, subject = self._queue[0]
            if event in self._hooks.get(name, ()):
                self.has_acted = hasattr(self._named[name], "get_state")
                self._is_delivering_signals = event == "on_signals"
                if self._is_delivering_signals:
                    self._call(name, event, subject.step, dict(subject.values))
                else:
                    self._call(name, event, subject)
            self._queue.popleft()
        self.has_acted = self._is_delivering_signals = False

    @watched
    def _call(self, name: str, event: str, *arguments: Any) -> None:
        random_states = random.getstate(), np.random.get_state()
        try:
            self._hooks[name][event](self._run, *arguments)
        except BaseException as error:
            # Rewind the global random generators. A resumed run calls this hook again, and the hook must then
            # draw the same random numbers.
            random.setstate(random_states[0])
            np.random.set_state(random_states[1])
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
        """Restores the queue and the callbacks. Returns the names of callbacks whose state was not saved."""
        self._queue.extend(
            (name, event, _SUBJECTS[event](**fields)) for name, event, fields in state["queue"]
        )
        for name, callback in self._named.items():
            if name in state["own"]:
                try:
                    callback.set_state(state["own"][name])
                except Exception as error:
                    raise failure(f"{name}.set_state", error) from error
        return [name for name in state["lost"] if name in self._named]
