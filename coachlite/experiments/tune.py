"""Runs a study's trials, and confirms the best trial's score on fresh seeds."""

import json
import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from coachlite.config.sections import ScheduleSettings
from coachlite.config.yaml_files import to_yaml
from coachlite.environments.factory import EnvFactory
from coachlite.errors import PresetError, RunError
from coachlite.experiments.jobs import Ended, Job, JobPool, JobsInterrupted, Slots, require_independent_runs
from coachlite.experiments.seeds import SeedRun, score_text, score_texts, train_to_score
from coachlite.experiments.study import Objective, Study, as_stored, draw, from_stored
from coachlite.loading.load import load_preset
from coachlite.migrations.summaries import is_trial_score_cut
from coachlite.runs.files import write_bytes
from coachlite.runs.folder import RunFolder
from coachlite.runs.results import Evaluation
from coachlite.system.seeds import derive_seed
from coachlite.training.tracking.tracker import installed_trackers

log = logging.getLogger(__name__)

TRIALS_BEFORE_PRUNING = 5
SHARE_BEFORE_PRUNING = 0.3  # a trial is not pruned until it has run this share of its steps
_MAX_ENDLESS_TRIALS = 5
_CUT = (
    "its evaluation was cut off before the episodes' end, so it has no score. Set env.max_episode_steps, "
    "or allow more steps or time"
)


class Trials:
    """Runs a study's trials. All trials use the preset's seed, so only the searched values differ."""

    def __init__(self, study: Study, record: Any) -> None:
        """`study` is coachlite's `Study`, and `record` is the Optuna study that stores its trials."""
        self.study, self.record, self.optuna = study, record, study.optuna
        self.states = self.optuna.trial.TrialState
        self.open: dict[Job, Any] = {}  # Optuna's trial for each job that has no result yet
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
        with JobPool(slots, self.study.folder.path, noun="trials", total=total, done=done) as pool:
            for job, event in pool.events(self._jobs(unfinished, total - done - len(unfinished))):
                if job not in self.open:  # the trial was pruned, and is still saving its run
                    if isinstance(event, Ended):
                        _mark_pruned(RunFolder(job.run_dir))
                elif isinstance(event, Ended):
                    self._conclude(job, event)
                elif isinstance(event, Evaluation) and self._should_prune(job, event):
                    score = self.study.objective.text(self.study.score(event))
                    self._tell(job, self.states.PRUNED, f"at step {event.step:,}, with {score}")
                    if job in pool.running:
                        pool.running[job].stop()

    def _jobs(self, unfinished: list[Any], new: int) -> Iterator[Job]:
        # Trials skip the final comparison with baselines. Only the best trial's confirmation runs need it.
        preset = self.study.base | {"schedule": self.study.base["schedule"] | {"verdict": False}}
        for earlier in [*unfinished, *[None] * new]:
            trial = self.optuna.Trial(self.record, earlier._trial_id) if earlier else self.record.ask()
            # The sampler is seeded for each trial, so that a resumed study draws the same values.
            seed = derive_seed(self.study.parameters.seed, "trial", trial.number)
            self.record.sampler = self.optuna.samplers.TPESampler(seed=seed)
            values = draw(trial, self.study.space)
            job = Job(self.study.trial_folder(trial.number).path, preset, values)
            self.open[job] = trial
            log.info("%s: %s", job.name, describe(values))
            yield job

    def _should_prune(self, job: Job, evaluation: Evaluation) -> bool:
        # The search may vary `schedule`, so the trial's values are applied over the study's schedule.
        searched = {key.removeprefix("schedule."): value for key, value in job.overrides.items()}
        own = {key: searched.get(key, value) for key, value in self.study.base["schedule"].items()}
        trial, schedule = self.open[job], ScheduleSettings(**own).completed()
        if (score := self.study.score(evaluation)) is None or not schedule.evaluate_every:
            return False
        # Trials are compared by evaluation number, since an evaluation's exact step depends on env.num_envs.
        period = self.study.parameters.schedule.evaluate_every or schedule.evaluate_every
        ordinal = evaluation.step // period
        # A resumed trial may repeat an evaluation that it has already reported.
        if ordinal not in self.record.trials[trial.number].intermediate_values:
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
            # Remove the mentions of --set and of resuming from the message, as neither applies to a trial.
            reason = ended.reason.replace("--set: ", "").partition("\nThe run is saved")[0]
            reason = _CUT if evaluation and evaluation.cut_episodes else reason
            reason = reason or f"it ended with no {self.study.objective.name}"
            self.open[job].set_user_attr("error", reason)
            self._tell(job, self.states.FAIL, reason)
            if summary and reason == _CUT and not summary.episodes:
                self._note_endless_trial()

    def _note_endless_trial(self) -> None:
        """Stops the study if episodes seem never to end, since the remaining trials would fail too."""
        self._endless_trials += 1
        has_score = self.record.get_trials(states=[self.states.COMPLETE])
        if self._endless_trials >= _MAX_ENDLESS_TRIALS and not has_score:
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
    """Sets the summary's stop reason to `pruned`. The run itself knows only that a signal stopped it."""
    if (summary := folder.read_summary()) and summary.status == "interrupted":
        summary.stop_reason = "pruned"
        folder.write_summary(summary)


