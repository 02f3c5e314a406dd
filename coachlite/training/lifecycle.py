"""One call of `improve()`: taking the run folder, training in it, and ending safely whatever happens."""

import contextlib
import copy
import logging
import math
import signal
from collections.abc import Mapping

from coachlite.environments.vector.copies import close_or_warn
from coachlite.errors import PresetError, RunError, TrainingInterrupted, UserCodeError
from coachlite.evaluation.verdict import Contest
from coachlite.runs.folder import RunFolder, explaining_missing_files
from coachlite.runs.recorder import require_tensorboard
from coachlite.runs.results import Summary
from coachlite.system.signals import StopRequest, Stuck
from coachlite.training.algorithm import Algorithm
from coachlite.training.assembly import Assembly
from coachlite.training.callbacks import Callbacks
from coachlite.training.evaluations import Abandoned
from coachlite.training.reporter import Reporter
from coachlite.training.restoring import StartingState, device_since, needed_to_go_on, restore, versions_since
from coachlite.training.tracking.tracker import trackers_for
from coachlite.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_trainer(agent: Algorithm, members: Mapping[str, Algorithm]) -> Summary:
    """`members` has the agent of each team that learns. A single agent is its own only member."""
    parameters = agent.tuning_parameters
    if parameters.evaluate:
        raise PresetError(
            "These tuning parameters are for evaluating. Load the preset with resume=True to train on."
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
        # A second call of `improve()` continues this run.
        agent.tuning_parameters = parameters.replace(run_dir=folder.path, resume=True)
        try:
            summary, saved, _ = start = restore(agent, members, folder)
            agent._trains_here = True
            if saved and (remedy := needed_to_go_on(summary, saved, parameters.schedule)):
                log.info("%s is finished, at step %s. %s", folder.path, f"{agent.step:,}", remedy)
                _keep_verdict(summary, folder.read_summary())
                folder.write_summary(summary)
                return summary
            reporter = Reporter(agent, folder, summary, callbacks)
            return _Attempt(Assembly(agent.tuning_parameters, members, reporter), request, start).run()
        except OSError as error:
            raise RunError(_cannot_write(folder, error)) from error
        finally:
            with contextlib.ExitStack() as closing:  # closes every tracker, even after another Ctrl-C
                for tracker in trackers:
                    closing.callback(tracker.close)


class _Attempt:
    """Trains until the run ends or fails. If it resumes and makes no progress, no checkpoint changes."""

    def __init__(self, assembly: Assembly, request: StopRequest, start: StartingState) -> None:
        self.assembly, self.request, self.start = assembly, request, start
        self.reporter = reporter = assembly.reporter
        self.agent, self.folder, self.summary = reporter.agent, reporter.folder, reporter.summary
        self.is_new = not self.folder.holds_run()
        self.is_resumed = bool(self.folder.checkpoints.newest_first())
        self.first_step = self.agent.step
        self.last_try = self.folder.read_summary() or copy.copy(self.summary)
        self.trainer: Trainer | None = None

    def run(self) -> Summary:
        self._describe_machine()
        doing = f"Resuming at step {self.agent.step:,}" if self.is_resumed else "Training"
        log.info("%s in %s (on %s)", doing, self.folder.path, self.summary.device)
        try:
            with self.assembly.cleanup:
                if self.is_resumed:  # nothing is written until the state is restored
                    self.trainer = self._resume()
                self._train()
        except Stuck as stuck:
            close_or_warn(self.agent.close_env)  # inside the watchdog, in case closing hangs too
            if not self.request.signal_number:
                raise RunError(f"{stuck}, and schedule.max_seconds is over. --resume goes on.") from None
            raise TrainingInterrupted(self.request.signal_number, self._stored_summary()) from None
        if self.summary.status == "interrupted":
            raise TrainingInterrupted(self.request.signal_number or signal.SIGINT, self.summary)
        return self.summary

    def _resume(self) -> Trainer:
        try:
            with self.request.interrupting():  # replaying may take long, and there is nothing to save
                trainer = self.assembly.trainer(self.request, self.start.saved)
        except UserCodeError as error:
            raise UserCodeError(
                f"While resuming: {error}\nThe run is unchanged. Try again, or begin a new episode with "
                "--set env.resume=restart."
            ) from error
        trainer.saves.next = min(trainer.saves.next, self._save_again_at())
        return trainer

    def _save_again_at(self) -> float:
        """A run that resumed an older checkpoint saves near its last failure, so each try gets further."""
        if (newer := self.start.gone_back_from) is None:
            return math.inf
        earliest = self.first_step + math.ceil((newer.steps - self.first_step) / 4)
        return max(min(self.last_try.failed_at or newer.steps, newer.steps), earliest, self.first_step + 1)

    def _train(self) -> None:
        try:
            self._mark_as_running()
            self.trainer = self.trainer or self.assembly.trainer(self.request, None)
            self._train_and_save(self.trainer)
        except BaseException as error:
            if self.summary.status != "failed":
                self.summary.status, self.summary.stop_reason = self._ending_by(error)
            if self.folder.is_held() and self._never_began(error):
                self.folder.remove()
            elif self.folder.is_held():
                with contextlib.suppress(OSError):
                    self.folder.write_summary(self.summary)
            raise
        finally:
            self.reporter.callbacks.end(self.summary)

    def _train_and_save(self, trainer: Trainer) -> None:
        try:
            self.reporter.callbacks.start(self.reporter.handle)
            self.reporter.callbacks.deliver()  # the events that a failure left in the queue
            reason = self.assembly.run(trainer)
        except Abandoned:
            reason = trainer.stop_reason() or ""
        except (UserCodeError, PresetError, Stuck) as error:
            if trainer.is_amid_learning or self._never_began(error):
                raise
            try:
                self._end_early(trainer, *self._ending_by(error))
                sequel = f"The run is saved at step {self.summary.steps:,}; --resume continues it."
            except OSError as failure:
                sequel = _cannot_write(self.folder, failure)
            if isinstance(error, Stuck):
                raise
            raise UserCodeError(f"{error}\n{sequel}") from error
        if reason.startswith("SIG"):
            self._end_early(trainer, "interrupted", reason)
        else:
            self.summary.status, self.summary.stop_reason = "finished", reason
            trainer.save()
        if reason == "budget_seconds":
            parameters = self.agent.tuning_parameters
            schedule = parameters.schedule.model_copy(update={"stop_at_step": trainer.period_start})
            self.folder.write_preset(parameters.replace(schedule=schedule).to_preset())
        if self.summary.status == "finished":
            self._play_verdict(trainer)

    def _play_verdict(self, trainer: Trainer) -> None:
        """The verdict is played after the last save, so that it cannot change or lose the run."""
        parameters, summary = self.agent.tuning_parameters, self.summary
        if not parameters.schedule.verdict or self.agent.learns_offline or parameters.teams:
            return
        if parameters.stopwatch:
            parameters.stopwatch.switch("evaluating")
        seconds_left = math.inf
        if budget := trainer.budget:
            seconds_left = budget.seconds_left() if budget.verdict_seconds else 0
        evaluator, refresh = trainer.evaluations.evaluator, self.reporter.refresh
        Contest(parameters, evaluator, summary, self.request, seconds_left, refresh).add_verdict()
        self.folder.write_summary(summary)

    def _end_early(self, trainer: Trainer, status: str, reason: str) -> None:
        """Saves the run, unless it made no progress: a duplicate would only push out older checkpoints."""
        is_behind = self.folder.checkpoints.has_gone_back
        is_void = is_behind or (self.is_resumed and self.agent.step == self.first_step)
        if is_void:
            self.summary = self.start.gone_back_from or self.last_try
        self.summary.status, self.summary.stop_reason = status, reason
        self.summary.failed_at = self.agent.step if status == "failed" else None
        # If the first reset failed, only the random streams have changed, and a retry must not see that.
        if is_void or self.agent.step == trainer.saved_step or self.summary.failed_at == 0:
            self.folder.write_summary(self.summary)
        else:
            trainer.save()

    def _never_began(self, error: BaseException) -> bool:
        """Whether stepping revealed bad input in a new run that has not yet learned or saved anything."""
        updates = self.trainer.updates if self.trainer else 0
        has_learned = updates or self.folder.checkpoints.newest_first()
        return isinstance(error, PresetError) and self.is_new and not has_learned

    def _ending_by(self, error: BaseException) -> tuple[str, str]:
        """The run's status, and the reason."""
        if isinstance(error, Stuck):
            number = self.request.signal_number
            return ("interrupted", signal.Signals(number).name) if number else ("failed", str(error))
        return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed", _headline(error)

    def _stored_summary(self) -> Summary | None:
        return self.folder.read_summary() if self.folder.checkpoints.newest_first() else None

    def _describe_machine(self) -> None:
        summary = self.summary
        summary.threads = self.agent.threads
        summary.versions, summary.device = versions_since(summary.versions), device_since(summary.device)

    def _mark_as_running(self) -> None:
        parameters, summary = self.agent.tuning_parameters, self.summary
        summary.status, summary.stop_reason, summary.failed_at = "running", None, None
        if parameters.init_from and not self.is_resumed:
            summary.init_from = str(parameters.init_from)
        summary.dataset_checksum = parameters.data and parameters.data.checksum
        self.folder.write_summary(summary)  # first, since the summary marks the folder as a run's
        self.folder.write_preset(parameters.to_preset())
        if not self.is_resumed:
            self.folder.write_working_dir()


def _keep_verdict(summary: Summary, stored: Summary | None) -> None:
    """A checkpoint's summary lacks the verdict, which was played after it."""
    if stored and (stored.status, stored.steps) == ("finished", summary.steps):
        summary.verdict, summary.why_no_verdict = stored.verdict, stored.why_no_verdict
        summary.wall_time = stored.wall_time


def _cannot_write(folder: RunFolder, error: OSError) -> str:
    return f"Cannot write to {folder.path}: {error}. Earlier checkpoints are intact."


def _headline(error: BaseException) -> str:
    lines = str(error).splitlines() or [type(error).__name__]
    return lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"
