"""Makes a coachlite process exit even if the user's code has left threads or processes running.

Python would wait for such threads, and for child processes made by `multiprocessing`. Other child processes
would keep the command's output pipe open, so whatever reads the pipe would wait too. This module is not used
when a user's own program calls the Python API.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType

import psutil

GRACE_SECONDS = 5.0  # the time that threads and processes get to end by themselves
_IDLE_SECONDS = 1.0  # a shorter wait, used if all the remaining threads are blocked
_EXIT_HANDLER_SECONDS = 30.0
_TERMINATING_SECONDS = 1.0
# These helper processes of `multiprocessing` and joblib exit by themselves after their parent does.
_HELPERS = ("resource_tracker", "multiprocessing.forkserver")


@contextlib.contextmanager
def exiting_afterwards() -> Iterator[None]:
    """Forces the process to exit soon after the block, so the block must contain all the process's work."""
    ending = _Exit()
    atexit.register(ending.end_children)  # registered first, so that it runs after the user's exit handlers
    try:
        yield
    except SystemExit as request:
        ending.status = request.code if isinstance(request.code, int) else int(request.code is not None)
        raise
    except BaseException:
        ending.status = 1
        raise
    finally:
        ending.begin()


class _Exit:
    def __init__(self) -> None:
        self.status = 0
        # Child processes that already exist are left alone, such as `tee` in `coachlite ... > >(tee log)`.
        self._inherited = _children()
        self._deadline = 0.0
        self._ending_children = threading.Lock()

    def begin(self) -> None:
        """Starts two threads that force the exit, unless the interpreter shuts down in time."""
        self._deadline = time.monotonic() + GRACE_SECONDS
        self._stderr = os.dup(2)  # duplicated, since an exit handler redirects standard error
        timer = threading.Timer(GRACE_SECONDS + _EXIT_HANDLER_SECONDS, self._give_up)
        timer.daemon = True
        timer.start()
        threading.Thread(target=self._end_leftovers, daemon=True).start()

    def end_children(self) -> None:
        with self._ending_children:
            if not _still_running(_children() - self._inherited, self._deadline - time.monotonic()):
                return
            # List the children again, since they may have started more processes.
            children = _still_running(_children() - self._inherited, 0)
            for child in children:
                with contextlib.suppress(psutil.Error):
                    self._warn(
                        f"The process {child.pid} ({' '.join(child.cmdline()):.80}) was left running, and is "
                        "ended now. End it in the environment's close(). To have it outlast the command, "
                        "start it with start_new_session=True."
                    )
                    child.terminate()
            for child in _still_running(children, _TERMINATING_SECONDS):
                with contextlib.suppress(psutil.Error):
                    child.kill()

    def _wait_while_threads_work(self) -> None:
        busy_at = time.monotonic()
        while time.monotonic() < min(self._deadline, busy_at + _IDLE_SECONDS):
            time.sleep(0.05)
            threads, frames = _leftover_threads(), sys._current_frames()
            if not (threads and all(_waits_without_timeout(frames.get(each.ident or 0)) for each in threads)):
                busy_at = time.monotonic()

    def _end_leftovers(self) -> None:
        self._wait_while_threads_work()
        threads, frames = _leftover_threads(), sys._current_frames()
        # Warn once for all threads with the same stack, since every copy of the environment may leave a
        # thread.
        names_at = defaultdict(list)
        for thread in threads:
            names_at[_stack(frames.get(thread.ident or 0))].append(thread.name)
        for stack, (name, *others) in names_at.items():
            more = f", like {len(others)} more at the same place" if others else ""
            self._warn(
                f"The thread {name!r} was left running{more}, and the command ends without it. Stop it in "
                "the environment's close(), or start it with daemon=True."
                + (stack and f" It is at:\n{stack}")
            )
        self.end_children()  # a thread, or `multiprocessing`'s exit handler, may be waiting for a child
        for thread in threads:
            thread.join(_TERMINATING_SECONDS / len(threads))
        if any(thread.is_alive() for thread in threads):
            # Run the exit handlers now, since Python would run them only after the threads had ended.
            atexit._run_exitfuncs()
            self._exit()

    def _give_up(self) -> None:
        self._warn(f"An exit handler has not returned for {_EXIT_HANDLER_SECONDS:.0f} s, and is abandoned.")
        self._exit()

    def _exit(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(self.status)

    def _warn(self, message: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._stderr, f"Warning: {message}\n".encode(errors="replace"))


def _leftover_threads() -> list[threading.Thread]:
    return [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]


def _waits_without_timeout(frame: FrameType | None) -> bool:
    """Returns whether the frame is waiting with no timeout, as in `Event.wait()` and `Queue.get()`."""
    if frame is None or frame.f_code is not threading.Condition.wait.__code__:
        return False
    return frame.f_locals["timeout"] is None


def _children() -> set[psutil.Process]:
    """Returns this process's descendants, except those in another process group, which may keep running."""
    children = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            is_helper = any(helper in " ".join(child.cmdline()) for helper in _HELPERS)
            if os.getpgid(child.pid) == os.getpgrp() and not is_helper:
                children.add(child)
    return children


def _still_running(processes: set[psutil.Process], seconds: float) -> set[psutil.Process]:
    """Waits up to `seconds` for the processes to end, and returns those that have not.

    It does not reap them, since other code may need their exit status.
    """
    deadline = time.monotonic() + seconds
    while (processes := set(filter(_is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return processes


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _stack(frame: FrameType | None) -> str:
    """Formats the frame's three innermost calls, without those in `threading` and `queue`."""
    calls = traceback.extract_stack(frame) if frame else []
    own = [call for call in calls if not call.filename.endswith(("threading.py", "queue.py"))]
    return "".join(traceback.format_list(own[-3:])).rstrip()