def describe(values: dict[str, Any]) -> str:
    texts = (f"{value:.3g}" if isinstance(value, float) else json.dumps(value) for value in values.values())
    return ", ".join(f"{key} {text}" for key, text in zip(values, texts, strict=True))


_STATUSES = {"COMPLETE": "finished", "PRUNED": "pruned", "FAIL": "failed"}


@dataclass(frozen=True)
class Trial:
    number: int
    status: str
    values: dict[str, Any]
    score: float | None  # the objective's value; None unless the trial finished
    steps: int | None
    error: str | None


@dataclass(frozen=True)
class Result:
    run_dir: str
    best_preset: str
    best_trial: int
    best_values: dict[str, Any]
    # The best trial's return. It is optimistic, because picking the best of many trials favours lucky ones.
    search_return: float | None
    confirmed_return: float | None  # the mean return over fresh seeds, or None if any seed failed
    confirmation_seeds: list[int]
    confirmation_returns: list[float | None]
    trials: list[Trial]
    objective: str  # `return`, or a KPI
    direction: str
    # The next three fields match `search_return`, `confirmed_return` and `confirmation_returns`, but measure
    # the objective, which may be a KPI.
    search_score: float | None
    confirmed_score: float | None
    confirmation_scores: list[float | None]
    cut_seeds: list[int]  # seeds that have no score because their evaluation was cut off

    def __str__(self) -> str:
        objective = Objective(None if self.objective == "return" else self.objective)
        counts = Counter(trial.status for trial in self.trials)
        texts = score_texts(self.confirmation_seeds, self.confirmation_scores, self.cut_seeds, objective.text)
        each_seed = ", ".join(map("seed {}: {}".format, self.confirmation_seeds, texts))
        best = "highest" if self.direction == "maximize" else "lowest"
        lines = [
            f"Trials: {', '.join(f'{counts[status]} {status}' for status in _STATUSES.values())}",
            f"Best: trial-{self.best_trial}, with {describe(self.best_values)}",
            f"{objective.kpi or 'Return'} in the search: {objective.text(self.search_score)} "
            f"(the {best} of all trials, so it is optimistic)",
            f"Confirmed {objective.name}: {objective.text(self.confirmed_score)} "
            f"(the mean on fresh seeds; {each_seed})",
            objective.kpi and f"Confirmed return: {score_text(self.confirmed_return)}",
            f"Preset: {self.best_preset}",
        ]
        return "\n".join(filter(None, lines))


