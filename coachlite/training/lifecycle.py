"""What `improve()` does: it locks the run folder, builds a trainer from the preset, and runs it."""

import contextlib
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from coachlite.config.agent import ReplayAgentSettings, collection_period, heatup_steps
from coachlite.config.sections import TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.opening import open_for_training
from coachlite.environments.vector.copies import Borrowed
from coachlite.errors import PresetError, RunError
from coachlite.memories.rollout import RecentSteps
from coachlite.runs.checkpoints import ONLY_TEAM, Checkpoints
from coachlite.runs.folder import RunFolder, explaining_missing_files
from coachlite.runs.progress import Stopwatch
from coachlite.runs.recorder import require_tensorboard
from coachlite.runs.results import Summary
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.system.signals import StopRequest
from coachlite.training.actor import Actor, Explorer, Seating
from coachlite.training.algorithm import Algorithm
from coachlite.training.attempt import Attempt, cannot_write
from coachlite.training.budget import Budget
from coachlite.training.callbacks import Callbacks
from coachlite.training.evaluations import Evaluations
from coachlite.training.game_seating import GameSeating, seat_buffer, warn_of_idle_teams
from coachlite.training.learner import Learner, ReplayLearner, RolloutLearner
from coachlite.training.long_episodes import Spread, SpreadCollector, planned_spread
from coachlite.training.offline import DatasetLearner
from coachlite.training.reporter import Reporter
from coachlite.training.restoring import advice_for_finished_run, restore
from coachlite.training.tracking.tracker import trackers_for
from coachlite.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_trainer(agent: Algorithm, members: Mapping[str, Algorithm]) -> Summary:
    """Trains a new run or resumes one, and returns its summary.

    `members` maps each learning team to its agent. Outside games, `agent` itself is the only member.
    """
    parameters = agent.tuning_parameters
    if parameters.evaluate:
        raise PresetError(
            "These tuning parameters are for evaluating. To train, load the preset with resume=True."
        )
    if parameters.visualization.tensorboard:
        require_tensorboard()
    request = StopRequest()
    trackers = trackers_for(parameters, request)
    callbacks = Callbacks(parameters.callbacks, trackers)
    folder = RunFolder(parameters.run_dir) if parameters.run_dir else RunFolder.new(parameters.name)
    with request.listening(), request.watching(), folder.locked(), explaining_missing_files(folder.path):
        if not (parameters.resume and folder.holds_run()):
            folder.require_vacant()
        # Remember the folder, so that a second call of `improve()` continues this run.
        agent.tuning_parameters = parameters.replace(run_dir=folder.path, resume=True)
        try:
            summary, saved, _ = start = restore(agent, members, folder)
            agent._trains_here = True
            if saved and (remedy := advice_for_finished_run(summary, saved, parameters.schedule)):
                log.info("%s is finished, at step %s. %s", folder.path, f"{agent.step:,}", remedy)
                _keep_verdict(summary, folder.read_summary())
                folder.write_summary(summary)
                return summary
            reporter = Reporter(agent, folder, summary, callbacks)
            training = _Training(agent.tuning_parameters, members, reporter, request)
            return Attempt(reporter, request, start, training.build, training.run).run()
        except OSError as error:
            raise RunError(cannot_write(folder, error)) from error
        finally:
            # The exit stack closes every tracker, even if a Ctrl-C interrupts the closing of one.
            with contextlib.ExitStack() as closing:
                for tracker in trackers:
                    closing.callback(tracker.close)


