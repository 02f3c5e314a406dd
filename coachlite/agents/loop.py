"""The training loop. It knows when things happen, and nothing of how."""

import math
from typing import Any, Protocol

from coachlite.config.sections import ScheduleSettings


class Work(Protocol):
    @property
    def step(self) -> int: ...

    def collect(self, *, heating_up: bool) -> None: ...

    def end_period(self, *, learn: bool) -> None: ...

    def log(self) -> None: ...

    def evaluate(self) -> None: ...

    def save(self) -> None: ...

    def stop_reason(self) -> str | None: ...


class Every:
    """Due whenever the step has passed a multiple of `steps` since it was last done. With 0, never."""

    def __init__(self, steps: int | None) -> None:
        self.steps = steps
        self.done_at(0)

    def done_at(self, step: int) -> None:
        self.last = step
        self.next = (step // self.steps + 1) * self.steps if self.steps else math.inf


class Loop:
    def __init__(self, work: Work, schedule: ScheduleSettings, *, period: int, heatup_steps: int) -> None:
        self.work = work
        self.period = period
        self.heatup_steps = heatup_steps
        self.total_steps = math.ceil(schedule.total_steps / period) * period
        self.period_start = 0
        self.logs = Every(schedule.log_every)
        self.evaluations = Every(schedule.evaluate_every if schedule.evaluation_episodes else 0)
        self.saves = Every(schedule.checkpoint_every)

    def run(self) -> str:
        """Runs up to the closing evaluation and save, and returns why it stopped.

        What is due follows from the counters alone, so a resumed run takes up whatever was left undone.
        """
        work = self.work
        while True:
            step = work.step
            # Several environments may step past several periods at once, or past the run's end.
            while self.period_start + self.period <= min(step, self.total_steps):
                self.period_start += self.period
                work.end_period(learn=self.period_start > self.heatup_steps)
            if step >= self.total_steps:
                return "total_steps"
            if step >= self.logs.next:
                work.log()
                self.logs.done_at(step)
            if step >= self.evaluations.next:
                work.evaluate()
                self.evaluations.done_at(step)
            if reason := work.stop_reason():
                return reason
            if step >= self.saves.next:
                self.saves.done_at(step)
                work.save()
            work.collect(heating_up=step < self.heatup_steps)

    @property
    def next_due(self) -> int:
        """The step that `collect` must not pass, if it is free to take several."""
        return int(min(self.total_steps, *(every.next for every in self._cadences().values())))

    def _cadences(self) -> dict[str, Every]:
        return {"logged_at": self.logs, "evaluated_at": self.evaluations, "saved_at": self.saves}

    def get_state(self) -> dict[str, Any]:
        return {"period_start": self.period_start} | {
            name: every.last for name, every in self._cadences().items()
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.period_start = state["period_start"]
        for name, every in self._cadences().items():
            every.done_at(state[name])
