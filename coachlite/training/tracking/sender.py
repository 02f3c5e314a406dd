"""The subprocess that sends a run to MLflow or W&B.

It reads JSON lines from a `Tracker` on its standard input: the run's details, its metrics, and its summary.
"""

import contextlib
import importlib
import json
import os
import re
import signal
import sys
import tempfile
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TextIO

from coachlite.system.process import reserve_stdout
from coachlite.system.signals import STOP_SIGNALS
from coachlite.training.shareable import write_uploads

# The pause between uploads. It doubles after each failure, up to the longest pause.
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 300.0
_POINTS_AT_ONCE = 100
# This process exits within `_ORPHAN_SECONDS` if the trainer is killed, and within `_ENDING_SECONDS` of
# receiving the run's summary.
_ORPHAN_SECONDS, _ENDING_SECONDS = 20, 300


class Sender:
    """Uploads metrics in batches. It retries failed uploads, so no metric is lost if a server is down."""

    def __init__(self, library: str, patience: float, replies: TextIO) -> None:
        self._library, self._patience, self._replies = library, patience, replies
        self._start = json.loads(sys.stdin.readline())
        self._points: deque[dict[str, Any]] = deque()
        self._summary: dict[str, Any] = {"status": "interrupted"}  # reported if the trainer is killed
        self._ended, self._calls = threading.Event(), ThreadPoolExecutor(1)
        self._run: Any = None
        self._is_open = self._has_complained = False
        threading.Thread(target=self._read_lines, daemon=True).start()

    def _read_lines(self) -> None:
        for message in (json.loads(line) for line in sys.stdin if line.endswith("\n")):
            if "summary" in message:
                self._summary = message["summary"]
                signal.alarm(_ENDING_SECONDS)
                break
            self._points.append(message)
        else:
            signal.alarm(_ORPHAN_SECONDS)
        self._ended.set()

    def run(self) -> None:
        pause, is_last = 0.0, False
        while not is_last:
            is_last = self._ended.wait(pause)
            longer = min(2 * (pause or _PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            pause = _PAUSE_SECONDS if self._succeeds(self._catch_up) else longer
        if self._is_open:
            self._succeeds(self._finish)

    def _catch_up(self) -> None:
        # This call does not go through `_timed`, since importing the library and creating its local database
        # are normally slow.
        if self._run is None:
            self._run = importlib.import_module(f"{__package__}.to_{self._library}").TrackedRun(self._start)
        if not self._is_open:
            self._reply("info", self._timed(self._run.open))
            self._is_open = True
        while count := min(len(self._points), _POINTS_AT_ONCE):
            self._timed(self._run.log, [self._points[index] for index in range(count)])
            for _ in range(count):
                self._points.popleft()

    def _finish(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            files: dict[str, Path] = {}
            try:
                files = write_uploads(Path(self._start["run_dir"]), Path(folder), self._start["disclose"])
            finally:
                # Mark the run as ended in MLflow or W&B, even if its files could not be prepared.
                self._run.finish(self._summary, files)

    def _succeeds(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            traceback.print_exc()  # the user sees this only with --verbose
            self._complain(f"failed with {type(error).__name__}: {error}")
            return False
        return True

    def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function, and warns if it is slow. Exits if it still hangs when the run has ended."""
        call = self._calls.submit(function, *arguments)
        if not wait([call], self._patience).done:
            self._complain(f"has had no answer for {self._patience:.0f} s")
            while not wait([call], 0.1).done:
                if self._ended.is_set():
                    os._exit(1)
        return call.result()

    def _complain(self, text: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._reply("warning", text)

    def _reply(self, kind: str, text: str) -> None:
        without_login = re.sub(r"(?<=://)\S+@|\?\S+", "", " ".join(text.split()))  # strips logins from URLs
        with contextlib.suppress(BrokenPipeError):
            os.write(self._replies.fileno(), f"{kind} {without_login[:500]}\n".encode(errors="replace"))


if __name__ == "__main__":
    # Ignore stop signals. A job scheduler sends them to every process, and this one must stay alive to upload
    # the summary.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with reserve_stdout() as replies:
        Sender(sys.argv[1], float(sys.argv[2]), replies).run()
