"""A window, and the keys that are pressed in it."""

import time
from typing import Any

import numpy as np

from coachlite.environments.rendering.camera import prepare_to_draw
from coachlite.environments.rendering.screens import Screen, enlarged
from coachlite.errors import PresetError, import_extra


class WindowClosed(KeyboardInterrupt):
    """Escape was pressed, or the window was closed."""


def connect_to_display() -> Any:
    """pygame, ready to open a window."""
    prepare_to_draw()
    pygame = import_extra("pygame", extra="video", purpose="A window")
    try:
        pygame.display.init()
        if pygame.display.get_driver() != "offscreen":  # which SDL falls back on
            return pygame
    except pygame.error:
        pass
    raise PresetError("There is no display to open a window on. A video needs none: see evaluate --video.")


class Window(Screen):
    """Keeps the simulator's own pace. With 0 steps a second, it keeps none."""

    def __init__(self, title: str, steps_per_second: float) -> None:
        super().__init__(steps_per_second)
        self._pygame = connect_to_display()
        self._pygame.display.set_caption(f"coachlite: {title}")
        self._due = 0.0
        self._image: Any = None
        self._held: set[int] = set()
        self._struck: set[int] = set()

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
        """Those that are held, and those that were struck since the last call, however briefly."""
        keys, self._struck = self._held | self._struck, set()
        return keys

    def wait_for_keys(self) -> set[int]:
        while not self._struck:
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
                self._struck.add(event.key)
            elif event.type == pygame.KEYUP:
                self._held.discard(event.key)
            elif event.type == pygame.WINDOWEXPOSED:
                self._draw()

    def close(self) -> None:
        self._pygame.display.quit()
