"""Recording a trained agent's episodes."""

import logging

from coachlite.config.sections import TuningParameters
from coachlite.errors import PresetError
from coachlite.experiments.recording import DatasetWriter
from coachlite.experiments.run import opened_agent
from coachlite.policy.exploration.behaviour import Behaviour
from coachlite.runs.results import Evaluation
from coachlite.system.seeds import derive_seed, stream
from coachlite.training.evaluator import Evaluator

log = logging.getLogger(__name__)


def collect(
    tuning_parameters: TuningParameters,
    dataset: DatasetWriter,
    num_episodes: int,
    *,
    stochastic: bool = False,
    epsilon: float = 0.0,
    noise: float = 0.0,
) -> Evaluation:
    if tuning_parameters.teams:
        raise PresetError("A dataset holds a single agent's steps, and this run has several.")
    actions = tuning_parameters.spaces.actions
    if noise and actions.kind != "continuous":
        raise PresetError(f"--noise is for continuous actions, and these are {actions.kind}. Use --epsilon.")
    seed = derive_seed(tuning_parameters.seed, "collect")
    dataset.algorithm = tuning_parameters.agent.type
    dataset.behaviour = Behaviour(
        actions, stream(seed, "actions"), stochastic=stochastic, epsilon=epsilon, noise=noise
    )
    with (
        opened_agent(tuning_parameters) as agent,
        Evaluator(agent, beside_training=False, observers=[dataset]) as evaluator,
    ):
        evaluation = evaluator.play(
            num_episodes, seed, exploration=dataset.behaviour, on_episode=lambda _: dataset.end_episode()
        )
    if actions.kind == "hybrid":
        log.info("No probabilities are recorded for actions with discrete and continuous parts.")
    elif not dataset.has_probabilities:
        log.info(
            "These actions have no probability density, so none was recorded. "
            "--noise without --stochastic gives real-valued actions one."
        )
    return evaluation
