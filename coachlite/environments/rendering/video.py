"""Video files. Each is written under a hidden name, and takes its own only once it can be played."""

import contextlib
import io
import logging
from abc import abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.environments.rendering.camera import Screen, enlarged
from coachlite.errors import RunError, import_extra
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
    """H.264, which browsers play too."""

    def __init__(self, path: Path, steps_per_second: float) -> None:
        self._av = import_extra("av", extra="video", purpose="An .mp4 video")
        super().__init__(path, steps_per_second)
        # Opened by name, since Ctrl-C would be lost in a call from FFmpeg to a Python file.
        self._container = self._draft.enter_context(self._av.open(self._file.name, "w", format="mp4"))
        rate = Fraction(self.fps).limit_denominator(1000)
        self._stream = self._container.add_stream("h264", rate, {"preset": "veryfast"}, pix_fmt="yuv420p")

    def _add(self, image: np.ndarray) -> None:
        if not self.frames:  # the format needs even sides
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
        while len(encoded := self._encode(images)) > self.BYTES:  # too large, as with a moving camera
            images = images[: int(0.95 * len(images) * self.BYTES / len(encoded))]
        self._file.write(encoded)
        if len(images) < self.frames or self._is_full:
            log.info("The GIF holds the first %.0f s of play. An .mp4 holds all.", len(images) / self.fps)

    def _encode(self, images: list[Any]) -> bytes:
        milliseconds = round(100 / self.fps) * 10  # GIF counts in hundredths of a second
        file = io.BytesIO()
        images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0)
        return file.getvalue()


VIDEO_TYPES: dict[str, type[Video]] = {".mp4": Mp4, ".gif": Gif}
