"""The return, or the KPI, by which a finished run is judged."""

from typing import NamedTuple

from coachlite.config.sections import TuningParameters
from coachlite.errors import PresetError, suggest
from coachlite.experiments.run import run
from coachlite.loading.load import load_preset
from coachlite.runs.markdown import figure
from coachlite.runs.results import Evaluation, Summary

CUT = (
    "its evaluation was cut off before the episodes' end, so it has no score. Set env.max_episode_steps, "
    "or allow more steps or time"
)


class Objective(NamedTuple):
    """What a study ranks its trials by: the mean of a KPI or, with none, the mean return."""

    kpi: str | None = None
    direction: str = "maximize"

    @property
    def name(self) -> str:
        return self.kpi or "return"

    def of(self, evaluation: Evaluation | None) -> float | None:
        if evaluation is None or evaluation.cut_episodes:
            return None
        return evaluation.kpis.get(self.kpi) if self.kpi else evaluation.mean_return

    def text(self, score: float) -> str:
        """A KPI is in the user's own units, so it may be of any size."""
        return figure(score) if self.kpi else f"{score:.2f}"

    def merit(self, score: float) -> float:
        """The higher, the better."""
        return score if self.direction == "maximize" else -score

    def require_in(self, parameters: TuningParameters) -> None:
        if self.kpi is not None and self.kpi not in (known := parameters.env.kpis):
            raise PresetError(
                f"--{self.direction}: env.kpis has no {self.kpi!r}{suggest(self.kpi, known)} "
                f"It has {', '.join(known) or 'none'}."
            )


def require_return(preset: object, parameters: TuningParameters) -> None:
    if parameters.env is None:
        raise PresetError(f"{preset}: there is no env to evaluate in, so there would be no return to report.")
    if not parameters.schedule.evaluation_episodes:
        raise PresetError(
            f"{preset}: schedule.evaluation_episodes is 0, so there would be no return to report."
        )


def final_evaluation(summary: Summary) -> Evaluation | None:
    if summary.stop_reason != "stop_at_return":
        return summary.last_evaluation
    # That evaluation is the last because it was high, so it flatters the policy.
    parameters = load_preset(None, run_dir=summary.run_dir, evaluate=True)
    return run(parameters, num_episodes=parameters.schedule.evaluation_episodes)
