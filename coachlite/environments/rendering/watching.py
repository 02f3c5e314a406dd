"""Showing an environment in a window and recording video of it, in training and in evaluation."""

import contextlib
import io
import logging
from abc import abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np

from coachlite.environments.rendering.camera import Display, Screen, enlarged, render_frame, steps_per_second
from coachlite.environments.rendering.window import Window, WindowClosed
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError, RunError, import_extra, one_line
from coachlite.runs.files import atomically, writing_to

log = logging.getLogger(__name__)


class _Discarded(Exception):
    pass


class Video(Screen):
    def __init__(self, path: Path, steps_per_second: float) -> None:
        super().__init__(steps_per_second)
        self.path = path
        self.frames = 0
        self._draft = contextlib.ExitStack()
        with writing_to(path):
            self._file = self._draft.enter_context(atomically(path.absolute()))

    @abstractmethod
    def _add(self, image: np.ndarray) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write {self.path}: {error.strerror}.") from error

    def show(self, image: np.ndarray) -> None:
        with self._writing():
            self._add(enlarged(image))
        self.frames += 1

    def close(self) -> None:
        if not self.frames:
            return self.discard()
        with self._writing(), self._draft:
            self._finish()

    def discard(self) -> None:
        with contextlib.suppress(_Discarded, OSError), self._draft:
            raise _Discarded


class Mp4(Video):
    """An H.264 video, which browsers can play."""

    def __init__(self, path: Path, steps_per_second: float) -> None:
        self._av = import_extra("av", extra="video", purpose="An .mp4 video")
        super().__init__(path, steps_per_second)
        # Give FFmpeg the file's name. With a Python file object, a Ctrl-C during FFmpeg's calls to that
        # object would be lost.
        self._container = self._draft.enter_context(self._av.open(self._file.name, "w", format="mp4"))
        rate = Fraction(self.fps).limit_denominator(1000)
        self._stream = self._container.add_stream("h264", rate, {"preset": "veryfast"}, pix_fmt="yuv420p")

    def _add(self, image: np.ndarray) -> None:
        if not self.frames:  # yuv420p needs an even height and width
            self._stream.height, self._stream.width = (side + side % 2 for side in image.shape[:2])
        self._container.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(image, "rgb24")))

    def _finish(self) -> None:
        self._container.mux(self._stream.encode(None))


