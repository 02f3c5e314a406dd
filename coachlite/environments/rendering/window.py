"""The window that shows an environment, and the mapping from key presses to actions."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from coachlite.environments.rendering.camera import Screen, enlarged, prepare_to_draw
from coachlite.environments.spaces.actions import Actions
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError, import_extra


class WindowClosed(KeyboardInterrupt):
    """Escape was pressed, or the window was closed."""


def connect_to_display() -> Any:
    """Returns pygame, ready to open a window."""
    prepare_to_draw()
    pygame = import_extra("pygame", extra="video", purpose="A window")
    try:
        pygame.display.init()
        if pygame.display.get_driver() != "offscreen":  # SDL's fallback when there is no display
            return pygame
    except pygame.error:
        pass
    raise PresetError("There is no display to open a window on. A video needs none: see evaluate --video.")


class Window(Screen):
    """A pygame window. It sleeps so that play runs in real time, unless `steps_per_second` is 0."""

    def __init__(self, title: str, steps_per_second: float) -> None:
        super().__init__(steps_per_second)
        self._pygame = connect_to_display()
        self._pygame.display.set_caption(f"coachlite: {title}")
        self._due = 0.0
        self._image: Any = None
        self._held: set[int] = set()
        self._pressed: set[int] = set()

    def show(self, image: np.ndarray) -> None:
        pygame, image = self._pygame, enlarged(image)
        size = image.shape[1::-1]
        if self._image is None:
            pygame.display.set_mode(size, pygame.RESIZABLE)
        self._image = pygame.image.frombytes(image.tobytes(), size, "RGB")
        self._draw()
        if self.fps:
            now = time.monotonic()
            self._due = max(self._due + 1 / self.fps, now)
            time.sleep(self._due - now)
        self._listen()

    def take_keys(self) -> set[int]:
        """Returns the keys that are held down, or were pressed at any time since the last call."""
        keys, self._pressed = self._held | self._pressed, set()
        return keys

    def wait_for_keys(self) -> set[int]:
        while not self._pressed:
            time.sleep(0.02)
            self._listen()
        return self.take_keys()

    def _draw(self) -> None:
        surface = self._pygame.display.get_surface()
        place = self._image.get_rect().fit(surface.get_rect())
        surface.fill("black")
        surface.blit(self._pygame.transform.scale(self._image, place.size), place)
        self._pygame.display.flip()

    def _listen(self) -> None:
        pygame = self._pygame
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                raise WindowClosed
            if event.type == pygame.KEYDOWN:
                self._held.add(event.key)
                self._pressed.add(event.key)
            elif event.type == pygame.KEYUP:
                self._held.discard(event.key)
            elif event.type == pygame.WINDOWEXPOSED:
                self._draw()

    def close(self) -> None:
        self._pygame.display.quit()


# Keyboard layouts for games, in pygame's key codes.
SPACE = ord(" ")
ARROWS = {"RIGHT": 0x4000004F, "LEFT": 0x40000050, "DOWN": 0x40000051, "UP": 0x40000052}
LETTERS = {"RIGHT": ord("d"), "LEFT": ord("a"), "DOWN": ord("s"), "UP": ord("w")}


def key_map(
    buttons_of_actions: Iterable[list[str]], *layouts: Mapping[str, int]
) -> dict[tuple[int, ...], int]:
    """Returns {key combination: action}.

    Each layout maps button names to key codes. An action gets one combination from each layout that has keys
    for all of the action's buttons.
    """
    return {
        tuple(sorted(layout[button] for button in buttons)): action
        for action, buttons in enumerate(buttons_of_actions)
        for layout in layouts
        if all(button in layout for button in buttons)
    }


# Gymnasium's MountainCar still uses pygame 1's codes for the arrow keys.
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
        """Returns the pygame codes of `keys`. As in Gymnasium, each character of a string is one key."""
        try:
            return frozenset(map(self._code, keys if isinstance(keys, tuple | str) else [keys]))
        except (TypeError, ValueError):
            raise PresetError(f"key_to_action has {keys!r}, which pygame does not know as keys.") from None

    def _code(self, key: Any) -> int:
        if isinstance(key, str):
            return ord(key.lower()) if len(key) == 1 else self._key.key_code(key)
        return _OLD_CODES.get(int(key), int(key))

    def action_for(self, pressed: set[int], mask: np.ndarray | None) -> Any:
        """Returns the allowed action whose key combination is held down, or None.

        If several combinations are held down, the one with the most keys wins.
        """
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
        is_one_choice = self._actions.kind == "discrete" and not self._actions.has_parts
        name = self._descriptions.get(int(action)) if is_one_choice else None
        return f"action {action}" if name in (None, str(action)) else str(name)
