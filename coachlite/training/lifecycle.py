"""One call of `improve()`: taking the run folder, beginning or resuming the run, and ending it safely."""

import contextlib
import importlib.metadata
import logging
import platform
import signal
from typing import TYPE_CHECKING, Any

from coachlite.agents.offline.work import OfflineWork
from coachlite.errors import PresetError, RunError, TrainingInterrupted, UserCodeError
from coachlite.runs.checkpoints import NoCheckpointError
from coachlite.runs.events import require_tensorboard
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Evaluation, HeldOut, Summary
from coachlite.runs.working_dir import explaining_missing_files
from coachlite.system.signals import StopRequest
from coachlite.training.callbacks import Callbacks
from coachlite.training.evaluator import Abandoned
from coachlite.training.trainer import RunWork

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

log = logging.getLogger(__name__)

_PACKAGES = ("coachlite", "tensorflow", "keras", "gymnasium", "numpy")


class Training:
    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self.parameters = agent.tuning_parameters
        self.callbacks = Callbacks(self.parameters.callbacks)
        self.request = StopRequest()

    def run(self) -> Summary:
        parameters = self.parameters
        if parameters.evaluate:
            raise PresetError(
                "These tuning parameters are for evaluating. Load the preset with resume=True to train on."
            )
        if parameters.visualization.tensorboard:
            require_tensorboard()
        self.folder = RunFolder(parameters.run_dir) if parameters.run_dir else RunFolder.new(parameters.name)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self.request.listening())
            cleanup.enter_context(self.folder.locked())
            if not (parameters.resume and self.folder.holds_run()):
                self.folder.require_vacant()
            # A second call of `improve()` continues this run.
            self.agent.tuning_parameters = parameters.replace(run_dir=self.folder.path, resume=True)
            cleanup.enter_context(explaining_missing_files(self.folder.path))
            try:
                return self._train(cleanup)
            except OSError as error:
                raise RunError(self._cannot_write(error)) from error

    def _cannot_write(self, error: OSError) -> str:
        return f"Cannot write to {self.folder.path}: {error}. Earlier checkpoints are intact."

    def _train(self, cleanup: contextlib.ExitStack) -> Summary:
        self._is_new = not self.folder.holds_run()
        self.summary = Summary(self.folder.path)
        saved = self._load()
        if saved and (remedy := self._needed_to_go_on(saved)):
            log.info("%s is finished, at step %s. %s", self.folder.path, f"{self.agent.step:,}", remedy)
            self.folder.write_summary(self.summary)
            return self.summary
        self.work: RunWork | None = None
        try:
            self.work = self._open(saved, cleanup)
            reason = self._finish(self.work)
        except BaseException as error:
            self._record_failure(error)
            raise
        if reason.startswith("SIG"):
            raise TrainingInterrupted(getattr(signal, reason), self.summary)
        return self.summary

    def _load(self) -> dict[str, Any] | None:
        """Restores the agent and the summary, and returns the rest of the newest checkpoint."""
        try:
            policy, saved = self.folder.checkpoints.load_to_resume()
        except NoCheckpointError:
            if (earlier := self.folder.read_summary()) and earlier.steps:
                raise PresetError(
                    f"{self.folder.path} reached step {earlier.steps:,}, but its checkpoints are gone."
                ) from None
            if self.agent.step:
                raise PresetError(
                    f"This agent has trained, but {self.folder.path} has no checkpoint to go on from. "
                    "Make a new agent."
                ) from None
            return None
        self.summary = Summary.from_json(self.folder.path, saved["summary"])
        self.summary.require_same_data(self.parameters.data)
        self.agent.weights.load_everything(policy, saved)
        # The best checkpoint may be newer than the one that the run goes on from.
        try:
            best = self.folder.checkpoints.load_policy("best")
        except PresetError:
            best = {}
            if self.summary.best_evaluation or self.summary.best_held_out:
                log.warning("The best checkpoint is damaged or gone. The next evaluation takes its place.")
        self.summary.best_evaluation = Evaluation(**best["evaluation"]) if "evaluation" in best else None
        self.summary.best_held_out = HeldOut(**best["held_out"]) if "held_out" in best else None
        return saved

    def _needed_to_go_on(self, saved: dict[str, Any]) -> str | None:
        """None unless the run is complete."""
        schedule = self.parameters.schedule
        if self.summary.status != "finished":
            return None
        if self.summary.last_reaches(schedule.stop_at_return):
            return "To go on, raise or remove schedule.stop_at_return."
        if saved["loop"]["period_start"] >= schedule.total_steps:
            return "To go on, raise schedule.total_steps."
        return None

    def _open(self, saved: dict[str, Any] | None, cleanup: contextlib.ExitStack) -> RunWork:
        agent, summary, folder = self.agent, self.summary, self.folder
        init_from = None if saved else self.parameters.init_from
        summary.status, summary.stop_reason, summary.threads = "running", None, agent.threads
        summary.versions = _versions_since(summary.versions)
        if init_from:
            summary.init_from = str(init_from)
        summary.dataset_checksum = self.parameters.data and self.parameters.data.checksum
        folder.write_summary(summary)  # first, since it is what marks the folder as a run's
        folder.write_preset(self.parameters)
        if not saved:
            folder.write_working_dir()
        log.info("%s %s", f"Resuming at step {agent.step:,} in" if saved else "Training in", folder.path)
        return (OfflineWork if agent.learns_offline else RunWork)(
            agent, folder, summary, saved, callbacks=self.callbacks, request=self.request, cleanup=cleanup
        )

    def _finish(self, work: RunWork) -> str:
        """Trains to the end, evaluates and saves. Returns why it stopped."""
        try:
            reason = work.run()
            if not reason.startswith("SIG"):
                work.evaluate_at_end()
        except Abandoned:
            reason = work.stop_reason() or ""
        except (UserCodeError, PresetError) as error:
            if work.is_amid_learning or self._never_began(error):
                raise
            self.summary.status, self.summary.stop_reason = "failed", _headline(error)
            try:
                work.save()
                sequel = f"The run is saved at step {work.step:,}; --resume continues it."
            except OSError as cause:
                sequel = self._cannot_write(cause)
            raise UserCodeError(f"{error}\n{sequel}") from error
        self.summary.status = "interrupted" if reason.startswith("SIG") else "finished"
        self.summary.stop_reason = reason
        work.save()
        return reason

    def _never_began(self, error: BaseException) -> bool:
        """Bad input that only stepping could reveal, in a run that has nothing to lose."""
        has_learned = self.work and self.work.practice.learner.updates
        is_empty = self._is_new and not has_learned and not self.folder.checkpoints.newest_first()
        return isinstance(error, PresetError) and is_empty

    def _record_failure(self, error: BaseException) -> None:
        if not self.folder.is_held():
            return
        if self._never_began(error):
            self.folder.remove()
            return
        if self.summary.status != "failed":
            self.summary.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            self.summary.stop_reason = _headline(error)
        with contextlib.suppress(OSError):
            self.folder.write_summary(self.summary)


def _versions_since(earlier: dict[str, str]) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in _PACKAGES}
    if changed := [f"{name} {was}" for name, was in earlier.items() if versions.get(name) != was]:
        log.warning("This run last used %s. Other versions may round differently.", ", ".join(changed))
    return versions


def _headline(error: BaseException) -> str:
    lines = str(error).splitlines() or [type(error).__name__]
    return lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"
