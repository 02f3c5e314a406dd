"""Showing a run's progress, and measuring where its time goes.

Progress appears as live bars on a terminal, and as plain lines elsewhere.
"""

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
# The speed is averaged over this many of the latest progress updates.
_SPEED_WINDOW = 40

PARTS = {
    "start-up": "importing, checking the preset, building and restoring",
    "compiling": "with the first round of updates",
    "environment": "steps and resets, with their filters and checks",
    "acting": "the forward pass and exploration",
    "sampling": "storing transitions and drawing minibatches",
    "updates": "gradient steps",
    "evaluating": "whole evaluations",
    "saving": "checkpoints",
    "other": "the loop, the logs and callbacks",
}


class Standing(NamedTuple):
    done: int
    total: int
    description: str


News = Standing | Evaluation | Summary
_listeners: list[Callable[[News], None]] = []


def listen(listener: Callable[[News], None]) -> None:
    """Registers a function to call with each progress update, evaluation and summary.

    A worker process uses this to forward them to its parent.
    """
    _listeners.append(listener)


def announce(news: News) -> None:
    for listener in _listeners:
        listener(news)


class Display:
    """Draws progress if the `coachlite` logger has INFO enabled, as it does on the command line."""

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
    """The progress of one run, with its speed and the time left."""

    def __init__(self, step: int, total_steps: int, deadline: float | None = None) -> None:
        """With a `deadline`, the displayed total is capped at the step that the run can reach by then."""
        self.total_steps, self.deadline = total_steps, deadline
        self.recent_returns: deque[float] = deque(maxlen=20)
        self._marks = deque([(time.monotonic(), step)], maxlen=_SPEED_WINDOW)
        self._display = Display()

    def refresh(self, step: int, evaluation_steps: int | None = None) -> None:
        """Updates the display. During an evaluation, pass its step count so far as `evaluation_steps`."""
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
    # Leave room for the ^C that the terminal echoes. Otherwise the line would wrap and leave a stale bar.
    console.width -= 3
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


class Stopwatch:
    """Measures the time spent on each activity in `PARTS`. In nested calls, only the innermost one counts."""

    def __init__(self, started: float) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self._part, self._since = "start-up", started

    def switch(self, part: str) -> str:
        """Starts timing `part`, and returns the part that was being timed."""
        now, previous = time.monotonic(), self._part
        self.seconds[previous] += now - self._since
        self._part, self._since = part, now
        return previous

    def watch(self, part: str, owner: Any, *methods: str) -> None:
        """Counts the time spent in these methods of `owner` towards `part`.

        The methods are wrapped on this instance only, so other instances have no overhead.
        """
        for method in methods:
            setattr(owner, method, self._timed(part, getattr(owner, method)))

    def _timed(self, part: str, inner: Any) -> Any:
        def timed(*args: Any, **kwargs: Any) -> Any:
            outer = self.switch(part)
            try:
                return inner(*args, **kwargs)
            finally:
                self.switch(outer)

        return timed

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        return "\n".join(
            f"{part:<12}{seconds:8.2f} s {seconds / total:5.0%}  {PARTS[part]}"
            for part, seconds in self.seconds.items()
        )
