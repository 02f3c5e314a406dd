"""What the loop has done for it in a run that learns from a dataset alone."""

import contextlib
import dataclasses
import logging
from typing import TYPE_CHECKING

from coachlite.training.dataset_source import Rehearsal
from coachlite.training.evaluator import Evaluator
from coachlite.training.held_out import judge
from coachlite.training.trainer import RunWork

if TYPE_CHECKING:
    from coachlite.agents.offline.family import OfflineAgent

log = logging.getLogger(__name__)


class OfflineWork(RunWork):
    """An evaluation judges the held-out episodes and, if there is an `env`, plays in it."""

    agent: "OfflineAgent"

    def open_practice(self, cleanup: contextlib.ExitStack) -> Rehearsal:
        self.rehearsal = Rehearsal(self.agent)
        return self.rehearsal

    def open_evaluator(self) -> Evaluator:
        return Evaluator(self.agent, beside_training=False, abandon=lambda: self.request.signal_number)

    def collect(self, *, heating_up: bool) -> None:
        self.is_amid_learning = True
        self.rehearsal.learn(until=self.loop.next_due)
        self.is_amid_learning = False

    def evaluate_last(self) -> None:
        if self.loop.evaluations.last != self.step:
            self.evaluate()

    def evaluate(self) -> None:
        last = self.summary.last_held_out
        is_judged = last and last.step == self.step  # before the episodes in `env` were interrupted
        if not is_judged:
            self._judge()
        if self.parameters.env:
            super().evaluate()
        self.loop.evaluations.done_at(self.step)

    def _judge(self) -> None:
        held_out = self.summary.last_held_out = judge(self.agent, self.rehearsal)
        if held_out:
            log.info("Held out: %s", held_out)
            named = {f"held_out/{name}": value for name, value in held_out.signals.items()}
            self.recorder.signals(self.step, named)
        if not self.parameters.env and self._is_best_yet():
            self.save_best({"held_out": dataclasses.asdict(held_out)} if held_out else {})
            self.summary.best_held_out = held_out

    def _is_best_yet(self) -> bool:
        """No figure here ranks policies that are meant to outdo the log, so of those the newest is best."""
        last, best = self.summary.last_held_out, self.summary.best_held_out
        if not (self.agent.imitates and last and best):
            return True
        return last.signals["action_error"] <= best.signals["action_error"]
