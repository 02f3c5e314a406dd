"""One call of `improve()`: taking the run folder, training in it, and ending safely whatever happens."""

import contextlib
import logging
import signal
from typing import Any

from coachlite.errors import PresetError, RunError, TrainingInterrupted, UserCodeError
from coachlite.runs.events import require_tensorboard
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Summary
from coachlite.runs.working_dir import explaining_missing_files
from coachlite.system.signals import StopRequest
from coachlite.training.algorithm import Algorithm
from coachlite.training.callbacks import Callbacks
from coachlite.training.evaluations import Abandoned
from coachlite.training.reporter import Reporter
from coachlite.training.restoring import device_since, needed_to_go_on, restore, versions_since
from coachlite.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_trainer(agent: Algorithm) -> Summary:
    parameters = agent.tuning_parameters
    callbacks, request = Callbacks(parameters.callbacks), StopRequest()
    if parameters.evaluate:
        raise PresetError(
            "These tuning parameters are for evaluating. Load the preset with resume=True to train on."
        )
    if parameters.visualization.tensorboard:
        require_tensorboard()
    folder = RunFolder(parameters.run_dir) if parameters.run_dir else RunFolder.new(parameters.name)
    with request.listening(), folder.locked(), explaining_missing_files(folder.path):
        if not (parameters.resume and folder.holds_run()):
            folder.require_vacant()
        # A second call of `improve()` continues this run.
        agent.tuning_parameters = parameters.replace(run_dir=folder.path, resume=True)
        try:
            summary, saved = restore(agent, folder)
            if saved and (remedy := needed_to_go_on(summary, saved, parameters.schedule)):
                log.info("%s is finished, at step %s. %s", folder.path, f"{agent.step:,}", remedy)
                folder.write_summary(summary)
            else:
                _train(agent, Reporter(agent, folder, summary, callbacks), request, saved)
        except OSError as error:
            raise RunError(_cannot_write(folder, error)) from error
    return summary


def _train(agent: Algorithm, reporter: Reporter, request: StopRequest, saved: dict[str, Any] | None) -> None:
    folder, summary, trainer = reporter.folder, reporter.summary, None
    is_new = not folder.holds_run()

    def never_began(error: BaseException) -> bool:
        """Bad input that only stepping could reveal, in a run that has nothing to lose."""
        has_learned = (trainer and trainer.learner.updates) or folder.checkpoints.newest_first()
        return isinstance(error, PresetError) and is_new and not has_learned

    with contextlib.ExitStack() as cleanup:
        try:
            _mark_as_running(agent, folder, summary, is_resumed=bool(saved))
            trainer = Trainer(agent, reporter, request, saved, cleanup)
            try:
                reporter.deliver_events()  # any that a failure held up
                if not (reason := trainer.train()).startswith("SIG"):
                    trainer.finish()
            except Abandoned:
                reason = trainer.stop_reason() or ""
            except (UserCodeError, PresetError) as error:
                if trainer.is_amid_learning or never_began(error):
                    raise
                summary.status, summary.stop_reason = "failed", _headline(error)
                raise UserCodeError(f"{error}\n{_save_failed(trainer)}") from error
            summary.status = "interrupted" if reason.startswith("SIG") else "finished"
            summary.stop_reason = reason
            trainer.save()
        except BaseException as error:
            if folder.is_held() and never_began(error):
                folder.remove()
            elif folder.is_held():
                _record_failure(folder, summary, error)
            raise
    if reason.startswith("SIG"):
        raise TrainingInterrupted(getattr(signal, reason), summary)


def _mark_as_running(agent: Algorithm, folder: RunFolder, summary: Summary, *, is_resumed: bool) -> None:
    parameters = agent.tuning_parameters
    summary.status, summary.stop_reason, summary.threads = "running", None, agent.threads
    summary.versions, summary.device = versions_since(summary.versions), device_since(summary.device)
    if parameters.init_from and not is_resumed:
        summary.init_from = str(parameters.init_from)
    summary.dataset_checksum = parameters.data and parameters.data.checksum
    folder.write_summary(summary)  # first, since it is what marks the folder as a run's
    folder.write_preset(parameters)
    if not is_resumed:
        folder.write_working_dir()
    doing = f"Resuming at step {agent.step:,}" if is_resumed else "Training"
    log.info("%s in %s (on %s)", doing, folder.path, summary.device)


def _save_failed(trainer: Trainer) -> str:
    """Returns what became of the run."""
    try:
        trainer.save()
    except OSError as error:
        return _cannot_write(trainer.reporter.folder, error)
    return f"The run is saved at step {trainer.agent.step:,}; --resume continues it."


def _record_failure(folder: RunFolder, summary: Summary, error: BaseException) -> None:
    if summary.status != "failed":
        summary.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        summary.stop_reason = _headline(error)
    with contextlib.suppress(OSError):
        folder.write_summary(summary)


def _cannot_write(folder: RunFolder, error: OSError) -> str:
    return f"Cannot write to {folder.path}: {error}. Earlier checkpoints are intact."


def _headline(error: BaseException) -> str:
    lines = str(error).splitlines() or [type(error).__name__]
    return lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"
