"""Runs a user's hand-written policy, called a rule, on the environment's raw observations."""

import contextlib
import copy
import inspect
import logging
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from coachlite.environments.layers import accepts
from coachlite.environments.runner import failure
from coachlite.environments.spaces import nesting
from coachlite.environments.spaces.description import Spaces
from coachlite.errors import PresetError, UserCodeError

log = logging.getLogger(__name__)


class Rule:
    """Wraps a user's rule: a function, or a class or object with `act` and `reset`.

    `title` names the rule in error messages.
    """

    def __init__(self, title: str, source: Any, spaces: Spaces) -> None:
        self.title, self._source, self.spaces = title, source, spaces
        self._has_warned = False
        self.clipped_actions = 0
        if isinstance(source, type) and not accepts(source):
            raise PresetError(f"{title} is a class, so it must need no arguments to be made.")
        with self._blamed():
            self._actors = [source() if isinstance(source, type) else source]
        act, self._wanted = _act_of(self._actors[0]), set[str]()
        with contextlib.suppress(TypeError, ValueError):  # compiled code may have no signature
            self._wanted = inspect.signature(act).parameters.keys() & {"action_mask", "rng"}
        if not accepts(act, None, **dict.fromkeys(self._wanted)):
            raise PresetError(
                f"{title} must be a function of the observation, and optionally of action_mask and rng, "
                "or a class with such a method `act` and with `reset`."
            )

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise failure(self.title, error) from error

    def begin(self, count: int) -> None:
        """Starts `count` parallel episodes, each with a separate instance of the rule."""
        is_class = isinstance(self._source, type)
        with self._blamed():
            if is_class and not hasattr(self._actors[0], "reset"):
                self._actors = []  # make new instances, so that no episode inherits the previous one's state
            while len(self._actors) < count:
                self._actors.append(self._source() if is_class else copy.deepcopy(self._source))
            for actor in self._actors[:count]:
                if hasattr(actor, "reset"):
                    actor.reset()

    def act(
        self,
        episode: int,
        observation: Any,
        encoded: np.ndarray,
        mask: np.ndarray | None,
        rng: np.random.Generator,
    ) -> Any:
        """Returns the rule's action in the space's shape and dtype, with continuous values clipped."""
        actions, arguments = self.spaces.actions, dict[str, Any]()
        if "rng" in self._wanted:
            arguments["rng"] = rng
        if "action_mask" in self._wanted:
            arguments["action_mask"] = self.spaces.decode_mask(encoded, mask)
        with self._blamed():
            given = _act_of(self._actors[episode])(copy.deepcopy(observation), **arguments)
        if (action := actions.conformed(given)) is None:
            action = self._clipped(given)
        if mask is not None and not self._has_warned and not actions.allows(action, mask):
            self._has_warned = True
            log.warning(
                "%s took action %s, which the mask forbids. To receive the mask, give the rule an argument "
                "action_mask.",
                self.title,
                given if actions.has_parts else action,
            )
        return action

    def _clipped(self, given: Any) -> np.ndarray:
        """Clips the Box parts of an action that is outside the space. Raises if clipping does not fix it."""
        actions = self.spaces.actions
        structure, parts = actions.description.get("structure"), []
        try:
            for (path, leaf), part in zip(actions.leaves, _parts_of(structure, given), strict=True):
                parts.append(_within_bounds(leaf, part, f"action{nesting.subscripts(path)}"))
        except ValueError as error:
            shown = repr(given) if len(repr(given)) <= 80 else "an action"
            raise UserCodeError(
                f"{self.title} gave {shown}, which is outside the action space: {actions}. Its {error}."
            ) from None
        if not self.clipped_actions:
            log.warning("%s gave an action that is out of bounds. Such actions are clipped.", self.title)
        self.clipped_actions += 1
        return actions.conformed(nesting.assembled(structure, iter(parts)))


def _parts_of(structure: Any, given: Any) -> list[Any]:
    try:
        return nesting.taken_apart(structure, given)
    except ValueError as error:
        raise ValueError(f"structure differs: {error}") from None


def _within_bounds(leaf: Any, given: Any, name: str) -> Any:
    """Clips one part of an action, or raises a `ValueError` that names the entry at fault."""
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError):
        values = None
    if values is None or given is None:
        raise ValueError(f"{name} is {reprlib.repr(given)}")
    shape = tuple(leaf.description["shape"])
    if values.squeeze().shape != tuple(length for length in shape if length != 1):
        raise ValueError(f"{name} has shape {values.shape}, where the space has {shape}")
    values = values.reshape(shape)
    clipped = np.where(np.isfinite(values), np.clip(values, leaf.low, leaf.high), values)
    values = clipped if leaf.continuous else values
    if leaf.conformed(values) is not None:
        return values
    is_wrong = ~(np.abs(values) < 3e38) | (values != clipped)
    if np.dtype(leaf.description["dtype"]).kind != "f":
        is_wrong |= values != np.rint(values)
    index = np.unravel_index(np.argmax(is_wrong), shape)
    entry = name + nesting.subscripts([int(each) for each in index])
    raise ValueError(f"{entry} is {values[index]:g}")


def _act_of(actor: Any) -> Any:
    return getattr(actor, "act", actor)
