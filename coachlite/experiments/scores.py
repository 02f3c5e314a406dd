"""The return by which a finished run is judged."""

from coachlite.config.sections import TuningParameters
from coachlite.errors import PresetError
from coachlite.experiments.run import run
from coachlite.loading.load import load_preset
from coachlite.runs.results import Evaluation, Summary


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