class Gif(Video):
    """A small, short video for a web page. Its frames are kept in memory until it is closed."""

    max_fps = 25
    SECONDS, BYTES, LONGEST_SIDE, COLOURS = 15, 3_000_000, 320, 64

    def __init__(self, path: Path, steps_per_second: float) -> None:
        self._pillow = import_extra("PIL.Image", extra="video", purpose="A .gif video")
        super().__init__(path, steps_per_second)
        self._images: list[Any] = []

    @property
    def _is_full(self) -> bool:
        return self.frames >= self.SECONDS * self.fps

    def wants_step(self) -> bool:
        return not self._is_full and super().wants_step()

    def _add(self, image: np.ndarray) -> None:
        small = self._pillow.fromarray(image)
        small.thumbnail((self.LONGEST_SIDE, self.LONGEST_SIDE), self._pillow.Resampling.BOX)
        self._images.append(small.resize(self._images[0].size) if self._images else small)

    def _finish(self) -> None:
        pillow = self._pillow
        # With one palette and no dithering, pixels that do not change are stored once.
        samples = self._images[:: max(len(self._images) // 16, 1)]
        palette = pillow.fromarray(np.vstack(samples)).quantize(self.COLOURS, pillow.Quantize.FASTOCTREE)
        images = [image.quantize(palette=palette, dither=pillow.Dither.NONE) for image in self._images]
        while len(encoded := self._encode(images)) > self.BYTES:  # a moving camera makes a GIF large
            images = images[: int(0.95 * len(images) * self.BYTES / len(encoded))]
        self._file.write(encoded)
        if len(images) < self.frames or self._is_full:
            log.info(
                "The GIF holds the first %.0f s of play. Use .mp4 for all of it.", len(images) / self.fps
            )

    def _encode(self, images: list[Any]) -> bytes:
        milliseconds = round(100 / self.fps) * 10  # GIF counts in hundredths of a second
        file = io.BytesIO()
        images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0)
        return file.getvalue()


VIDEO_TYPES: dict[str, type[Video]] = {".mp4": Mp4, ".gif": Gif}


def window_on(env: EnvironmentWrapper, fps: float | None = None) -> Window:
    settings = env.env_settings
    return Window(settings.level or settings.type, steps_per_second(env) if fps is None else fps)


class Viewing:
    """An observer that draws to a window, a video or both. If one fails, it is closed with a warning."""

    def __init__(self, display: Display) -> None:
        self.display = display
        self.screens: dict[str, Screen] = {}
        self._given_up: set[str] = set()

    def _open_window(self, env: EnvironmentWrapper) -> None:
        if self.display.window and "window" not in {*self.screens, *self._given_up}:
            with self._guarding("window"):
                self.screens["window"] = window_on(env)

    def _show(self, env: EnvironmentWrapper) -> None:
        if not (due := [name for name, screen in self.screens.items() if screen.wants_step()]):
            return
        with self._guarding(*due):
            image = render_frame(env)
            for name in due:
                with self._guarding(name):
                    self.screens[name].show(image)

    @contextlib.contextmanager
    def _guarding(self, *names: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._give_up(names, error)

    def _give_up(self, names: tuple[str, ...], error: Exception) -> None:
        reason = error if isinstance(error, PresetError | RunError) else one_line(error)
        log.warning("Continuing without %s. %s", " or ".join(f"a {name}" for name in names), reason)
        self._given_up.update(names)
        for name in self.screens.keys() & names:
            with contextlib.suppress(Exception):
                self.screens.pop(name).close()

    def _close(self, name: str) -> None:
        if name in self.screens:
            with self._guarding(name):
                self.screens.pop(name).close()

    def close(self) -> None:
        for name in list(self.screens):
            self._close(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()


class TrainingViewing(Viewing):
    """Shows training episodes, except those that are replayed to resume a run (they have no number)."""

    def __init__(self, display: Display, seed: int) -> None:
        super().__init__(display)
        self._seed = seed

    def see(self, runner: Runner, action: Any, outcome: Outcome) -> None:
        if action is None and runner.episode_number is not None:
            self._close("video")  # a video is still open if a restart cut the last episode short
            self._open_window(runner.env)
            self._open_video(runner.env, runner.episode_number)
        try:
            self._show(runner.env)
        except WindowClosed:
            self._given_up.add("window")
            self._close("window")
        if outcome.terminated or outcome.truncated:
            self._close("video")

    def _open_video(self, env: EnvironmentWrapper, number: int) -> None:
        display, every = self.display, self.display.video_every
        if not every or number % every or "video" in self._given_up:
            return
        assert display.run_dir
        with self._guarding("video"):
            folder = display.run_dir / Path(display.video_folder).expanduser()
            path = folder / f"seed-{self._seed}-episode-{number:06}.mp4"
            if path.exists():
                log.warning("Episodes that already have a video in %s are not recorded again.", folder)
            else:
                self.screens["video"] = Mp4(path, steps_per_second(env))


class EvaluationViewing(Viewing):
    """Shows an evaluation. A failure to record the video is an error, since the user asked for the video."""

    def __init__(self, env: EnvironmentWrapper, display: Display) -> None:
        super().__init__(display)
        if path := display.video:
            self.screens["video"] = VIDEO_TYPES[path.suffix.lower()](path, steps_per_second(env))
        self._open_window(env)

    def see(self, runner: Runner, action: Any, outcome: Outcome) -> None:
        self._show(runner.env)

    def _give_up(self, names: tuple[str, ...], error: Exception) -> None:
        if "video" in names:
            raise error
        super()._give_up(names, error)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and isinstance(video := self.screens.pop("video", None), Video):
            video.discard()
        self.close()
