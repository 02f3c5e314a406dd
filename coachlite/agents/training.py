"""One call of `improve()`: the loop's work, and the run folder that keeps it safe."""

import contextlib
import dataclasses
import importlib.metadata
import logging
import math
import platform
import signal
import time
from typing import TYPE_CHECKING, Any

from coachlite.agents.callbacks import Callbacks, Run
from coachlite.agents.evaluation import Abandoned, Evaluator
from coachlite.agents.loop import Loop
from coachlite.agents.practice import Practice, open_environments
from coachlite.errors import PresetError, RunError, TrainingInterrupted, UserCodeError
from coachlite.runs.checkpoints import NoCheckpointError
from coachlite.runs.folder import RunFolder
from coachlite.runs.progress import Progress
from coachlite.runs.recorder import Recorder
from coachlite.runs.results import Episode, Evaluation, Summary
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.system.signals import StopRequest

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

log = logging.getLogger(__name__)

REFRESH_SECONDS = 0.25
_PACKAGES = ("coachlite", "tensorflow", "keras", "gymnasium", "numpy")


class Training:
    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self.parameters = agent.tuning_parameters
        self.schedule = self.parameters.schedule
        self.callbacks = Callbacks(self.parameters.callbacks)
        self.request = StopRequest()
        self._stopped_by_callback = False
        self._next_refresh = 0.0

    def run(self) -> Summary:
        parameters = self.parameters
        if parameters.evaluate:
            raise PresetError(
                "These tuning parameters are for evaluating. Load the preset with resume=True to train on."
            )
        self.folder = RunFolder(parameters.run_dir) if parameters.run_dir else RunFolder.new(parameters.name)
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.enter_context(self.request.listening())
            self._cleanup.enter_context(self.folder.locked())
            if not (parameters.resume and self.folder.holds_run()):
                self.folder.require_vacant()
            # A second call of `improve()` continues this run.
            self.agent.tuning_parameters = parameters.replace(run_dir=self.folder.path, resume=True)
            try:
                return self._train()
            except OSError as error:
                raise RunError(
                    f"Cannot write to {self.folder.path}: {error}. Earlier checkpoints are intact."
                ) from error

    def _train(self) -> Summary:
        earlier = self.folder.read_summary()
        self.summary = Summary(self.folder.path)
        saved = self._load(earlier)
        if saved and self._is_complete(saved):
            log.info("%s is finished, at step %s.", self.folder.path, f"{self.step:,}")
            self.folder.write_summary(self.summary)
            return self.summary
        try:
            self._open(saved)
            reason = self._work()
        except BaseException as error:
            self._record_failure(error, is_new=earlier is None and not saved)
            raise
        if reason.startswith("SIG"):
            raise TrainingInterrupted(getattr(signal, reason), self.summary)
        return self.summary

    def _load(self, earlier: Summary | None) -> dict[str, Any] | None:
        """Restores the agent and the summary, and returns the rest of the newest checkpoint."""
        try:
            policy, saved = self.folder.checkpoints.load_to_resume()
        except NoCheckpointError:
            if earlier and earlier.steps:
                raise PresetError(
                    f"{self.folder.path} reached step {earlier.steps:,}, but its checkpoints are gone."
                ) from None
            return None
        self.agent.weights.load_everything(policy, saved)
        self.summary = Summary.from_json(self.folder.path, saved["summary"])
        # The best checkpoint may be newer than the one that the run goes on from.
        with contextlib.suppress(PresetError):
            self.summary.best_evaluation = Evaluation(
                **self.folder.checkpoints.load_policy("best")["evaluation"]
            )
        return saved

    def _is_complete(self, saved: dict[str, Any]) -> bool:
        ran_out = saved["loop"]["period_start"] >= self.schedule.total_steps
        return self.summary.status == "finished" and (ran_out or self._has_reached_score())

    def _has_reached_score(self) -> bool:
        last = self.summary.last_evaluation
        return last is not None and last.reaches(self.schedule.stop_at_return)

    def _open(self, saved: dict[str, Any] | None) -> None:
        agent, summary, cleanup = self.agent, self.summary, self._cleanup
        summary.status, summary.stop_reason, summary.threads = "running", None, agent.threads
        versions = {"python": platform.python_version()} | {
            name: importlib.metadata.version(name) for name in _PACKAGES
        }
        if changed := [
            f"{name} {was}" for name, was in summary.versions.items() if versions.get(name) != was
        ]:
            log.warning("This run began with %s. Other versions may round differently.", ", ".join(changed))
        summary.versions = versions
        if not saved and self.parameters.init_from:
            summary.init_from = str(self.parameters.init_from)
        self.folder.write_summary(summary)  # first, since it is what marks the folder as a run's
        self.folder.write_preset(self.parameters)
        log.info("%s %s", f"Resuming at step {self.step:,} in" if saved else "Training in", self.folder.path)

        cleanup.enter_context(globals_seeded(derive_seed(self.parameters.seed, "training", self.step)))
        environments = cleanup.enter_context(contextlib.closing(open_environments(agent)))
        self.practice = Practice(agent, environments)
        experience = self.practice.experience
        self.loop = Loop(self, self.schedule, period=experience.period, heatup_steps=experience.heatup_steps)
        if experience.heatup_steps >= self.loop.total_steps:
            log.warning("schedule.heatup_steps fills the whole run, so nothing will be learned.")
        if saved:
            self._resume(saved)
        elif self.parameters.init_from and experience.reward_scaler:
            theirs = RunFolder(self.parameters.init_from).checkpoints.load_weights()[1]["practice"][
                "experience"
            ]
            if theirs["reward_scaler"]:
                experience.reward_scaler.moments.set_state(theirs["reward_scaler"]["moments"])
        self.recorder = cleanup.enter_context(
            contextlib.closing(Recorder(self.folder.path, saved and saved["recorder"]))
        )
        self.progress = cleanup.enter_context(contextlib.closing(Progress(self.step, self.loop.total_steps)))
        self.evaluator = cleanup.enter_context(
            Evaluator(
                agent,
                beside_training=self.schedule.evaluate_every != 0,
                abandon=lambda: self.request.signal_number,
            )
        )
        self.handle = Run(
            self.folder.path, self._stop, self._log_value, self.practice.collector.set_attribute
        )
        self._deadline = time.monotonic() + (self.schedule.max_seconds or math.inf)

    def _resume(self, saved: dict[str, Any]) -> None:
        self.loop.set_state(saved["loop"])
        self.callbacks.set_state(saved["callbacks"])
        self._stopped_by_callback = saved["stop_pending"]
        if obstacle := self.practice.set_state(saved["practice"]):
            self.summary.exact_resume = False
            log.warning(
                "This resume is not exact: %s. A new episode begins; all else goes on as it was.", obstacle
            )

    def _work(self) -> str:
        """Runs the loop and closes the run. Returns why it stopped."""
        try:
            reason = self.loop.run()
            if not reason.startswith("SIG"):
                self._evaluate_at_end()
        except Abandoned:
            reason = self.stop_reason() or ""
        except UserCodeError as error:
            self.summary.status, self.summary.stop_reason = "failed", _headline(error)
            self.save()
            raise UserCodeError(
                f"{error}\nThe run is saved at step {self.step:,}; --resume continues it."
            ) from error
        self.summary.status = "interrupted" if reason.startswith("SIG") else "finished"
        self.summary.stop_reason = reason
        self.save()
        return reason

    def _evaluate_at_end(self) -> None:
        if self.loop.logs.last != self.step:
            self.log()
            self.loop.logs.done_at(self.step)
        last = self.summary.last_evaluation
        if self.schedule.evaluation_episodes and (last is None or last.step != self.step):
            self.practice.collector.release()
            self.evaluate()

    def _record_failure(self, error: BaseException, *, is_new: bool) -> None:
        if is_new and isinstance(error, PresetError) and not self.folder.checkpoints.newest_first():
            self.folder.remove()  # bad input that only stepping could reveal
            return
        self.summary.status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        if self.summary.stop_reason is None or not isinstance(error, UserCodeError):
            self.summary.stop_reason = _headline(error)
        with contextlib.suppress(OSError):
            self.folder.write_summary(self.summary)

    # What the loop calls.

    @property
    def step(self) -> int:
        return self.agent.step

    def collect(self, *, heating_up: bool) -> None:
        episodes = self.practice.collect(heating_up=heating_up)
        for episode in episodes:
            self.summary.episodes += 1
            self.recorder.episode(episode)
            self.progress.recent_returns.append(episode.episode_return)
        for episode in episodes:
            self.callbacks.notify("on_episode_end", self.handle, episode)

    def end_period(self, *, learn: bool) -> None:
        self.practice.end_period(learn=learn)

    def log(self) -> None:
        self.recorder.signals(self.step, self.practice.take_signals())

    def evaluate(self) -> None:
        episodes: list[Episode] = []  # recorded only once all are played, in case the evaluation is abandoned
        seed = derive_seed(self.parameters.seed, "evaluation", self.step)
        evaluation = self.evaluator.play(self.schedule.evaluation_episodes, seed, on_episode=episodes.append)
        for episode in episodes:
            self.recorder.episode(episode)
        log.info("Evaluation: %s", evaluation)
        best = self.summary.best_evaluation
        if best is None or evaluation.reaches(best.mean_return):
            self.folder.checkpoints.save_best(
                self.agent.weights.policy_state() | {"evaluation": dataclasses.asdict(evaluation)}
            )
            self.summary.best_evaluation = evaluation
        self.summary.last_evaluation = evaluation
        self.loop.evaluations.done_at(self.step)  # before a callback can fail
        self.callbacks.notify("on_evaluation", self.handle, evaluation)

    def save(self) -> None:
        recorder = self.recorder.get_state()
        summary = dataclasses.replace(
            self.summary,
            steps=self.step,
            updates=self.practice.learner.updates,
            wall_time=recorder["wall_time"],
        )
        training = {
            "parts": self.agent.weights.training_state(),
            "practice": self.practice.get_state(),
            "loop": self.loop.get_state(),
            "callbacks": self.callbacks.get_state(),
            "stop_pending": self._stopped_by_callback and summary.status != "finished",
            "recorder": recorder,
            "summary": summary.to_json(),
        }
        self.folder.checkpoints.save(
            self.step, self.agent.weights.policy_state(), training, self.schedule.keep_checkpoints
        )
        self.summary = summary  # its counts are always those of a checkpoint
        self.folder.write_summary(summary)

    def stop_reason(self) -> str | None:
        now = time.monotonic()
        if now >= self._next_refresh:
            self._next_refresh = now + REFRESH_SECONDS
            self.progress.refresh(self.step)
            self.recorder.flush()
        if self.request.signal_number:
            return signal.Signals(self.request.signal_number).name
        if self._stopped_by_callback:
            return "callback"
        if self._has_reached_score():
            return "stop_at_return"
        return "max_seconds" if now >= self._deadline else None

    # What callbacks call.

    def _stop(self) -> None:
        self._stopped_by_callback = True

    def _log_value(self, name: str, value: float) -> None:
        self.recorder.signals(self.step, {f"callback/{name}": float(value)})


def _headline(error: BaseException) -> str:
    lines = str(error).splitlines() or [type(error).__name__]
    return lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"
