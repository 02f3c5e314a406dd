"""Getting images from an environment without affecting it, and the base class of windows and videos."""

import contextlib
import ctypes.util
import math
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np

from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.environments.wrappers.filtered import FilteredEnvironment
from coachlite.errors import PresetError, one_line
from coachlite.system.seeds import get_global_random, set_global_random

DEFAULT_FPS = 30.0


class Display(NamedTuple):
    """How the environment is shown."""

    window: bool = False
    video: Path | None = None  # the file in which an evaluation is recorded
    video_every: int = 0  # training episodes between videos, or 0 for none
    video_folder: str = ""  # the folder for training's videos, relative to `run_dir`
    run_dir: Path | None = None


def prepare_to_draw() -> None:
    """Sets defaults for the environment variables that SDL and MuJoCo read when they start."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # otherwise SDL swallows SIGTERM
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
    if "MUJOCO_GL" not in os.environ and (backend := _opengl_without_display()):
        os.environ["MUJOCO_GL"] = backend


def _opengl_without_display() -> str | None:
    if (in_use := os.environ.get("PYOPENGL_PLATFORM")) in ("egl", "osmesa"):  # PyOpenGL cannot switch later
        return in_use
    if not Path("/dev/nvidiactl").exists() and ctypes.util.find_library("OSMesa"):
        return "osmesa"
    return "egl" if ctypes.util.find_library("EGL") else None


def steps_per_second(env: EnvironmentWrapper) -> float:
    settings = env.env_settings
    fps = (getattr(_renderer(env), "metadata", None) or {}).get("render_fps") or DEFAULT_FPS
    # The other environment types already allow for `frame_skip` in their `render_fps`.
    return fps / settings.frame_skip if settings.type == "Gym" else fps


def render_frame(env: EnvironmentWrapper) -> np.ndarray:
    """Returns an RGB uint8 image: from `render()` if that gives one, and otherwise from the observation."""
    renderer, drawn = _renderer(env), None
    if hasattr(renderer, "render"):
        with _opengl_explained(), _randomness_kept(renderer), contextlib.suppress(NotImplementedError):
            drawn = renderer.render()
    unfiltered = env.simulator.observation if isinstance(env, FilteredEnvironment) else None
    for source in (drawn, unfiltered, env.observation):
        for candidate in source.values() if isinstance(source, dict) else [source]:
            if (image := _as_image(candidate)) is not None:
                return image
    raise PresetError(
        "The environment gives no image. Give it a render() that returns bytes (uint8) "
        "as [height, width, 3]; Gymnasium calls that render_mode rgb_array."
    )


def _renderer(env: Any) -> Any:
    """Returns `env` if it has a `render` method, and otherwise the Gymnasium environment inside it."""
    return env if hasattr(type(env), "render") else getattr(env, "env", env)


@contextlib.contextmanager
def _opengl_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not re.search("OpenGL|EGL|OSMesa|gladLoadGL", repr(error)):
            raise
        raise PresetError(
            "The simulator cannot draw. With no display it needs OSMesa (apt install libosmesa6) or EGL, "
            f"and MUJOCO_GL unset or naming that one. It failed with {one_line(error)}"
        ) from error


@contextlib.contextmanager
def _randomness_kept(renderer: Any) -> Iterator[None]:
    """Restores the random generators afterwards, so that rendering cannot change the episodes."""
    simulator = renderer.unwrapped if isinstance(renderer, gymnasium.Env) else renderer
    generator = getattr(getattr(simulator, "np_random", None), "bit_generator", None)
    own_state, global_state = generator and generator.state, get_global_random()
    try:
        yield
    finally:
        set_global_random(global_state)
        if generator:
            generator.state = own_state


def _as_image(array: Any) -> np.ndarray | None:
    """Converts a grey, RGB or RGBA array, or the newest of stacked frames, to RGB. Returns None otherwise."""
    if not (isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.size):
        return None
    if array.ndim == 4 or (array.ndim == 3 and array.shape[-1] > 4):
        array = array[-1]
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3:
        return None
    return np.ascontiguousarray(array[..., :3] if array.shape[-1] >= 3 else array[..., [0, 0, 0]])


SMALLEST_SIDE = 400


class Screen(ABC):
    """A window or a video. It draws only some steps if there are more than `max_fps` in a second."""

    max_fps: ClassVar[float] = 60

    def __init__(self, steps_per_second: float) -> None:
        self._stride = max(math.ceil(steps_per_second / self.max_fps), 1)
        self.fps = steps_per_second / self._stride
        self._steps = -1

    def wants_step(self) -> bool:
        """Returns whether to draw this step. Call it once for each step."""
        self._steps += 1
        return self._steps % self._stride == 0

    @abstractmethod
    def show(self, image: np.ndarray) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


def enlarged(image: np.ndarray) -> np.ndarray:
    """Enlarges a small image by repeating pixels, since a video player's scaling would blur it."""
    times = math.ceil(SMALLEST_SIDE / max(image.shape[:2]))
    return image.repeat(times, 0).repeat(times, 1) if times > 1 else image
