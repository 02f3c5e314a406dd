"""How far a run has come: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import logging
import statistics
import sys
import time
from collections import deque
from typing import Any

log = logging.getLogger(__name__)

LINE_SECONDS = 5.0
_SPEED_WINDOW = 40  # refreshes


class Progress:
    """Shows nothing unless the `coachlite` logger is at INFO, as it is under the command line."""

    def __init__(self, step: int, total_steps: int) -> None:
        self.total_steps = total_steps
        self.recent_returns: deque[float] = deque(maxlen=20)
        self._last_line = time.monotonic()
        self._marks = deque([(self._last_line, step)], maxlen=_SPEED_WINDOW)
        self._bar = (
            _live_bar(step, total_steps) if sys.stderr.isatty() and log.isEnabledFor(logging.INFO) else None
        )

    def refresh(self, step: int) -> None:
        now = time.monotonic()
        self._marks.append((now, step))
        if self._bar:
            with contextlib.suppress(OSError):  # a closed terminal must not end a run
                self._bar.update(
                    self._bar.task_ids[0], completed=step, description=self._describe(), refresh=True
                )
        elif now - self._last_line >= LINE_SECONDS:
            self._last_line = now
            log.info("%s", self._describe())

    def _describe(self) -> str:
        (then, earlier_step), (now, step) = self._marks[0], self._marks[-1]
        speed = (step - earlier_step) / max(now - then, 1e-9)
        parts = [f"step {step:,} of {self.total_steps:,}", f"{speed:,.0f} steps/s"]
        if speed:
            parts.append(f"{datetime.timedelta(seconds=round(max(0, self.total_steps - step) / speed))} left")
        if self.recent_returns:
            parts.append(f"recent return {statistics.fmean(self.recent_returns):.2f}")
        return ", ".join(parts)

    def close(self) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()


def _live_bar(step: int, total_steps: int) -> Any:
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    console.width -= 3  # or the terminal's ^C wraps, and a stale bar stays behind
    bar = rich.progress.Progress(
        rich.progress.BarColumn(bar_width=None),
        rich.progress.TextColumn("{task.description}"),
        console=console,
        auto_refresh=False,
        transient=True,
        expand=True,
        redirect_stdout=sys.stdout is sys.stderr,
    )
    bar.add_task("starting", completed=step, total=total_steps)
    bar.start()
    return bar
