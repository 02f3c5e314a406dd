"""How far runs have come: live bars on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import itertools
import logging
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from coachlite.runs.results import Evaluation, Summary

log = logging.getLogger(__name__)

LINE_SECONDS = 5.0
_SPEED_WINDOW = 40  # refreshes


class Standing(NamedTuple):
    done: int
    total: int
    description: str


News = Standing | Evaluation | Summary
_listeners: list[Callable[[News], None]] = []


def listen(listener: Callable[[News], None]) -> None:
    """For a process that trains on another's behalf: it hears each standing, evaluation and save."""
    _listeners.append(listener)


def announce(news: News) -> None:
    for listener in _listeners:
        listener(news)


class Display:
    """Shows nothing unless the `coachlite` logger is at INFO, as it is under the command line."""

    def __init__(self) -> None:
        self._last_line = time.monotonic()
        self._bars = _live_bars() if sys.stderr.isatty() and log.isEnabledFor(logging.INFO) else None

    def show(self, standings: list[Standing]) -> None:
        if self._bars:
            with contextlib.suppress(OSError):  # a closed terminal must not end a run
                self._draw(self._bars, standings)
        elif (now := time.monotonic()) - self._last_line >= LINE_SECONDS:
            self._last_line = now
            log.info("%s", "\n".join(standing.description for standing in standings))

    @staticmethod
    def _draw(bars: Any, standings: list[Standing]) -> None:
        for task, standing in itertools.zip_longest(bars.task_ids, standings):
            if standing is None:
                bars.remove_task(task)
            else:
                task = bars.add_task("") if task is None else task
                bars.update(
                    task, completed=standing.done, total=standing.total, description=standing.description
                )
        bars.refresh()

    def close(self) -> None:
        if self._bars:
            with contextlib.suppress(OSError):
                self._bars.stop()


class Progress:
    """Of one run."""

    def __init__(self, step: int, total_steps: int, deadline: float | None = None) -> None:
        """With a `deadline`, it may be the time that ends the run."""
        self.total_steps, self.deadline = total_steps, deadline
        self.recent_returns: deque[float] = deque(maxlen=20)
        self._marks = deque([(time.monotonic(), step)], maxlen=_SPEED_WINDOW)
        self._display = Display()

    def refresh(self, step: int, evaluation_steps: int | None = None) -> None:
        """`evaluation_steps` are those of an evaluation that is under way."""
        self._marks.append((time.monotonic(), step))
        speed, total = self._speed(), self.total_steps
        if self.deadline is not None and speed:
            total = min(total, step + round(speed * max(self.deadline - time.monotonic(), 0)))
        about = "about " * (total < self.total_steps)
        doing = (
            self._describe(speed, total - step)
            if evaluation_steps is None
            else f"evaluating: {evaluation_steps:,} steps played"
        )
        standing = Standing(step, total, f"step {step:,} of {about}{total:,}, {doing}")
        self._display.show([standing])
        announce(standing)

    def evaluated(self, evaluation: Evaluation) -> None:
        log.info("Evaluation: %s", evaluation)
        announce(evaluation)

    def _speed(self) -> float:
        (then, earlier_step), (now, step) = self._marks[0], self._marks[-1]
        return (step - earlier_step) / max(now - then, 1e-9)

    def _describe(self, speed: float, steps_left: int) -> str:
        parts = [f"{speed:,.0f} steps/s"]
        if speed:
            parts.append(f"{datetime.timedelta(seconds=round(max(0, steps_left) / speed))} left")
        if self.recent_returns:
            parts.append(f"recent return {statistics.fmean(self.recent_returns):.2f}")
        return ", ".join(parts)

    def close(self) -> None:
        self._display.close()


def _live_bars() -> Any:
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    console.width -= 3  # or the terminal's ^C wraps, and a stale bar stays behind
    bars = rich.progress.Progress(
        rich.progress.BarColumn(bar_width=None),
        rich.progress.TextColumn("{task.description}"),
        console=console,
        auto_refresh=False,
        transient=True,
        expand=True,
        redirect_stdout=sys.stdout is sys.stderr,
    )
    bars.start()
    return bars
