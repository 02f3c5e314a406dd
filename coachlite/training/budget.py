"""Ending a run so that the whole command, closing evaluation included, takes `schedule.budget_seconds`."""

import math
import statistics
import time
from collections import deque

from coachlite.config.sections import ScheduleSettings, TuningParameters
from coachlite.runs.results import Episodes

_LEAVING_SECONDS = 1.3  # for the last save, for the diagnosis, and for the process to end
_ENDLESS_SHARE = 0.05  # of the time, for the closing evaluation where no episode has ever ended
_LONGEST_EPISODE = 1_000_000  # steps
_VERDICT_SHARE = 0.05  # of the time
_SAVING_SHARE, _MOST_UNSAVED_SECONDS = 0.2, 600.0


class Budget:
    def __init__(self, schedule: ScheduleSettings, deadline: float, period: int) -> None:
        self.schedule, self.deadline, self.period = schedule, deadline, period
        self._seconds = schedule.budget_seconds or 0.0
        self.verdict_seconds = _VERDICT_SHARE * self._seconds if schedule.verdict else 0.0
        self._lengths: deque[float] = deque(maxlen=20)
        self._step_seconds = 0.0  # of an evaluation
        self._has_evaluated = False
        self._period_began = self._saved_at = time.monotonic()

    def note_episodes(self, episodes: Episodes) -> None:
        self._lengths.extend(episodes.lengths.tolist())

    def note_collected(self) -> None:
        if not self._has_evaluated:
            self._step_seconds = (time.monotonic() - self._period_began) / self.period

    def note_evaluation(self, seconds: float, lengths: list[int]) -> None:
        self._step_seconds, self._has_evaluated = seconds / sum(lengths), True
        self._lengths.extend(lengths)
        self._period_began += seconds

    def note_saved(self) -> None:
        self._saved_at = time.monotonic()

    def is_save_overdue(self) -> bool:
        """Steps may be far slower than was planned, so that `checkpoint_every` would never be reached."""
        longest = min(_SAVING_SHARE * self._seconds, _MOST_UNSAVED_SECONDS)
        return bool(self.schedule.checkpoint_every) and time.monotonic() - self._saved_at > longest

    def is_spent(self) -> bool:
        """Asked after each collection period: whether another would leave too little time to close."""
        now = time.monotonic()
        period_seconds, self._period_began = now - self._period_began, now
        steps = statistics.fmean(self._lengths or [0]) * self.schedule.evaluation_episodes
        evaluating = steps * self._step_seconds if self._lengths else self._seconds_for_endless_episodes()
        return period_seconds / 2 + evaluating + self.verdict_seconds >= self.seconds_left()

    def seconds_left(self) -> float:
        """For training, evaluating and the verdict. It is negative once the run is late."""
        return self.deadline - _LEAVING_SECONDS - time.monotonic()

    def closing_step_limit(self) -> int | None:
        """`evaluation_step_limit`. If that is unset and no episode has ended, the steps that fit the time."""
        limit, episodes = self.schedule.evaluation_step_limit, self.schedule.evaluation_episodes
        if self._lengths or not self._step_seconds or limit != ScheduleSettings().evaluation_step_limit:
            return limit
        seconds = max(self.seconds_left() - self.verdict_seconds, _ENDLESS_SHARE * self._seconds)
        return min(math.ceil(seconds / self._step_seconds / episodes), limit or _LONGEST_EPISODE)

    def _seconds_for_endless_episodes(self) -> float:
        steps = (self.schedule.evaluation_step_limit or _LONGEST_EPISODE) * self.schedule.evaluation_episodes
        return min(steps * self._step_seconds, _ENDLESS_SHARE * self._seconds)


def budget_of(parameters: TuningParameters, seconds_spent_earlier: float, period: int) -> Budget | None:
    schedule = parameters.schedule
    if schedule.budget_seconds is None or schedule.stop_at_step:
        return None
    return Budget(schedule, parameters.started_at + schedule.budget_seconds - seconds_spent_earlier, period)
