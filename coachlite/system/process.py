"""Sets up the standard streams, memory allocator and TensorFlow import in coachlite's own processes."""

import atexit
import codecs
import contextlib
import ctypes
import gc
import importlib
import io
import json
import logging
import os
import platform
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from coachlite.errors import PresetError

# Roughly when the command started, since this module is imported before the slow imports.
STARTED = time.monotonic()

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
# Keras imports these packages if they are installed, for features that training does not use.
_UNUSED_BY_TRAINING = {"matplotlib", "scipy", "cv2", "pandas"}
_YOUNG_OBJECTS = 100_000
_is_own_process = False  # False in a user's program that calls the Python API


_RESPELL = "coachlite.respell"
_IN_ASCII = {"±": "+/-", "µ": "u", "…": "..."}


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, instead of returning it to the operating system.

    Otherwise every training update would page-fault on the same buffers again.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_TOP_PAD, 16 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def return_freed_memory() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def wake_without_preempting() -> None:
    """Keeps this worker from preempting the trainer when an action wakes the worker up.

    At that moment, the trainer is still sending actions to the other workers.
    """
    # Only Linux has these calls, and a sandbox may refuse them.
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def prepare_for_libraries(*, verbose: bool) -> None:
    """Sets environment variables and tunes the allocator. Call it before importing NumPy or TensorFlow."""
    global _is_own_process
    _is_own_process = True
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        # This exit handler runs last. It hides the false leak reports of extensions such as ale-py.
        atexit.register(_hide_stderr)
    # Unless this variable is set, TensorFlow prints a notice about oneDNN at any log level. It is set even
    # with `verbose`, because oneDNN rounds sums differently, and `verbose` must not change the results.
    os.environ.setdefault(_ONEDNN, "0")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # NumPy multiplies only small matrices when choosing actions, so one thread is enough. Idle BLAS threads
    # would busy-wait on the cores that TensorFlow needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_YOUNG_OBJECTS)
    keep_freed_memory()


def load_tensorflow(*, for_convolutions: bool) -> None:
    """Imports TensorFlow and Keras, with shortcuts for speed unless this is a user's own program."""
    refuse_other_backend()
    is_first = _is_own_process and "tensorflow" not in sys.modules
    with _lean_import(for_convolutions) if is_first else _without_side_effects():
        importlib.import_module("tensorflow")
        importlib.import_module("keras")


def refuse_other_backend() -> None:
    keras = sys.modules.get("keras")
    backend = keras.backend.backend() if keras else os.environ.get("KERAS_BACKEND") or _configured_backend()
    if backend != "tensorflow":
        raise PresetError(
            f"Keras's backend is {backend}, but coachlite's agents need tensorflow. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported, or use the command line."
        )


def _configured_backend() -> str:
    """Reads the Keras backend from `keras.json`, without importing Keras.

    If that backend is not installed, importing Keras fails with an obscure error.
    """
    with contextlib.suppress(OSError, ValueError, KeyError):
        file = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
        return json.loads(file.read_bytes())["backend"]
    return "tensorflow"


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """Restores the environment variables and global random state that importing TensorFlow changes."""
    from coachlite.system.seeds import globals_kept  # imported late, since this module must load before NumPy

    before = dict(os.environ)
    try:
        with globals_kept():
            yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


@contextlib.contextmanager
def _lean_import(for_convolutions: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if for_convolutions and platform.machine() == "x86_64":
            # oneDNN makes convolutions nearly twice as fast. It prints a notice at any log level, so standard
            # error is hidden during the import.
            undo.callback(os.environ.update, {_ONEDNN: os.environ.get(_ONEDNN, "0")})
            os.environ[_ONEDNN] = "1"
            if not logging.getLogger("coachlite").isEnabledFor(logging.DEBUG):
                undo.enter_context(_stderr_hidden())
        for name in _UNUSED_BY_TRAINING - sys.modules.keys():
            sys.modules[name] = None  # type: ignore[assignment]  # makes importing it fail
            undo.callback(sys.modules.pop, name)
        # The import creates a million long-lived objects, which the garbage collector need not scan.
        gc.disable()
        undo.callback(gc.enable)
        undo.callback(gc.freeze)
        yield


def _hide_stderr() -> None:
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)


@contextlib.contextmanager
def _stderr_hidden() -> Iterator[None]:
    with os.fdopen(os.dup(2), "w") as real:
        _hide_stderr()
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)


def _respell(error: UnicodeError) -> tuple[bytes, int]:
    """A codec error handler that writes an ASCII substitute for a character that the encoding lacks.

    An undecodable byte from a file name is written unchanged.
    """
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "backslashreplace"
    return _IN_ASCII.get(character, character).encode("ascii", errors), error.start + 1


codecs.register_error(_RESPELL, _respell)


def for_stdout(text: str) -> str:
    """Returns `text` with the characters that standard output cannot encode replaced with ASCII."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, _RESPELL).decode(encoding, "surrogateescape")


class _PipeSafeFile(io.FileIO):
    """A standard stream that discards output once its reader has closed the pipe or the terminal."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.is_unread, self._is_terminal = False, self.isatty()
        self._name, self._has_failed = "standard error" if descriptor == 2 else "standard output", False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if isinstance(error, BrokenPipeError) or self._is_terminal:
                self.is_unread = True
            # Raise only once, since Python flushes again at exit and would print a traceback.
            elif not self._has_failed:
                self._has_failed, error.filename = True, self._name
                raise
            return len(data)


def _pipe_safe(stream: TextIO) -> TextIO:
    """Returns a new stream to the same file, which discards output instead of raising on a closed pipe.

    Closing the new stream does not close the file.
    """
    buffer = io.BufferedWriter(_PipeSafeFile(stream.fileno()))
    return io.TextIOWrapper(buffer, stream.encoding, _RESPELL, line_buffering=True)


@contextlib.contextmanager
def reserve_stdout() -> Iterator[TextIO]:
    """Yields the real standard output, and redirects everything else printed there to standard error.

    That includes output from C code and from child processes.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as reserved, _pipe_safe(reserved) as out:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        yield out


def has_lost_reader(stream: Any) -> bool:
    return getattr(getattr(getattr(stream, "buffer", None), "raw", None), "is_unread", False)


def outlast_readers() -> None:
    """Makes standard output and error survive a closed pipe.

    A stream that the shell closed with `>&-` is replaced with the null device.
    """
    sys.stdout, sys.stderr = (
        _pipe_safe(stream) if stream else Path(os.devnull).open("w", errors=_RESPELL)  # noqa: SIM115
        for stream in (sys.stdout, sys.stderr)
    )
