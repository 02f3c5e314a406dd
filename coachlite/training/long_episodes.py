"""Spreading the copies' starts over a long episode.

Copies that all begin in January, and each take a sixteenth of the run, would never meet the summer. So each
first plays at random up to a start of its own. Those steps are neither counted nor learned from.
"""

import contextlib
import logging
import math
import time
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.sections import LONGEST_EPISODE, EnvSettings, TuningParameters
from coachlite.config.visualization import VisualizationSettings
from coachlite.environments.given import given_instance
from coachlite.environments.levels import declared_time_limit, is_bundled
from coachlite.environments.vector.collector import Collector
from coachlite.environments.vector.copies import LocalCopies
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.vector.restarts import Restarts
from coachlite.environments.vector.seeded import SeededCopies
from coachlite.environments.vector.time_step import SKIPPED_AT_ONCE, EpisodesCut
from coachlite.environments.vector.workers import WorkerCopies
from coachlite.errors import PresetError, UserCodeError
from coachlite.runs.results import Evaluation
from coachlite.system.seeds import derive_seed, globals_seeded

log = logging.getLogger(__name__)

_ORDINARY_EPISODE, _LONG_EPISODE = 1000, 5000  # steps
_FEW_EPISODES = (
    10  # of a copy. With no more long ones, the policy may forget one part while it learns another
)
_TRIAL_RUN = 5000  # steps. A shorter run need not reach the end of an ordinary episode
_MEASURING_SECONDS, _MOST_RUNS_MEASURED = 30.0, 100  # measuring takes at most 100 times the run's steps
_MEASURING_SHARE, _SKIPPING_SHARE = 0.1, 1 / 3  # of `budget_seconds`
_MOST_GROUPS = 16  # of a batched environment's copies
_ENOUGH_MET = 0.95  # of an episode's steps


