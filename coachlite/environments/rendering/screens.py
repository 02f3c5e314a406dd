"""What images go to: the base of windows and videos."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

SMALLEST_SIDE = 400


class Screen(ABC):
    """Shows every step or, of a simulator that steps faster than `max_fps`, every second or third."""

    max_fps: ClassVar[float] = 60

    def __init__(self, steps_per_second: float) -> None:
        self._stride = max(math.ceil(steps_per_second / self.max_fps), 1)
        self.fps = steps_per_second / self._stride
        self._steps = -1

    def wants_step(self) -> bool:
        """Asked once a step, before the image is drawn."""
        self._steps += 1
        return self._steps % self._stride == 0

    @abstractmethod
    def show(self, image: np.ndarray) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


def enlarged(image: np.ndarray) -> np.ndarray:
    """A small image with each pixel repeated, which stays sharp where a player would blur it."""
    times = math.ceil(SMALLEST_SIDE / max(image.shape[:2]))
    return image.repeat(times, 0).repeat(times, 1) if times > 1 else image
