"""Measuring how long an episode is, and the defaults that follow where it is long or has no end."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.document import Document
from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP, TuningParameters
from coachlite.environments.factory import EnvFactory
from coachlite.environments.given import given_instance
from coachlite.environments.levels import declared_time_limit, is_bundled
from coachlite.environments.probe import CopyId, Probe, without_side_effects
from coachlite.environments.shared_state import count_copies
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import UserCodeError
from coachlite.loading.copy_limits import changed
from coachlite.loading.stored import Sections
from coachlite.runs.folder import RunFolder
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.training.long_episodes import (
    LONG_EPISODE,
    ORDINARY_EPISODE,
    forgets_earlier_parts,
    is_long,
    is_trial,
)

log = logging.getLogger(__name__)

_MEASURING_SECONDS, _MEASURING_SHARE = 30.0, 0.1  # the second of `budget_seconds`
_COPIES = 4, 2  # for an agent without replay, in order of preference


class Measured(NamedTuple):
    steps: int
    has_ended: bool


def with_episode_length(parameters: TuningParameters) -> TuningParameters:
    """The run's preset records a length that matters, so that seeds and trials need not measure it again."""
    env = parameters.env
    if not (_is_worth_measuring(parameters) and (measured := measure_episode(parameters))):
        return parameters
    length = measured.steps if measured.has_ended else declared_time_limit(env)
    if length is None:
        for section, values in defaults_without_end(parameters, measured.steps).items():
            parameters = changed(parameters, section, **values)
    elif is_long(length, parameters.env, parameters.schedule) and not is_trial(
        length, parameters.schedule.total_steps
    ):
        parameters = changed(parameters, "env", episode_steps=length)
    return parameters


def defaults_without_end(parameters: TuningParameters, steps_played: int) -> Sections:
    """For an episode that random play has not ended. The user hears the remedy before the run begins."""
    env, schedule = parameters.env, parameters.schedule
    if steps_played < LONGEST_EPISODE:
        if steps_played >= SHORT_CAP:
            log.warning(
                "No episode ended in %s steps of random play. If episodes do end, set env.episode_steps to "
                "their length, so that the run can meet all of one. If they never do, set "
                "env.max_episode_steps, since a score that is cut off decides nothing.",
                f"{steps_played:,}",
            )
        return {}
    if env.evaluation_kwargs or env.max_episode_steps or not schedule.evaluation_episodes:  # nothing is cut
        return {"env": {"episode_steps": 0}}
    limit = schedule.evaluation_step_limit or SHORT_CAP
    log.warning(
        "No episode ended in %s steps of random play, so evaluation cuts its episodes off at %s steps "
        "(schedule.evaluation_step_limit). Such a score decides no `best` checkpoint and no trial. To judge "
        "by episodes of that length, set env.max_episode_steps to %d.",
        f"{LONGEST_EPISODE:,}",
        f"{limit:,}",
        limit,
    )
    return {"env": {"episode_steps": 0}, "schedule": {"evaluation_step_limit": limit}}


def copies_to_try(parameters: TuningParameters, document: Document) -> Iterator[dict[str, Any]]:
    """Defaults with several copies, the best first, where the user named no number and one would not do."""
    env = parameters.env
    is_fixed = env.batched or env.resume == "restart" or given_instance(env.level) is not None
    is_chosen = document.value("env.num_envs") is not None
    if is_fixed or is_chosen or not forgets_earlier_parts(env, parameters.agent, parameters.schedule):
        return
    ids = [CopyId(number, RunPhase.TRAIN) for number in range(max(_COPIES))] + [CopyId(0, RunPhase.TEST)]
    most = limit[0] if (limit := count_copies(EnvFactory.of(parameters), ids)) else len(ids)
    for copies in _COPIES:
        if copies < most:
            yield {"env.num_envs": copies}
        elif copies == most and not document.value("schedule.evaluate_every"):
            yield {"env.num_envs": copies, "schedule.evaluate_every": 0}


def _is_worth_measuring(parameters: TuningParameters) -> bool:
    env, run_dir = parameters.env, parameters.run_dir
    if env.episode_steps is not None or (run_dir and RunFolder(run_dir).holds_run()):
        return False
    if parameters.schedule.total_steps <= ORDINARY_EPISODE or env.resume == "restart" or is_bundled(env):
        return False
    is_short = (declared_time_limit(env) or math.inf) <= LONG_EPISODE
    return env.num_envs > 1 or not (is_short or given_instance(env.level) is not None)


def measure_episode(parameters: TuningParameters) -> Measured | None:
    """One episode of random play, for as long as there is time. None if the environment fails."""
    env, schedule = parameters.env, parameters.schedule
    seconds, least_steps = _MEASURING_SECONDS, 0
    if schedule.budget_seconds:
        seconds = _MEASURING_SHARE * schedule.budget_seconds
    elif env.num_envs > 1 or isinstance(parameters.agent, RolloutAgentSettings):
        # The policy depends on the answer, so slow steps may take as long here as they will in training.
        least_steps = schedule.total_steps // (env.num_envs if env.batched else env.num_workers or 1)
    seed, steps = derive_seed(parameters.seed, "episode length"), 0
    factory = EnvFactory.of(parameters).replace(seed=seed)
    with (
        without_side_effects(),
        globals_seeded(seed),
        contextlib.suppress(UserCodeError),  # training meets the failure too, and reports it
        Probe(factory, seed, in_worker=factory.needs_isolation) as probe,
    ):
        probe.reset(seed)
        deadline = time.monotonic() + seconds
        while (
            not probe.is_over
            and steps < LONGEST_EPISODE
            and (steps < least_steps or time.monotonic() < deadline)
        ):
            probe.step()
            steps += 1
        return Measured(steps, has_ended=probe.is_over)
    return None
