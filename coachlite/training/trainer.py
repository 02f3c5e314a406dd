"""The training loop: collect, learn, log, evaluate and save. It knows no algorithm."""

import contextlib
import math
import signal
import time
from typing import Any

from coachlite.environments.global_random import changed_streams, get_global_random, set_global_random
from coachlite.runs.stopwatch import Stopwatch
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.system.signals import StopRequest
from coachlite.training.actor import Actor, BaseActor
from coachlite.training.algorithm import Algorithm
from coachlite.training.budget import budget_of
from coachlite.training.evaluations import Evaluations
from coachlite.training.games.actor import GameActor
from coachlite.training.games.updates import TeamSources, TeamUpdaters
from coachlite.training.offline import DatasetSource
from coachlite.training.reporter import Every, Reporter
from coachlite.training.sources import online_source
from coachlite.training.updater import Updater


def _updater_of(agent: Algorithm, actor: BaseActor | None) -> Updater | TeamUpdaters:
    if isinstance(actor, GameActor):
        return TeamUpdaters(TeamSources(agent))
    return Updater(agent, online_source(agent, actor.environments) if actor else DatasetSource(agent))


class Trainer:
    """`saved` is the training part of the checkpoint to go on from, if there is one."""

    def __init__(
        self,
        agent: Algorithm,
        reporter: Reporter,
        request: StopRequest,
        saved: dict[str, Any] | None,
        cleanup: contextlib.ExitStack,
        save_again_at: float = math.inf,
    ) -> None:
        parameters = agent.tuning_parameters
        self.agent, self.reporter, self.request = agent, reporter, request
        self.schedule = schedule = parameters.schedule
        cleanup.enter_context(globals_seeded(derive_seed(parameters.seed, "training")))
        self.actor: BaseActor | None = None
        if not agent.learns_offline:
            self.actor = (GameActor if parameters.teams else Actor)(agent, reporter.restarts)
            cleanup.callback(self.actor.close)
        self.updater = _updater_of(agent, self.actor)
        self.source: Any = self.updater.source
        self.total_steps = math.ceil(schedule.last_step / self.source.period) * self.source.period
        self.logs, self.saves = Every(schedule.log_every), Every(schedule.checkpoint_every)
        self.budget = budget_of(parameters, reporter.started_at, self.source.period)
        self.evaluations = Evaluations(agent, reporter, request, self.source, cleanup, self.budget)
        self.is_amid_learning = False  # a state that must never be saved
        self.saved_step = agent.step if saved else None  # of the checkpoint that this state follows from
        if saved:
            self._resume(saved)
        else:
            self.source.begin()
        self.saves.next = min(self.saves.next, save_again_at)
        deadline = self.budget.deadline if self.budget else None
        stepping: Any = self.actor.collector if self.actor else self.source
        cleanup.enter_context(reporter.opened(self.total_steps, stepping.set_attribute, saved, deadline))
        if parameters.stopwatch:
            self._time_with(parameters.stopwatch)
        request.deadline = time.monotonic() + (schedule.max_seconds or math.inf)

    def train(self) -> str:
        """Runs up to the closing evaluation and save, and returns why it stopped.

        What is due follows from the counters alone, so a resumed run takes up whatever was left undone.
        """
        while self.actor and self.actor.skip_ahead(heating_up=self.agent.step < self.source.heatup_steps):
            if self.budget:
                self.budget.note_skipped()
            if reason := self.stop_reason():
                return reason
        while True:
            step, is_save_overdue = self.agent.step, False
            # Several environments may step past several periods at once, or past the run's end.
            while self.source.period_start + self.source.period <= min(step, self.total_steps):
                self.learn()
                if self.budget and self.budget.is_spent() and self.source.period_start < self.total_steps:
                    return "budget_seconds"
                is_save_overdue = bool(self.budget and self.budget.is_save_overdue())
            if step >= self.total_steps:
                return "total_steps"
            if step >= self.logs.next:
                self.log()
            if step >= self.evaluations.cadence.next:
                self.evaluations.if_affordable()
            if reason := self.stop_reason():
                return reason
            if step >= self.saves.next or is_save_overdue:
                self.save()
            self.collect()

    def collect(self) -> None:
        agent = self.agent
        if self.actor is None:  # a step is an update, and many go at once
            due = min(self.total_steps, self.logs.next, self.saves.next, self.evaluations.cadence.next)
            agent.step = self.source.advance(until=int(due))
            return
        transitions, episodes = self.actor.step(heating_up=agent.step < self.source.heatup_steps)
        if transitions:
            self.source.add(transitions)
        if self.budget:
            self.budget.note_step(episodes)
        if episodes:
            self.reporter.episodes(episodes)

    def learn(self) -> None:
        self.is_amid_learning = True
        self.updater.end_period()
        self.is_amid_learning = False

    def log(self) -> None:
        acting = self.actor.signals() | self.source.evidence_signals() if self.actor else {}
        self.reporter.recorder.signals(self.agent.step, self.updater.signals() | acting)
        self.logs.done_at(self.agent.step)  # before a callback can fail
        self.reporter.deliver_events()

    def stop_reason(self) -> str | None:
        now = time.monotonic()
        self.reporter.refresh(now)
        if self.request.signal_number:
            return signal.Signals(self.request.signal_number).name
        # A run that has gone back would end with less than it had.
        is_late = now >= self.request.deadline and not self.reporter.folder.checkpoints.has_gone_back
        return self.reporter.stop_reason() or ("max_seconds" if is_late else None)

    def finish(self) -> None:
        """The closing signals and evaluation."""
        if self.logs.last != self.agent.step:
            self.log()
        self.reporter.warn_of_unseen_info()
        if isinstance(self.updater, TeamUpdaters):
            self.updater.warn_of_idle_teams()
        self.evaluations.at_end(make_way=self.actor.release if self.actor else None)
        if self.actor:
            self.actor.warn_of_unmet_steps(self.reporter.summary.last_evaluation)

    def save(self) -> None:
        """A checkpoint's names are those of its first format."""
        self.saves.done_at(self.agent.step)
        training = {
            "practice": self.updater.get_state() | (self.actor.get_state() if self.actor else {}),
            "loop": {
                "period_start": self.source.period_start,
                "logged_at": self.logs.last,
                "evaluated_at": self.evaluations.cadence.last,
                "saved_at": self.saves.last,
            },
            "budget_seconds": self.schedule.budget_seconds,
            "amid_step": bool(self.actor and self.actor.environments.is_amid_step),
            "seed_check": self.evaluations.evaluator.seed_check.get_state(),
            **self.evaluations.get_state(),
        }
        lacking = None
        if self.actor and self.actor.environments.lacks_own_state:
            lacking = "the environment's own state"
        elif self.evaluations.evaluator.could_not_get_state:
            lacking = "the state of the evaluation's environment"
        self.reporter.save(training, updates=self.updater.updates, lacking=lacking, follows=self.saved_step)
        self.saved_step = self.agent.step
        if self.budget:
            self.budget.note_saved()

    def _resume(self, saved: dict[str, Any]) -> None:
        loop, learning = saved["loop"], saved["practice"]
        self.source.period_start = loop["period_start"]
        self.logs.done_at(loop["logged_at"])
        self.saves.done_at(loop["saved_at"])
        self.evaluations.cadence.done_at(loop["evaluated_at"])
        self.evaluations.set_state(saved)
        if saved["seed_check"]:
            self.evaluations.evaluator.seed_check.set_state(saved["seed_check"])
        self.updater.set_state(learning)
        streams = get_global_random()
        if self.actor and (why := self.actor.set_state(learning)):
            self.reporter.admit_inexact(why)
        # A step that failed may have drawn. If the environment seeds a stream, replaying left it right.
        replayed = changed_streams(streams, get_global_random()) if saved["amid_step"] else {}
        self.reporter.set_state(saved)
        set_global_random(saved["global_random"] | replayed)  # last, since restoring draws from them

    def _time_with(self, stopwatch: Stopwatch) -> None:
        if self.actor:
            stopwatch.watch("environment", self.actor.environments, "observe", "step")
            stopwatch.watch("acting", self.actor, "choose")
        stopwatch.watch("sampling", self.updater, "end_period")
        self.updater.time_with(stopwatch)
        stopwatch.watch("evaluating", self.evaluations, "evaluate")
        stopwatch.watch("saving", self, "save")
        stopwatch.watch("saving", self.reporter, "save_best")
        stopwatch.switch("other")
