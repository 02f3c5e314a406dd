"""Ending a run so that the whole command, closing evaluation included, takes `schedule.budget_seconds`."""

import statistics
import time
from collections import deque

from coachlite.config.sections import ScheduleSettings, TuningParameters
from coachlite.runs.results import Episodes

_LEAVING_SECONDS = 1.3  # for the last save, for the diagnosis, and for the process to end


class Budget:
    def __init__(self, schedule: ScheduleSettings, deadline: float, period: int) -> None:
        self.schedule, self.deadline, self.period = schedule, deadline, period
        self._lengths: deque[float] = deque(maxlen=20)
        self._step_seconds = 0.0  # of an evaluation
        self._has_evaluated = False
        self._period_began = time.monotonic()

    def note_episodes(self, episodes: Episodes) -> None:
        self._lengths.extend(episodes.lengths.tolist())

    def note_collected(self) -> None:
        if not self._has_evaluated:
            self._step_seconds = (time.monotonic() - self._period_began) / self.period

    def note_evaluation(self, seconds: float, lengths: list[int]) -> None:
        self._step_seconds, self._has_evaluated = seconds / sum(lengths), True
        self._lengths.extend(lengths)
        self._period_began += seconds

    def is_spent(self) -> bool:
        """Asked after each collection period: whether another would leave too little time to close."""
        now = time.monotonic()
        period_seconds, self._period_began = now - self._period_began, now
        steps = statistics.fmean(self._lengths or [0]) * self.schedule.evaluation_episodes
        return now + period_seconds / 2 + steps * self._step_seconds + _LEAVING_SECONDS >= self.deadline


def budget_of(parameters: TuningParameters, seconds_spent_earlier: float, period: int) -> Budget | None:
    schedule = parameters.schedule
    if schedule.budget_seconds is None or schedule.stop_at_step:
        return None
    return Budget(schedule, parameters.started_at + schedule.budget_seconds - seconds_spent_earlier, period)
