"""The training loop, which is the same for every algorithm: collect, learn, log, evaluate and save."""

import math
import signal
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from coachlite.config.sections import ScheduleSettings
from coachlite.environments.wrapper import RunPhase
from coachlite.system.seeds import changed_streams, get_global_random, set_global_random
from coachlite.system.signals import StopRequest
from coachlite.training.actor import Actor, by_team
from coachlite.training.budget import Budget
from coachlite.training.reporter import Every, Reporter

if TYPE_CHECKING:  # these import TensorFlow, which the loop does not need
    from coachlite.training.evaluations import Evaluations
    from coachlite.training.learner import Learner


class Trainer:
    """Runs the training loop, with one learner for each team. A single agent counts as one team.

    The learners are called once every `period` steps. In offline training, `actor` is None and each step is
    one gradient update.
    """

    def __init__(
        self,
        learners: Mapping[str, "Learner"],
        actor: Actor | None,
        evaluations: "Evaluations",
        reporter: Reporter,
        request: StopRequest,
        schedule: ScheduleSettings,
        budget: Budget | None,
        *,
        period: int,
        heatup_steps: int,
    ) -> None:
        self.learners: Mapping[str, Any] = learners
        self.actor, self.evaluations, self.reporter = actor, evaluations, reporter
        self.request, self.schedule, self.budget = request, schedule, budget
        self.agent = reporter.agent  # `agent.step` is the run's step counter
        self.period, self.period_start, self.heatup_steps = period, 0, heatup_steps
        self.total_steps = math.ceil(schedule.last_step / period) * period
        self.logs, self.saves = Every(schedule.log_every), Every(schedule.checkpoint_every)
        self.saved_step: int | None = None  # the step of the last checkpoint that was saved or resumed
        # True while the learners are updating. No checkpoint may be saved then, as it would be inconsistent.
        self.is_amid_learning = False
        # The step at which the actor must next get fresh policies from the learners.
        self._policies_expire: float = 0

    @property
    def updates(self) -> int:
        return sum(learner.updates for learner in self.learners.values())

    @property
    def phase(self) -> RunPhase:
        return RunPhase.HEATUP if self.agent.step < self.heatup_steps else RunPhase.TRAIN

    def train(self) -> str:
        """Trains until there is a reason to stop, and returns that reason.

        Whether to learn, log, evaluate or save depends only on saved step counters. A resumed run therefore
        carries out whatever was still due when it stopped.
        """
        while True:
            step = self.agent.step
            # With many parallel environments, the step counter can jump by several `period`s at once, or past
            # the end of the run.
            while self.period_start + self.period <= min(step, self.total_steps):
                self.learn()
                if self.budget and self.budget.is_spent() and self.period_start < self.total_steps:
                    return "budget_seconds"
                if self.budget and self.budget.is_save_overdue():
                    self.saves.next = step
            if step >= self.total_steps:
                return "total_steps"
            if step >= self.logs.next:
                self.log()
            if step >= self.evaluations.cadence.next:
                self.evaluations.if_affordable()
            if reason := self.stop_reason():
                return reason
            if step >= self.saves.next:
                self.save()
            self.collect()

    def collect(self) -> None:
        """Steps all environments once, and gives each learner its team's transitions."""
        actor = self.actor
        if actor is None:  # offline: advance by as many updates as one compiled call can make
            due = min(self.total_steps, self.logs.next, self.saves.next, self.evaluations.cadence.next)
            self.agent.step = min(int(due), *(each.reach(self.agent.step) for each in self.learners.values()))
            return
        if self.agent.step >= self._policies_expire:
            phase = self.phase
            actor.use({team: learner.policy(phase) for team, learner in self.learners.items()}, phase)
            self._policies_expire = self.heatup_steps if phase is RunPhase.HEATUP else math.inf
        transitions, episodes = actor.step()
        self.agent.step = actor.collector.steps
        for team, rows in transitions:
            self.learners[team].add(rows)
        if self.budget:
            self.budget.note_step(episodes)
        if episodes:
            self.reporter.episodes(episodes)

    def learn(self) -> None:
        self.is_amid_learning = True
        start = self.period_start
        self.period_start = start + self.period if self.actor else self.agent.step
        for learner in self.learners.values():
            if learner.learn(start, self.period_start):
                self._policies_expire = 0
        self.is_amid_learning = False

    def log(self) -> None:
        signals = by_team({team: learner.update_signals() for team, learner in self.learners.items()})
        signals |= self.actor.signals() if self.actor else {}
        signals |= by_team({team: learner.data_signals() for team, learner in self.learners.items()})
        self.reporter.recorder.signals(self.agent.step, signals)
        # Mark the log as done before calling callbacks, so that a resume does not write the same rows again
        # if a callback fails.
        self.logs.done_at(self.agent.step)
        self.reporter.callbacks.deliver()

    def stop_reason(self) -> str | None:
        now = time.monotonic()
        self.reporter.refresh(now)
        if self.request.signal_number:
            return signal.Signals(self.request.signal_number).name
        # Ignore the deadline until a run resumed from an older checkpoint has caught up.
        is_late = now >= self.request.deadline and not self.reporter.folder.checkpoints.has_gone_back
        return self.reporter.stop_reason() or ("max_seconds" if is_late else None)

    def finish(self) -> None:
        """Logs the last signals, and runs the final evaluation."""
        if self.logs.last != self.agent.step:
            self.log()
        self.evaluations.at_end(close_training_copies=self.actor.release if self.actor else None)

    def save(self) -> None:
        self.saves.done_at(self.agent.step)
        environments = self.actor.collector.environments if self.actor else None
        training = {
            "learners": {team: learner.get_state() for team, learner in self.learners.items()},
            "actor": self.actor and self.actor.get_state(),
            "loop": {
                "period_start": self.period_start,
                "logged_at": self.logs.last,
                "evaluated_at": self.evaluations.cadence.last,
                "saved_at": self.saves.last,
            },
            "budget_seconds": self.schedule.budget_seconds,
            "amid_step": bool(environments and environments.is_amid_step),
            "follows": self.saved_step,
            **self.evaluations.get_state(),
        }
        lacks_state = environments and environments.lacks_own_state
        lacking = "the environment's own state" if lacks_state else self.evaluations.lacking
        self.reporter.save(training, updates=self.updates, lacking=lacking)
        self.saved_step = self.agent.step
        if self.budget:
            self.budget.note_saved()

    def resume(self, saved: dict[str, Any]) -> None:
        """Restores the training state of a checkpoint, whose weights the agents have already loaded."""
        loop = saved["loop"]
        self.period_start, self.saved_step = loop["period_start"], self.agent.step
        self.logs.done_at(loop["logged_at"])
        self.saves.done_at(loop["saved_at"])
        self.evaluations.cadence.done_at(loop["evaluated_at"])
        self.evaluations.set_state(saved)
        for team, learner in self.learners.items():
            learner.set_state(saved["learners"][team])
        streams = get_global_random()
        if self.actor and (why := self.actor.set_state(saved["actor"])):
            self.reporter.mark_inexact(why)
        # If the checkpoint was saved after an environment step failed, that step may have advanced the global
        # random generators before they were saved. Restoring the actor has just replayed the episode, which
        # gives the right state to any generator that the environment seeds. Prefer that state to the saved
        # one.
        replayed = changed_streams(streams, get_global_random()) if saved["amid_step"] else {}
        self.reporter.set_state(saved)
        # Restore the global generators last, since restoring the other state draws random numbers.
        set_global_random(saved["global_random"] | replayed)