class Spread(NamedTuple):
    episode_steps: int = 0
    groups: int = 1  # of copies that share a start

    def starts(self, num_envs: int) -> np.ndarray:
        sizes = list(map(len, np.array_split(np.arange(num_envs), self.groups)))
        return np.repeat(np.arange(self.groups) * self.episode_steps // self.groups, sizes)


def planned_spread(parameters: TuningParameters) -> Spread:
    """For a new run. It may play an episode in one more copy, so it comes before the others are made."""
    env, schedule = parameters.env, parameters.schedule
    if env.num_envs == 1:
        return Spread()
    length = _measured_if_worthwhile(parameters) if env.episode_steps is None else env.episode_steps
    each = schedule.total_steps / env.num_envs
    if schedule.budget_seconds:  # how many steps the time allows is not known yet
        is_long = length > min(each, _ORDINARY_EPISODE)
    else:
        is_long = length > min(each, max(_LONG_EPISODE, each / _FEW_EPISODES))
    if not is_long or (env.episode_steps is None and _is_trial(length, schedule.total_steps)):
        return Spread()
    if env.batched and (remedy := _how_to_divide(env)):
        if env.strict and length > max(each, _ORDINARY_EPISODE):
            raise PresetError(
                f"An episode has {length:,} steps, and each copy of this vector environment would take only "
                f"its first {each:,.0f}. For them to begin at different steps, it must be made several "
                f"times: {remedy}. Or lower env.num_envs, or if all parts are alike, set env.episode_steps "
                "to 0."
            )
        return Spread()
    spread = Spread(length, min(env.num_envs, _MOST_GROUPS) if env.batched else env.num_envs)
    log.info(
        "An episode has %s steps, so the copies begin spread over it, after up to %s steps of random play "
        "that are not counted. env.episode_steps: 0 turns this off.",
        f"{length:,}",
        f"{spread.starts(env.num_envs).max():,}",
    )
    return spread


def _is_trial(episode_steps: int, run_steps: int) -> bool:
    return episode_steps <= _ORDINARY_EPISODE and run_steps < _TRIAL_RUN


def _how_to_divide(env: EnvSettings) -> str | None:
    """None if several of this batched environment can be open at once already."""
    if given_instance(env.level) is not None:
        return "give its class or a function in place of the instance"
    if env.shared_state == "none" or is_bundled(env):
        return None
    return "let several run side by side, and set env.shared_state to none"


def _measured_if_worthwhile(parameters: TuningParameters) -> int:
    env, schedule = parameters.env, parameters.schedule
    if schedule.total_steps <= _ORDINARY_EPISODE or env.resume == "restart" or is_bundled(env):
        return 0
    if schedule.budget_seconds:
        return measured_length(parameters, _MEASURING_SHARE * schedule.budget_seconds) or 0
    # Where steps are slow, it may go on for as long as training will spend on them.
    side_by_side = env.num_envs if env.batched else env.num_workers or 1
    return measured_length(parameters, _MEASURING_SECONDS, schedule.total_steps // side_by_side) or 0


def measured_length(parameters: TuningParameters, seconds: float, least_steps: int = 0) -> int | None:
    """The steps of one episode of random play in a new copy. None if it fails.

    If it does not end in time, the declared time limit stands in, where there is one.
    """
    seed, length = derive_seed(parameters.seed, "episode length"), 0
    most_steps = min(LONGEST_EPISODE, _MOST_RUNS_MEASURED * parameters.schedule.total_steps)
    parameters = parameters.replace(seed=seed, visualization=VisualizationSettings())
    with (
        globals_seeded(seed),
        contextlib.suppress(UserCodeError, EpisodesCut),  # training meets the failure too, and reports it
        contextlib.closing(_one_copy(parameters)) as copy,
    ):
        copy.observe()
        deadline, steps = time.monotonic() + seconds, 1
        while length <= most_steps and (length < least_steps or time.monotonic() < deadline):
            skipped = copy.skip(np.full(copy.num_envs, steps))
            if skipped.ended_after[0]:
                return length + int(skipped.ended_after[0])
            if not skipped.steps[0]:
                return None
            length, steps = length + steps, min(2 * steps, SKIPPED_AT_ONCE)  # a step may be slow
        return declared_time_limit(parameters.env)
    return None


def _one_copy(parameters: TuningParameters) -> Any:
    env = parameters.env.model_copy(update={"num_envs": 1, "max_restarts": 0})
    alone = parameters.replace(env=env)
    if env.batched:
        return GymVector(alone, 1)
    if env.num_workers and (parameters.env.max_restarts or env.step_timeout):  # it may die or hang
        return SeededCopies(WorkerCopies(alone, 1, 1), env, alone.seed, Restarts(0))
    if env.index_kwarg and not env.num_workers:  # the agent's own copy is open, and has index 0
        kwargs = env.kwargs | {env.index_kwarg: 1}
        alone = alone.replace(env=env.model_copy(update={"kwargs": kwargs, "index_kwarg": None}))
    return SeededCopies(LocalCopies(alone, [0]), env, alone.seed)


class SkippingAhead:
    """Takes the copies to their starts: in a new run, and after a resume that could not bring them back."""

    def __init__(self, parameters: TuningParameters, collector: Collector) -> None:
        self._parameters, self._collector = parameters, collector
        self._deadline: float | None = None

    def advance(self) -> bool:
        """Returns False if they are to stay where they are."""
        starts, parameters = self._collector.starts, self._parameters
        now, seconds = time.monotonic(), parameters.schedule.budget_seconds or math.inf
        self._deadline = self._deadline or now + _SKIPPING_SHARE * seconds
        is_replay = parameters.env.resume == "restart" and self._collector.steps
        if now > self._deadline or is_replay:
            starts.to_skip[:] = 0
            return False
        self._collector.skip()
        return True


def warn_of_unmet_steps(parameters: TuningParameters, collector: Collector, last: Evaluation | None) -> None:
    """At a run's end, if it was too short for its copies to meet a whole episode between them."""
    env, each = parameters.env, collector.steps // parameters.env.num_envs
    evaluated = last and not (last.cut_episodes or env.evaluation_kwargs) and last.mean_length
    length = int(collector.starts.episode_steps or env.episode_steps or evaluated or 0)
    forgets = env.num_envs == 1 and isinstance(parameters.agent, RolloutAgentSettings)
    if forgets and each >= length > _LONG_EPISODE and not is_bundled(env):
        log.info(
            "With one copy, each update saw only one part of an episode's %s steps. If the parts differ, as "
            "seasons do, the policy may suit only some: set env.num_envs to 4 or more.",
            f"{length:,}",
        )
    if each >= length or _is_trial(length, collector.steps) or is_bundled(env):
        return
    met = collector.starts.steps_met(collector.ages, length)
    if met >= _ENOUGH_MET * length:
        return
    log.warning(
        "Training met only %s of an episode's %s steps, so the policy is untrained in the rest. %s.",
        f"{met:,}",
        f"{length:,}",
        _how_to_meet_all(env, collector, length),
    )


def _how_to_meet_all(env: EnvSettings, collector: Collector, length: int) -> str:
    if collector.steps < length:
        return f"Train for at least {length:,} steps"
    if collector.starts.episode_steps:
        shares_starts = env.batched and env.num_envs > _MOST_GROUPS
        return "Train for longer" + f", or set env.num_envs to {_MOST_GROUPS}" * shares_starts
    if env.episode_steps is None and (collector.ages == collector.steps // env.num_envs).all():
        return f"Set env.episode_steps to {length:,}"  # measuring gave up too soon
    return f"Train for longer, or set env.num_envs to {collector.steps // length:,}"
