"""Searching for a preset's best values, and confirming their score on seeds that took no part."""

import logging
import statistics
from dataclasses import dataclass
from typing import Any

from coachlite.config.yaml_files import to_yaml
from coachlite.errors import RunError
from coachlite.experiments.pool import JobsInterrupted, Slots
from coachlite.experiments.scores import CUT, Objective, final_evaluation
from coachlite.experiments.search_space import from_stored
from coachlite.experiments.seeds import train_seeds
from coachlite.experiments.study import Study
from coachlite.experiments.trials import Trials
from coachlite.loading.load import load_preset
from coachlite.loading.parallel_runs import require_independent_runs
from coachlite.runs.files import write_bytes
from coachlite.runs.results import Evaluation
from coachlite.training.tracking.tracker import require_trackers

log = logging.getLogger(__name__)

_STATUSES = {"COMPLETE": "finished", "PRUNED": "pruned", "FAIL": "failed"}


@dataclass(frozen=True)
class Trial:
    number: int
    status: str
    values: dict[str, Any]
    score: float | None  # in the objective; None unless it finished
    steps: int | None
    error: str | None


@dataclass(frozen=True)
class Result:
    run_dir: str
    best_preset: str
    best_trial: int
    best_values: dict[str, Any]
    search_return: float | None  # the best trial's; as the best of many, it flatters
    confirmed_return: float | None  # the mean over fresh seeds; None if any of them failed
    confirmation_seeds: list[int]
    confirmation_returns: list[float | None]
    trials: list[Trial]
    objective: str  # `return`, or a KPI
    direction: str
    search_score: float | None  # these three are the same as those above, but in the objective
    confirmed_score: float | None
    confirmation_scores: list[float | None]
    cut_seeds: list[int]  # those that confirm nothing, since their evaluation was cut


def tune(study: Study, slots: Slots) -> Result:
    require_trackers(study.parameters)  # or every trial would fail
    require_independent_runs(study.base, {}, slots.jobs)
    with study.opened() as record:
        log.info("Searching %s in %s", ", ".join(study.space), study.folder.path)
        Trials(study, record).run(slots)
        trials = [_trial(study, trial) for trial in record.trials if trial.state.is_finished()]
        finished = [trial for trial in trials if trial.score is not None]
        if not finished:
            raise RunError(
                f"None of the {len(trials)} trials finished. The last failed with: {trials[-1].error}"
            )
        objective = study.objective
        if objective.kpi and not any(trial.score for trial in finished):
            log.warning("Every trial's %s is 0, so it ranks none. Does `info` hold that key?", objective.kpi)
        # Where a task has a ceiling many reach it, and the quickest is the best.
        best = max(finished, key=lambda trial: (objective.merit(trial.score or 0), -(trial.steps or 0)))
        search_return = record.trials[best.number].user_attrs.get("return", best.score)
        preset = load_preset(study.base, overrides=best.values).to_preset()
        seeds = [preset["seed"] + offset for offset in range(1, study.confirmations + 1)]
        del preset["seed"]
        _write_best(study, preset, best, "Its score is not confirmed yet.")
        evaluations = _confirm(study, preset, best, seeds, slots)
        returns, scores = list(map(Objective().of, evaluations)), list(map(study.score, evaluations))
        confirmed = _mean(scores)
        cut = [seed for seed, each in zip(seeds, evaluations, strict=True) if each and each.cut_episodes]
        outcome = (
            ("an evaluation was cut off" if cut else "a seed failed")
            if confirmed is None
            else f"the mean {objective.name} was {objective.text(confirmed)}"
        )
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


def _mean(of_seeds: list[float | None]) -> float | None:
    known = [score for score in of_seeds if score is not None]
    return statistics.fmean(known) if len(known) == len(of_seeds) else None


def _trial(study: Study, stored: Any) -> Trial:
    status, notes = _STATUSES[stored.state.name], stored.user_attrs
    score = stored.value if status == "finished" else None
    values = from_stored(study.space, stored.params)
    # An earlier release gave such a trial a score.
    summary = study.trial_folder(stored.number).read_summary() if score is not None else None
    if summary and summary.last_evaluation and summary.last_evaluation.cut_episodes:
        return Trial(stored.number, "failed", values, None, None, CUT)
    return Trial(stored.number, status, values, score, notes.get("steps"), notes.get("error"))


def _write_best(study: Study, preset: dict[str, Any], best: Trial, verdict: str) -> None:
    heading = f"# Trial {best.number}, the best of its study. {verdict}\n"
    write_bytes(study.best_preset, (heading + to_yaml(preset)).encode())


def _confirm(
    study: Study, preset: dict[str, Any], best: Trial, seeds: list[int], slots: Slots
) -> list[Evaluation | None]:
    log.info("Confirming trial-%d on fresh seeds.", best.number)
    folder = study.confirmation_folder(best.number).path
    try:
        # A seed that trained for longer than the preset says would not confirm it.
        outcomes = train_seeds(preset, {}, seeds, folder, slots, resume=True, extend=False)
        summaries = {each.seed: each.summary for each in outcomes}
    except JobsInterrupted as interruption:
        raise JobsInterrupted(interruption.signal_number, study.folder.path) from None
    return [final_evaluation(summary) if summary else None for summary in map(summaries.get, seeds)]