class _Training:
    """Builds a `Trainer` from the preset, and runs its training and final evaluation."""

    def __init__(
        self,
        parameters: TuningParameters,
        members: Mapping[str, Algorithm],
        reporter: Reporter,
        request: StopRequest,
    ) -> None:
        self.parameters, self.members, self.reporter, self.request = parameters, members, reporter, request
        self.agent, self.env, self.schedule = reporter.agent, parameters.env, parameters.schedule
        self.is_game = bool(parameters.teams)
        if self.agent.learns_offline:
            self.period, self.heatup_steps = 1, 0
        elif self.is_game:
            # In a game, agents act at irregular times, so any step may complete a team's batch. Call the
            # learners after every step.
            self.period, self.heatup_steps = self.env.num_envs, self.schedule.heatup_steps
        else:
            self.period = collection_period(parameters.agent, self.env.num_envs)
            self.heatup_steps = heatup_steps(parameters.agent, self.env.num_envs, self.schedule.heatup_steps)

    def build(self, saved: dict[str, Any] | None, cleanup: contextlib.ExitStack) -> Trainer:
        """Makes the trainer. `saved` is the training state of the checkpoint to resume, or None."""
        parameters, schedule, reporter, request = self.parameters, self.schedule, self.reporter, self.request
        cleanup.enter_context(globals_seeded(derive_seed(parameters.seed, "training")))
        actor = None if self.agent.learns_offline else self._actor(cleanup)
        learners = {team: self._learner(member, actor) for team, member in self.members.items()}
        offline: Any = None if actor else learners[ONLY_TEAM]
        budget, has_verdict = None, schedule.verdict and not (offline or self.is_game)
        if schedule.budget_seconds is not None and not schedule.stop_at_step:
            starts = reporter.started_at, parameters.started_at
            budget = Budget(schedule, self.env, self.period, *starts, has_verdict=has_verdict)
        evaluations = Evaluations(reporter, request, budget, offline, cleanup, has_verdict=has_verdict)
        pace = {"period": self.period, "heatup_steps": self.heatup_steps}
        trainer = Trainer(learners, actor, evaluations, reporter, request, schedule, budget, **pace)
        if saved:
            trainer.resume(saved)
        else:
            for learner in learners.values():
                self._begin(learner)
        set_attribute = (actor.collector if actor else offline).set_attribute
        deadline = budget.deadline if budget else None
        cleanup.enter_context(reporter.opened(trainer.total_steps, set_attribute, saved, deadline))
        if parameters.stopwatch:
            _time_with(parameters.stopwatch, trainer)
        request.deadline = time.monotonic() + (schedule.max_seconds or math.inf)
        return trainer

    def _actor(self, cleanup: contextlib.ExitStack) -> Actor:
        parameters, agent, schedule = self.parameters, self.agent, self.schedule
        explorers = {
            team: Explorer(member.tuning_parameters.learner, schedule.total_steps)
            for team, member in self.members.items()
        }
        seating = GameSeating(parameters, self.members) if self.is_game else Seating()
        # Only a new run chooses the step at which each copy of the environment starts its episode. A resumed
        # run reads those steps from the checkpoint.
        spread = Spread() if agent.step else planned_spread(self.env, parameters.agent, schedule)
        factory, borrowed = EnvFactory.of(parameters), Borrowed(agent.env, agent.close_env)
        environments = open_for_training(factory, self.reporter.restarts, spread.groups, borrowed)
        cleanup.callback(environments.close)
        self._collector = collector = SpreadCollector(environments, self.env, spread)
        return Actor(collector, seating, explorers, agent.close_env if schedule.evaluate_every == 0 else None)

    def _learner(self, member: Algorithm, actor: Actor | None) -> Learner:
        team, compute = member.tuning_parameters.learner, self.parameters.compute
        if actor is None:
            assert self.parameters.dataset
            data, held_out = self.parameters.data, self.parameters.dataset.held_out
            return DatasetLearner(member, team, self.schedule, compute, data, held_out)
        pending = seat_buffer(team, self.heatup_steps) if self.is_game else RecentSteps(self.heatup_steps)
        if isinstance(team.agent, ReplayAgentSettings):
            return ReplayLearner(member, team, self.schedule, compute, pending, actor.collector.environments)
        return RolloutLearner(member, team, self.schedule, compute, pending)

    def _begin(self, learner: Learner) -> None:
        run, dataset = self.parameters.init_from, self.parameters.dataset
        learner.begin(Checkpoints(run).load_weights(learner.team)[1] if run else {})
        if dataset and isinstance(learner, ReplayLearner):
            learner.prefill(self.parameters.data.split(dataset.held_out)[0].transitions())

    def run(self, trainer: Trainer) -> str:
        """Trains and then evaluates, and returns the stop reason. An OS signal skips the evaluation."""
        reason = self._skip_ahead(trainer) or trainer.train()
        if reason.startswith("SIG"):
            return reason
        self.reporter.warn_of_unseen_info()
        if self.is_game:
            warn_of_idle_teams(trainer.learners)
        trainer.finish()
        if trainer.actor:
            self._collector.warn_of_uncovered_steps(self.reporter.summary.last_evaluation)
        return reason

    def _skip_ahead(self, trainer: Trainer) -> str | None:
        """Advances each environment to its starting step in a long episode.

        Returns the stop reason if the run must stop in the meantime, and otherwise None.
        """
        if not (trainer.actor and self._collector.to_skip.any()):
            return None
        trainer.actor.set_phase(trainer.phase)
        for _ in self._collector.skip_to_starts(self.schedule.budget_seconds):
            if trainer.budget:
                trainer.budget.note_skipped()
            if reason := trainer.stop_reason():
                return reason
        return None


def _time_with(stopwatch: Stopwatch, trainer: Trainer) -> None:
    if trainer.actor:
        stopwatch.watch("environment", trainer.actor.collector.environments, "observe", "step")
        stopwatch.watch("acting", trainer.actor, "choose")
    for learner in trainer.learners.values():
        stopwatch.watch("acting", learner, "policy")
        stopwatch.watch("sampling", learner, "learn")
        stopwatch.watch("updates", learner.updater, "learn")
        stopwatch.watch("compiling", learner.updater, "compile_and_call")
    stopwatch.watch("evaluating", trainer.evaluations, "evaluate")
    stopwatch.watch("saving", trainer, "save")
    stopwatch.watch("saving", trainer.reporter, "save_best")
    stopwatch.switch("other")


def _keep_verdict(summary: Summary, stored: Summary | None) -> None:
    """Copies the verdict from summary.json, since the last checkpoint is saved before the verdict exists."""
    if stored and (stored.status, stored.steps) == ("finished", summary.steps):
        summary.verdict, summary.why_no_verdict = stored.verdict, stored.why_no_verdict
        summary.wall_time = stored.wall_time
