"""From the keys that a person presses to an environment's actions."""

from typing import Any

import numpy as np

from coachlite.environments.rendering.window import connect_to_display
from coachlite.environments.simulators.keys import ARROWS
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError

# Gymnasium's MountainCar still names the arrows by the codes of pygame 1.
_OLD_CODES = {273: ARROWS["UP"], 274: ARROWS["DOWN"], 275: ARROWS["RIGHT"], 276: ARROWS["LEFT"]}


class Keyboard:
    def __init__(self, env: EnvironmentWrapper) -> None:
        self._key = connect_to_display().key
        self._actions: Any = Actions.of(env.action_space)
        self._descriptions = env.actions_description
        self._bindings = {self._codes(keys): action for keys, action in env.key_to_action.items()}
        self._idle_action = self._bindings.pop(frozenset(), env.default_action)
        if not self._bindings:
            raise PresetError(
                f"No keys are known for this environment's {self._actions.kind} actions. Give it "
                "get_keys_to_action() or key_to_action, with a mapping such as {('left',): action}."
            )

    def _codes(self, keys: Any) -> frozenset[int]:
        """As in Gymnasium, a string stands for its characters."""
        try:
            return frozenset(map(self._code, keys if isinstance(keys, tuple | str) else [keys]))
        except (TypeError, ValueError):
            raise PresetError(f"key_to_action has {keys!r}, which pygame does not know as keys.") from None

    def _code(self, key: Any) -> int:
        if isinstance(key, str):
            return ord(key.lower()) if len(key) == 1 else self._key.key_code(key)
        return _OLD_CODES.get(int(key), int(key))

    def action_for(self, pressed: set[int], mask: np.ndarray | None) -> Any:
        """That of the most keys among those pressed, if the mask allows it; otherwise None."""
        fitting = [
            keys for keys, action in self._bindings.items() if keys <= pressed and self._allows(mask, action)
        ]
        return self._bindings[max(fitting, key=len)] if fitting else None

    def idle(self, mask: np.ndarray | None) -> Any:
        if mask is None or self._allows(mask, self._idle_action):
            return self._idle_action
        first = np.zeros(np.size(self._actions.low), int).squeeze()
        return self._actions.decode(self._actions.nearest_allowed(first, mask[None])[0])

    def _allows(self, mask: np.ndarray | None, action: Any) -> bool:
        return mask is None or self._actions.allows(action, mask)

    def legend(self, *, with_idle: bool) -> str:
        keys_by_action: dict[str, list[str]] = {}
        for keys, action in self._bindings.items():
            together = "+".join(self._key.name(key) or str(key) for key in sorted(keys))
            keys_by_action.setdefault(self._describe(action), []).append(together)
        if with_idle:
            keys_by_action.setdefault(self._describe(self._idle_action), []).append("no key")
        rows = [(", ".join(keys), action) for action, keys in keys_by_action.items()] + [("escape", "quit")]
        width = max(len(keys) for keys, _ in rows)
        return "\n".join(["Keys:", *(f"  {keys:{width}}  {action}" for keys, action in rows)])

    def _describe(self, action: Any) -> str:
        name = (
            self._descriptions.get(int(action))
            if self._actions.kind == "discrete" and not self._actions.has_parts
            else None
        )
        return f"action {action}" if name in (None, str(action)) else str(name)