def run_study(study: Study, slots: Slots) -> Result:
    installed_trackers(study.parameters.visualization)  # raises early if a tracker is not installed
    require_independent_runs(EnvFactory.of(study.parameters), slots.jobs)
    objective = study.objective
    with study.opened() as record:
        log.info("Searching %s in %s", ", ".join(study.space), study.folder.path)
        Trials(study, record).run(slots)
        trials = [_trial(study, trial) for trial in record.trials if trial.state.is_finished()]
        best = _best(trials, objective)
        search_return = record.trials[best.number].user_attrs.get("return", best.score)

        preset = load_preset(study.base, overrides=best.values).to_preset()
        first_seed = preset.pop("seed") + 1
        seeds = list(range(first_seed, first_seed + study.confirmations))
        _write_best(study, preset, best, "Its score is not confirmed yet.")
        runs = _confirm(study, preset, best, seeds, slots)
        returns = [run.evaluation.score if run.evaluation else None for run in runs]
        scores = [study.score(run.evaluation) for run in runs]
        confirmed, cut = _mean(scores), [run.seed for run in runs if run.is_cut]
        if confirmed is None:
            outcome = "an evaluation was cut off" if cut else "a seed failed"
        else:
            outcome = f"the mean {objective.name} was {objective.text(confirmed)}"
        _write_best(study, preset, best, f"On the fresh seeds {', '.join(map(str, seeds))}, {outcome}.")
    return Result(
        run_dir=str(study.folder.path),
        best_preset=str(study.best_preset),
        best_trial=best.number,
        best_values=best.values,
        search_return=search_return,
        confirmed_return=_mean(returns),
        confirmation_seeds=seeds,
        confirmation_returns=returns,
        trials=trials,
        objective=objective.name,
        direction=objective.direction,
        search_score=best.score,
        confirmed_score=confirmed,
        confirmation_scores=scores,
        cut_seeds=cut,
    )


def _best(trials: list[Trial], objective: Objective) -> Trial:
    """Returns the best trial. Ties are common at the maximum return, and go to the trial with fewer steps."""
    if not (finished := [trial for trial in trials if trial.score is not None]):
        raise RunError(f"None of the {len(trials)} trials finished. The last failed with: {trials[-1].error}")
    if objective.kpi and not any(trial.score for trial in finished):
        log.warning(
            "Every trial's %s is 0, so trials cannot be ranked. Does `info` hold that key?", objective.kpi
        )
    sign = 1 if objective.direction == "maximize" else -1
    return max(finished, key=lambda trial: (sign * (trial.score or 0), -(trial.steps or 0)))


def _mean(of_seeds: list[float | None]) -> float | None:
    """Returns the mean of the seeds' scores, or None if any seed has no score."""
    known = [score for score in of_seeds if score is not None]
    return statistics.fmean(known) if len(known) == len(of_seeds) else None


def _trial(study: Study, stored: Any) -> Trial:
    status, notes = _STATUSES[stored.state.name], stored.user_attrs
    score = stored.value if status == "finished" else None
    values = from_stored(study.space, stored.params)
    if score is not None and is_trial_score_cut(study.trial_folder(stored.number).path):
        return Trial(stored.number, "failed", values, None, None, _CUT)
    return Trial(stored.number, status, values, score, notes.get("steps"), notes.get("error"))


def _write_best(study: Study, preset: dict[str, Any], best: Trial, remark: str) -> None:
    heading = f"# Trial {best.number}, the best of its study. {remark}\n"
    write_bytes(study.best_preset, (heading + to_yaml(preset)).encode())


def _confirm(
    study: Study, preset: dict[str, Any], best: Trial, seeds: list[int], slots: Slots
) -> list[SeedRun]:
    log.info("Confirming trial-%d on fresh seeds.", best.number)
    try:
        return train_to_score(preset, seeds, study.confirmation_folder(best.number).path, slots)
    # The error must tell the user to resume the whole study, not just the confirmation runs.
    except JobsInterrupted as interruption:
        raise JobsInterrupted(interruption.signal_number, study.folder.path) from None
