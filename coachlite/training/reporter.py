"""A run's outputs: its logs, progress display, callback events, summary and checkpoints."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from coachlite.environments.kpis import empty_sums
from coachlite.environments.vector.restarts import Restarts
from coachlite.runs.folder import RunFolder
from coachlite.runs.progress import Progress
from coachlite.runs.recorder import Recorder
from coachlite.runs.results import Episode, Episodes, Evaluation, Summary
from coachlite.system.seeds import get_global_random
from coachlite.training.algorithm import Algorithm
from coachlite.training.callbacks import Callbacks, Run

log = logging.getLogger(__name__)

REFRESH_SECONDS = 0.25


class Every:
    """Tracks a periodic task, which is due at each multiple of `steps`. With 0 or None, it is never due."""

    def __init__(self, steps: int | None, last: int = 0) -> None:
        self.steps = steps
        self.done_at(last)

    def done_at(self, step: int) -> None:
        self.last = step
        self.next = (step // self.steps + 1) * self.steps if self.steps else math.inf


class Reporter:
    recorder: Recorder  # `opened` sets this attribute and the next two
    progress: Progress
    handle: Run

    def __init__(self, agent: Algorithm, folder: RunFolder, summary: Summary, callbacks: Callbacks) -> None:
        self.agent, self.folder, self.summary, self.callbacks = agent, folder, summary, callbacks
        self.parameters = parameters = agent.tuning_parameters
        # The run's elapsed time includes the command's start-up, and any time used before a resume.
        self.started_at = (parameters.started_at or time.monotonic()) - summary.wall_time
        self._unseen_info_keys = set(parameters.env.info_keys if parameters.env else ())
        self._schedule, self._stopped_by_callback = parameters.schedule, False
        self._next_refresh = self._evaluating_since = 0.0
        self.restarts = Restarts(parameters.env.max_restarts if parameters.env else 0, self._count_restart)

    @contextlib.contextmanager
    def opened(
        self,
        total_steps: int,
        set_attribute: Callable[[str, Any], None],
        saved: dict[str, Any] | None,
        deadline: float | None,
    ) -> Iterator[None]:
        """Opens the logs and the progress display.

        On a resume this truncates the logs to their length at the checkpoint, so restore everything else
        first.
        """
        path, tensorboard = self.folder.path, self.parameters.visualization.tensorboard
        noting = self._noting_use
        actions = noting(self._stop), noting(self._log_value), noting(set_attribute)
        self.handle = Run(path, *actions, self.parameters.to_preset(), self.agent.step)
        self.recorder = Recorder(
            path,
            saved and saved["recorder"],
            tensorboard=tensorboard,
            keeps_rows=self.folder.checkpoints.has_gone_back,
            on_signals=self.callbacks.post_signals,
        )
        with contextlib.closing(self.recorder):
            self.progress = Progress(self.agent.step, total_steps, deadline)
            with contextlib.closing(self.progress):
                yield

    def episodes(self, episodes: Episodes) -> None:
        self.summary.episodes += len(episodes)
        self.recorder.episodes(episodes)
        self.progress.recent_returns.extend(episodes.returns.tolist())
        self._unseen_info_keys.difference_update(*episodes.info.values())
        self.callbacks.post("on_episode_end", episodes)
        self.callbacks.deliver()

    def evaluation(self, evaluation: Evaluation, episodes: list[Episode]) -> None:
        zeros = empty_sums(self.parameters.env.kpis)
        for episode in episodes:
            self.recorder.episode(dataclasses.replace(episode, info=zeros | episode.info))
        self.progress.evaluated(evaluation)
        self.summary.last_evaluation = evaluation
        self.callbacks.post("on_evaluation", [evaluation])

    def refresh(self, now: float, evaluation_steps: int | None = None) -> None:
        if evaluation_steps == 0:
            self._evaluating_since = now
        # A short evaluation shows no progress, only its result.
        is_brief = evaluation_steps is not None and now < self._evaluating_since + 4 * REFRESH_SECONDS
        if now >= self._next_refresh and not is_brief:
            self._next_refresh = now + REFRESH_SECONDS
            self.progress.refresh(self.agent.step, evaluation_steps)
            self.recorder.flush()

    def stop_reason(self) -> str | None:
        if self._stopped_by_callback:
            return "callback"
        target = self._schedule.stop_at_return
        return "stop_at_return" if target is not None and self.summary.last_reaches(target) else None

    def warn_of_unseen_info(self) -> None:
        if self._unseen_info_keys and self.summary.episodes:
            names = ", ".join(sorted(self._unseen_info_keys))
            log.warning("env.info_keys has %s, which no training episode's last info held.", names)

    def mark_inexact(self, why: str) -> None:
        log.warning("This resume is not exact: %s. All other state is restored.", why)
        self.summary.exact_resume = False
        self.folder.write_summary(self.summary)

    def _count_restart(self) -> None:
        self.summary.restarts += 1
        # The run is no longer reproducible, since a rerun's environment would not crash at the same step.
        self.summary.exact_resume = False

    def save_best(self, score: dict[str, Any]) -> None:
        self.folder.require_held()
        self.folder.checkpoints.save_best(self.agent._policy_state() | score)

    def save(self, training: dict[str, Any], *, updates: int, lacking: str | None) -> None:
        """Writes a checkpoint with the policy, the trainer's state and the reporter's state.

        `lacking` describes any state that is missing from `training` because it could not be read.
        """
        self.folder.require_held()
        step, recorder = self.agent.step, self.recorder.get_state()
        counts = {
            "steps": step,
            "updates": updates,
            "wall_time": round(time.monotonic() - self.started_at, 3),
        }
        callbacks = self.callbacks.get_state()
        if self.callbacks.has_acted:
            lacking = "the state from before a callback failed"
        elif callbacks["lost"]:
            lacking = f"the state of {callbacks['lost'][0]}"
        training |= {
            "lacking": lacking,
            "amid_callback": self.callbacks.has_acted,
            "callbacks": callbacks,
            "stop_pending": self._stopped_by_callback and self.summary.status != "finished",
            "global_random": get_global_random(),
            "recorder": recorder,
            "summary": self.summary.to_json() | counts,
        }
        # If this checkpoint is incomplete, keep the previous one too, since a resume may fall back on it.
        keep = max(self._schedule.keep_checkpoints, 2 if lacking else 1)
        self.folder.checkpoints.save(step, self.agent._policy_state(), training, keep)
        # Update the counts only after the save succeeds, so that the summary always matches a checkpoint.
        vars(self.summary).update(counts)
        self.folder.write_summary(self.summary)

    def set_state(self, saved: dict[str, Any]) -> None:
        self._stopped_by_callback = saved["stop_pending"]
        # Do not warn about missing `info_keys`, since an episode before the resume may have reported them.
        self._unseen_info_keys.clear()
        for name in self.callbacks.set_state(saved["callbacks"]):
            self.mark_inexact(f"the state of {name} could not be saved. It starts afresh")
        if saved["lacking"] and self.summary.exact_resume:
            self.mark_inexact(f"the checkpoint lacks {saved['lacking']}")

    # The methods below implement `run.stop()` and `run.log()`, which callbacks call.

    def _noting_use(self, function: Callable[..., None]) -> Callable[..., None]:
        """Wraps a function such as `run.stop`, so that a callback's use of it counts as a side effect."""

        def noted(*arguments: Any, **keywords: Any) -> None:
            self.callbacks.has_acted = True
            function(*arguments, **keywords)

        return noted

    def _stop(self) -> None:
        self._stopped_by_callback = True

    def _log_value(self, name: str, value: float) -> None:
        self.recorder.signals(self.agent.step, {f"callback/{name}": float(value)})
