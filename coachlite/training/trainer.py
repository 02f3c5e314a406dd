"""What the loop has done for it in a real run: practising, recording, evaluating and saving."""

import contextlib
import dataclasses
import logging
import math
import signal
import time
from typing import TYPE_CHECKING, Any

from coachlite.agents.loop import Loop
from coachlite.agents.practice import Practice
from coachlite.environments.global_random import get_global_random, set_global_random
from coachlite.environments.vector.copies import close_or_warn
from coachlite.environments.vector.workers import open_environments
from coachlite.runs.folder import RunFolder
from coachlite.runs.progress import Progress
from coachlite.runs.recorder import Recorder
from coachlite.runs.results import Episode, Summary
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.system.signals import StopRequest
from coachlite.training.callbacks import Callbacks, Run
from coachlite.training.evaluator import Evaluator

if TYPE_CHECKING:
    from coachlite.agents.agent import Agent

log = logging.getLogger(__name__)

REFRESH_SECONDS = 0.25


class RunWork:
    """Holds all of a run's state but the agent's weights. `saved` is the training part of a checkpoint."""

    def __init__(
        self,
        agent: "Agent",
        folder: RunFolder,
        summary: Summary,
        saved: dict[str, Any] | None,
        *,
        callbacks: Callbacks,
        request: StopRequest,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.agent, self.folder, self.summary = agent, folder, summary
        self.callbacks, self.request = callbacks, request
        self.parameters = parameters = agent.tuning_parameters
        self.schedule = schedule = parameters.schedule
        self.is_amid_learning = False  # a state that must never be saved
        self._stopped_by_callback = False
        self._next_refresh = 0.0
        self._unseen_info_keys = set(parameters.env.info_keys if parameters.env and not saved else ())

        cleanup.enter_context(globals_seeded(derive_seed(parameters.seed, "training")))
        self.practice = practice = self.open_practice(cleanup)
        self.loop = Loop(self, schedule, period=practice.period, heatup_steps=practice.heatup_steps)
        self.evaluator = cleanup.enter_context(self.open_evaluator())
        if saved:
            self._resume(saved)
        else:
            practice.begin()
        self.recorder = Recorder(
            folder.path, saved and saved["recorder"], tensorboard=parameters.visualization.tensorboard
        )
        cleanup.callback(self.recorder.close)
        self.progress = Progress(self.step, self.loop.total_steps)
        cleanup.callback(self.progress.close)
        self.handle = Run(folder.path, self._stop, self._log_value, practice.set_attribute)
        self._deadline = time.monotonic() + (schedule.max_seconds or math.inf)

    def open_practice(self, cleanup: contextlib.ExitStack) -> Any:
        agent, parameters = self.agent, self.parameters
        if parameters.env.num_workers:
            close_or_warn(agent.close_env)  # a worker's copy may need its port or licence
        environments = cleanup.enter_context(contextlib.closing(open_environments(parameters, agent.env)))
        return Practice(agent, environments)

    def open_evaluator(self) -> Evaluator:
        is_beside = self.schedule.evaluate_every != 0
        return Evaluator(self.agent, beside_training=is_beside, abandon=lambda: self.request.signal_number)

    def _resume(self, saved: dict[str, Any]) -> None:
        self.loop.set_state(saved["loop"])
        self.evaluator.carried = saved["evaluator"]
        self._stopped_by_callback = saved["stop_pending"]
        for name in self.callbacks.set_state(saved["callbacks"]):
            self._admit_inexact(f"the state of {name} could not be saved. It begins anew")
        if obstacle := self.practice.set_state(saved["practice"]):
            self._admit_inexact(f"{obstacle}. A new episode begins")
        set_global_random(saved["global_random"])  # last, since restoring the environments draws from it

    def _admit_inexact(self, why: str) -> None:
        log.warning("This resume is not exact: %s; all else goes on as it was.", why)
        self.summary.exact_resume = False
        self.folder.write_summary(self.summary)

    def run(self) -> str:
        """Runs up to the closing evaluation and save, and returns why it stopped."""
        if stopwatch := self.parameters.stopwatch:
            self.practice.time_with(stopwatch)
            stopwatch.watch("evaluating", self, "evaluate")
            stopwatch.watch("saving", self, "save")
            stopwatch.watch("saving", self, "save_best")
            stopwatch.switch("other")
        self.callbacks.deliver(self.handle)
        return self.loop.run()

    def evaluate_at_end(self) -> None:
        if self.loop.logs.last != self.step:
            self.log()
            self.loop.logs.done_at(self.step)
        if self._unseen_info_keys and self.summary.episodes:
            names = ", ".join(sorted(self._unseen_info_keys))
            log.warning("env.info_keys has %s, which no training episode's last info held.", names)
        if self.schedule.evaluation_episodes:
            self.evaluate_last()

    def evaluate_last(self) -> None:
        last = self.summary.last_evaluation
        if last is None or last.step != self.step:
            collector = self.practice.collector
            collector.release()
            if self.schedule.evaluate_every == 0 and collector.attributes.keys() - {"phase"}:
                close_or_warn(self.agent.close_env)  # a score is of the preset's task, not of a curriculum's
            self.evaluate()

    # What the loop calls.

    @property
    def step(self) -> int:
        return self.agent.step

    def collect(self, *, heating_up: bool) -> None:
        if episodes := self.practice.collect(heating_up=heating_up):
            for episode in episodes:
                self.summary.episodes += 1
                self.recorder.episode(episode)
                self.progress.recent_returns.append(episode.episode_return)
                self._unseen_info_keys.difference_update(episode.info)
                self.callbacks.post("on_episode_end", episode)
            self.callbacks.deliver(self.handle)

    def end_period(self, *, learn: bool) -> None:
        self.is_amid_learning = True
        self.practice.end_period(learn=learn)
        self.is_amid_learning = False

    def log(self) -> None:
        self.recorder.signals(self.step, self.practice.take_signals())

    def evaluate(self) -> None:
        episodes: list[Episode] = []  # recorded only once all are played, in case the evaluation is abandoned
        seed = derive_seed(self.parameters.seed, "evaluation", self.step)
        evaluation = self.evaluator.play(self.schedule.evaluation_episodes, seed, on_episode=episodes.append)
        self.evaluator.remember_environment()
        for episode in episodes:
            self.recorder.episode(episode)
        self.progress.evaluated(evaluation)
        best = self.summary.best_evaluation
        if best is None or evaluation.reaches(best.mean_return):
            self.save_best({"evaluation": dataclasses.asdict(evaluation)})
            self.summary.best_evaluation = evaluation
        self.summary.last_evaluation = evaluation
        self.loop.evaluations.done_at(self.step)  # before a callback can fail
        self.callbacks.post("on_evaluation", evaluation)
        self.callbacks.deliver(self.handle)

    def save_best(self, grounds: dict[str, Any]) -> None:
        self.folder.require_held()
        self.folder.checkpoints.save_best(self.agent.weights.policy_state() | grounds)

    def save(self) -> None:
        self.folder.require_held()
        self.loop.saves.done_at(self.step)
        recorder = self.recorder.get_state()
        counts = {
            "steps": self.step,
            "updates": self.practice.learner.updates,
            "wall_time": recorder["wall_time"],
        }
        training = {
            "parts": self.agent.weights.training_state(),
            "practice": self.practice.get_state(),
            "loop": self.loop.get_state(),
            "evaluator": self.evaluator.carried,
            "callbacks": self.callbacks.get_state(),
            "stop_pending": self._stopped_by_callback and self.summary.status != "finished",
            "global_random": get_global_random(),
            "recorder": recorder,
            "summary": self.summary.to_json() | counts,
        }
        self.folder.checkpoints.save(
            self.step, self.agent.weights.policy_state(), training, self.schedule.keep_checkpoints
        )
        vars(self.summary).update(counts)  # only now, so that they are always those of a checkpoint
        self.folder.write_summary(self.summary)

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
        if self.summary.last_reaches(self.schedule.stop_at_return):
            return "stop_at_return"
        return "max_seconds" if now >= self._deadline else None

    # What callbacks call.

    def _stop(self) -> None:
        self._stopped_by_callback = True

    def _log_value(self, name: str, value: float) -> None:
        self.recorder.signals(self.step, {f"callback/{name}": float(value)})
