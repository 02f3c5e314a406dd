"""Where a run's time goes."""

import time
from typing import Any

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


class Stopwatch:
    """Each moment counts towards one part: that of the innermost watched call under way."""

    def __init__(self, started: float) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self._part, self._since = "start-up", started

    def switch(self, part: str) -> str:
        """Returns the part that was running."""
        now, previous = time.monotonic(), self._part
        self.seconds[previous] += now - self._since
        self._part, self._since = part, now
        return previous

    def watch(self, part: str, owner: Any, *methods: str) -> None:
        """Shadows the methods on this one object, so that a run without a stopwatch pays nothing."""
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
