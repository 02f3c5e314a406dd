"""Ending a run safely however training ends: finished, interrupted, failed or hung."""

import contextlib
import copy
import logging
import math
import signal
from collections.abc import Callable
from typing import Any

from coachlite.environments.vector.copies import close_or_warn
from coachlite.errors import PresetError, RunError, TrainingInterrupted, UserCodeError
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary
from coachlite.system.signals import StopRequest, Stuck
from coachlite.training.evaluations import Abandoned
from coachlite.training.reporter import Reporter
from coachlite.training.restoring import StartingState, device_since, versions_since
from coachlite.training.trainer import Trainer

log = logging.getLogger(__name__)


class Attempt:
    """Runs the trainer once, and records the outcome in the run's summary and checkpoints.

    `build` makes the trainer. It takes a checkpoint's training state (None for a new run), and an exit stack
    on which to register clean-up. `train` runs the trainer, and returns the reason why it stopped.
    """

    def __init__(
        self,
        reporter: Reporter,
        request: StopRequest,
        start: StartingState,
        build: Callable[[dict[str, Any] | None, contextlib.ExitStack], Trainer],
        train: Callable[[Trainer], str],
    ) -> None:
        self.reporter, self.request, self.start = reporter, request, start
        self._build, self._run_trainer = build, train
        self.agent, self.folder, self.summary = reporter.agent, reporter.folder, reporter.summary
        self.is_new = not self.folder.holds_run()
        self.is_resumed = bool(self.folder.checkpoints.newest_first())
        self.first_step = self.agent.step
        self.last_try = self.folder.read_summary() or copy.copy(self.summary)
        self.trainer: Trainer | None = None

    def run(self) -> Summary:
        summary = self.summary
        summary.threads = self.agent.threads
        summary.versions, summary.device = versions_since(summary.versions), device_since(summary.device)
        doing = f"Resuming at step {self.agent.step:,}" if self.is_resumed else "Training"
        log.info("%s in %s (on %s)", doing, self.folder.path, summary.device)
        try:
            with contextlib.ExitStack() as cleanup:
                if self.is_resumed:  # restore before writing anything, so a failed resume changes no file
                    self.trainer = self._resume(cleanup)
                self._train(cleanup)
        except Stuck as stuck:
            # Close the environment now, while the watchdog is still running, because closing may hang too.
            close_or_warn(self.agent.close_env)
            if not self.request.signal_number:
                raise RunError(f"{stuck}, and schedule.max_seconds is over. --resume continues.") from None
            stored = self.folder.read_summary() if self.folder.checkpoints.newest_first() else None
            raise TrainingInterrupted(self.request.signal_number, stored) from None
        if self.summary.status == "interrupted":
            raise TrainingInterrupted(self.request.signal_number or signal.SIGINT, self.summary)
        return self.summary

    def _resume(self, cleanup: contextlib.ExitStack) -> Trainer:
        try:
            # Let Ctrl-C abort a slow restore at once, since there is no new progress to lose.
            with self.request.interrupting():
                trainer = self._build(self.start.saved, cleanup)
        except UserCodeError as error:
            raise UserCodeError(
                f"While resuming: {error}\nThe run is unchanged. Try again, or begin a new episode with "
                "--set env.resume=restart."
            ) from error
        trainer.saves.next = min(trainer.saves.next, self._save_again_at())
        return trainer

    def _save_again_at(self) -> float:
        """Returns the step at which to save an extra checkpoint, or infinity if none is needed.

        One is needed if the resume fell back on an older checkpoint. It is saved near the step of the last
        failure, so that a run that keeps failing still gets further each time.
        """
        if (newer := self.start.gone_back_from) is None:
            return math.inf
        earliest = self.first_step + math.ceil((newer.steps - self.first_step) / 4)
        return max(min(self.last_try.failed_at or newer.steps, newer.steps), earliest, self.first_step + 1)

    def _train(self, cleanup: contextlib.ExitStack) -> None:
        try:
            self._mark_as_running()
            self.trainer = self.trainer or self._build(None, cleanup)
            self._train_and_save(self.trainer)
        except BaseException as error:
            if self.summary.status != "failed":
                self.summary.status, self.summary.stop_reason = self._status_and_reason(error)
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
            self.reporter.callbacks.deliver()  # any events that were still queued when the run failed
            reason = self._run_trainer(trainer)
        except Abandoned:
            reason = trainer.stop_reason() or ""
        except (UserCodeError, PresetError, Stuck) as error:
            if trainer.is_amid_learning or self._never_began(error):
                raise
            try:
                self._end_early(trainer, *self._status_and_reason(error))
                outcome = f"The run is saved at step {self.summary.steps:,}; --resume continues it."
            except OSError as failure:
                outcome = cannot_write(self.folder, failure)
            if isinstance(error, Stuck):
                raise
            raise UserCodeError(f"{error}\n{outcome}") from error
        if reason.startswith("SIG"):
            self._end_early(trainer, "interrupted", reason)
        else:
            self.summary.status, self.summary.stop_reason = "finished", reason
            trainer.save()
        if reason == "budget_seconds":
            parameters = self.reporter.parameters
            schedule = parameters.schedule.model_copy(update={"stop_at_step": trainer.period_start})
            self.folder.write_preset(parameters.replace(schedule=schedule).to_preset())
        # Compare the policy with the baselines only after the last save, so that a failure in those episodes
        # cannot lose any training.
        if self.summary.status == "finished" and trainer.evaluations.has_verdict:
            trainer.evaluations.play_verdict()
            self.folder.write_summary(self.summary)

    def _end_early(self, trainer: Trainer, status: str, reason: str) -> None:
        """Records a failure or an interruption, and saves a checkpoint if the run has made progress.

        Without progress, a new checkpoint would only cause an older one to be pruned.
        """
        is_behind = self.folder.checkpoints.has_gone_back
        made_no_progress = is_behind or (self.is_resumed and self.agent.step == self.first_step)
        if made_no_progress:
            self.summary = self.start.gone_back_from or self.last_try
        self.summary.status, self.summary.stop_reason = status, reason
        self.summary.failed_at = self.agent.step if status == "failed" else None
        # A run that fails at step 0 saves no checkpoint, so that a retry starts with fresh random generators.
        if made_no_progress or self.agent.step == trainer.saved_step or self.summary.failed_at == 0:
            self.folder.write_summary(self.summary)
        else:
            trainer.save()

    def _never_began(self, error: BaseException) -> bool:
        """Whether the error is bad input in a new run that has made no update and saved no checkpoint."""
        updates = self.trainer.updates if self.trainer else 0
        has_learned = updates or self.folder.checkpoints.newest_first()
        return isinstance(error, PresetError) and self.is_new and not has_learned

    def _status_and_reason(self, error: BaseException) -> tuple[str, str]:
        """Returns the summary's `status` and `stop_reason` for a run that this error ended."""
        if isinstance(error, Stuck):
            number = self.request.signal_number
            return ("interrupted", signal.Signals(number).name) if number else ("failed", str(error))
        return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed", _headline(error)

    def _mark_as_running(self) -> None:
        parameters, summary = self.reporter.parameters, self.summary
        summary.status, summary.stop_reason, summary.failed_at = "running", None, None
        if parameters.init_from and not self.is_resumed:
            summary.init_from = str(parameters.init_from)
        summary.dataset_checksum = parameters.data and parameters.data.checksum
        self.folder.write_summary(summary)  # written first, since it marks the folder as a run folder
        self.folder.write_preset(parameters.to_preset())
        if not self.is_resumed:
            self.folder.write_working_dir()


def cannot_write(folder: RunFolder, error: OSError) -> str:
    return f"Cannot write to {folder.path}: {error}. Earlier checkpoints are intact."


def _headline(error: BaseException) -> str:
    lines = str(error).splitlines() or [type(error).__name__]
    return lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"
