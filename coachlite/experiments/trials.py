"""Running a study's trials: each is a job, which its evaluations may get pruned."""

import json
import logging
import math
from collections.abc import Iterator
from typing import Any

from coachlite.config.sections import ScheduleSettings
from coachlite.errors import PresetError, RunError
from coachlite.experiments.jobs import Checked, Ended, Job
from coachlite.experiments.pool import Pool, Slots
from coachlite.experiments.scores import CUT
from coachlite.experiments.search_space import as_stored, draw
from coachlite.experiments.study import Study, import_optuna
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Evaluation
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

TRIALS_BEFORE_PRUNING = 5
_MOST_ENDLESS_TRIALS = 5
SHARE_BEFORE_PRUNING = 0.3  # of a trial's steps, since a slow start says little


class Trials:
    """All have the preset's seed, so that they differ by their values alone."""

    def __init__(self, study: Study, record: Any) -> None:
        """`record` is Optuna's study."""
        self.study, self.record, self.optuna = study, record, import_optuna()
        self.states = self.optuna.trial.TrialState
        self.schedules: dict[Job, ScheduleSettings] = {}  # each trial's own, since it may be searched
        self.open: dict[Job, Any] = {}
        self._endless_trials = 0
        record.pruner = self.optuna.pruners.MedianPruner(n_startup_trials=TRIALS_BEFORE_PRUNING)

    def run(self, slots: Slots) -> None:
        if not self.record.trials and self.study.own_values.keys() == self.study.space.keys():
            self.record.enqueue_trial(as_stored(self.study.space, self.study.own_values))
        unfinished = self.record.get_trials(states=[self.states.RUNNING])
        for trial in unfinished:
            if (folder := self.study.trial_folder(trial.number)).is_training():
                raise PresetError(f"Another trainer is using {folder.path}.")
        done = sum(trial.state.is_finished() for trial in self.record.trials)
        total = max(self.study.trials, done + len(unfinished))
        with Pool(slots, self.study.folder.path, noun="trials", total=total, done=done) as pool:
            for job, event in pool.events(self._jobs(unfinished, total - done - len(unfinished))):
                if job not in self.open:  # it was pruned, and is saving
                    if isinstance(event, Ended):
                        _mark_pruned(RunFolder(job.run_dir))
                elif isinstance(event, Checked):
                    self.schedules[job] = ScheduleSettings(**event.preset["schedule"])
                elif isinstance(event, Ended):
                    self._conclude(job, event)
                elif isinstance(event, Evaluation) and self._lags(job, event):
                    score = self.study.objective.text(self.study.score(event) or 0)
                    self._tell(job, self.states.PRUNED, f"at step {event.step:,}, with {score}")
                    if job in pool.running:
                        pool.running[job].stop()

    def _jobs(self, unfinished: list[Any], new: int) -> Iterator[Job]:
        # Only the confirming seeds need a verdict.
        preset = self.study.base | {"schedule": self.study.base["schedule"] | {"verdict": False}}
        for earlier in [*unfinished, *[None] * new]:
            trial = self.optuna.Trial(self.record, earlier._trial_id) if earlier else self.record.ask()
            # Seeded by the trial, so that a resumed study neither repeats nor changes its draws.
            seed = derive_seed(self.study.parameters.seed, "trial", trial.number)
            self.record.sampler = self.optuna.samplers.TPESampler(seed=seed)
            values = draw(trial, self.study.space)
            job = Job(self.study.trial_folder(trial.number).path, preset, values)
            self.open[job] = trial
            log.info("%s: %s", job.name, describe(values))
            yield job

    def _lags(self, job: Job, evaluation: Evaluation) -> bool:
        trial, schedule = self.open[job], self.schedules[job]
        if (score := self.study.score(evaluation)) is None or not schedule.evaluate_every:
            return False
        # By ordinal, since the steps themselves depend on the number of environments.
        period = self.study.parameters.schedule.evaluate_every or schedule.evaluate_every
        ordinal = evaluation.step // period
        if ordinal not in self.record.trials[trial.number].intermediate_values:  # a resume may repeat one
            trial.report(score, ordinal)
        is_midway = SHARE_BEFORE_PRUNING <= evaluation.step / schedule.total_steps < 1
        return is_midway and not evaluation.reaches(schedule.stop_at_return) and trial.should_prune()

    def _conclude(self, job: Job, ended: Ended) -> None:
        summary = RunFolder(job.run_dir).read_summary() if ended.status == "finished" else None
        evaluation = summary.last_evaluation if summary else None
        score = self.study.score(evaluation)
        if summary and evaluation and score is not None and math.isfinite(score):
            self.open[job].set_user_attr("return", evaluation.mean_return)
            self.open[job].set_user_attr("steps", summary.steps)
            self._tell(job, self.states.COMPLETE, f"with {self.study.objective.text(score)}", score)
        else:
            # The user wrote no --set, and a failed trial is never resumed.
            reason = ended.reason.replace("--set: ", "").partition("\nThe run is saved")[0]
            reason = CUT if evaluation and evaluation.cut_episodes else reason
            reason = reason or f"it ended with no {self.study.objective.name}"
            self.open[job].set_user_attr("error", reason)
            self._tell(job, self.states.FAIL, reason)
            if summary and reason == CUT and not summary.episodes:
                self._note_endless_trial()

    def _note_endless_trial(self) -> None:
        """If the task has no end, the remaining trials would all fail too."""
        self._endless_trials += 1
        has_score = self.record.get_trials(states=[self.states.COMPLETE])
        if self._endless_trials >= _MOST_ENDLESS_TRIALS and not has_score:
            raise RunError(
                f"No episode ended in {self._endless_trials} trials, so none has a score, and the study "
                "stops. Set env.max_episode_steps, and start a new study."
            )

    def _tell(self, job: Job, state: Any, detail: str, score: float | None = None) -> None:
        self.record.tell(self.open.pop(job), score, state)
        if state == self.states.FAIL:
            log.warning("%s failed: %s", job.name, detail)
        else:
            log.info("%s %s %s", job.name, "finished" if score is not None else "was pruned", detail)


def _mark_pruned(folder: RunFolder) -> None:
    """The run itself knows only of a signal."""
    if (summary := folder.read_summary()) and summary.status == "interrupted":
        summary.stop_reason = "pruned"
        folder.write_summary(summary)


def describe(values: dict[str, Any]) -> str:
    texts = (f"{value:.3g}" if isinstance(value, float) else json.dumps(value) for value in values.values())
    return ", ".join(f"{key} {text}" for key, text in zip(values, texts, strict=True))
