"""Showing an environment in a window and recording video of it, in training and in evaluation."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from coachlite.environments.rendering.camera import Display, Screen, render_frame, steps_per_second
from coachlite.environments.rendering.video import VIDEO_TYPES, Mp4, Video
from coachlite.environments.rendering.window import Window, WindowClosed
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.wrapper import EnvironmentWrapper
from coachlite.errors import PresetError, RunError, one_line

log = logging.getLogger(__name__)


def window_on(env: EnvironmentWrapper, fps: float | None = None) -> Window:
    settings = env.env_settings
    return Window(settings.level or settings.type, steps_per_second(env) if fps is None else fps)


class Viewing:
    """An observer that feeds named screens. A screen that fails is dropped, with a warning."""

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
        log.warning("Going on without %s. %s", " or ".join(f"a {name}" for name in names), reason)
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
    """Starts at the first episode that has a number. The episodes that a resume replays have none."""

    def __init__(self, display: Display, seed: int) -> None:
        super().__init__(display)
        self._seed = seed

    def see(self, runner: Runner, action: Any, outcome: Outcome) -> None:
        if action is None and runner.episode_number is not None:
            self._close("video")  # it is still open if a restart cut the last episode short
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
    """The video is what the user asked for, so the evaluation fails if the video does."""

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
