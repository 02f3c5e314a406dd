"""Measuring how long an episode is, and the defaults that follow where it is long or has no end."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.document import Document
from coachlite.config.sections import LONGEST_EPISODE, SHORT_CAP, EnvSettings, ScheduleSettings
from coachlite.environments.factory import EnvFactory
from coachlite.environments.given import given_instance
from coachlite.environments.levels import declared_time_limit, is_bundled
from coachlite.environments.probe import CopyId, Probe, without_side_effects
from coachlite.environments.shared_state import count_copies
from coachlite.environments.vector.time_step import SKIPPED_AT_ONCE
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import UserCodeError
from coachlite.loading.stored import Sections
from coachlite.system.seeds import derive_seed, globals_seeded
from coachlite.training.long_episodes import (
    LONG_EPISODE,
    ORDINARY_EPISODE,
    forgets_earlier_parts,
    is_long,
    is_trial,
)

log = logging.getLogger(__name__)

_MEASURING_SECONDS, _MEASURING_SHARE = 30.0, 0.1  # the share is of `schedule.budget_seconds`
_COPIES = 4, 2  # for an agent without replay, in order of preference


class Measured(NamedTuple):
    steps: int
    has_ended: bool


def found_episode_length(factory: EnvFactory, schedule: ScheduleSettings, agent: Any) -> Sections:
    """The changes to a new run's preset. It records a long episode's length, for its seeds and trials."""
    env = factory.settings
    if not (_is_worth_measuring(env, schedule) and (measured := measure_episode(factory, schedule, agent))):
        return {}
    length = measured.steps if measured.has_ended else declared_time_limit(env)
    if length is None:
        return defaults_without_end(env, schedule, measured.steps)
    matters = is_long(
        length, schedule.total_steps / env.num_envs, may_stop_early=bool(schedule.budget_seconds)
    )
    return (
        {"env": {"episode_steps": length}} if matters and not is_trial(length, schedule.total_steps) else {}
    )


def defaults_without_end(env: EnvSettings, schedule: ScheduleSettings, steps_played: int) -> Sections:
    """The defaults for an episode that random play has not ended, with a warning that names the remedy."""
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


def copies_to_try(
    factory: EnvFactory, schedule: ScheduleSettings, agent: Any, document: Document
) -> Iterator[dict[str, Any]]:
    """Defaults with several copies, the best first, if one would not do and the user named no number."""
    env = factory.settings
    is_fixed = env.batched or env.resume == "restart" or given_instance(env.level) is not None
    is_chosen = document.value("env.num_envs") is not None
    if is_fixed or is_chosen or not forgets_earlier_parts(env, agent, schedule):
        return
    ids = [CopyId(number, RunPhase.TRAIN) for number in range(max(_COPIES))] + [CopyId(0, RunPhase.TEST)]
    most = limit[0] if (limit := count_copies(factory, ids)) else len(ids)
    for copies in _COPIES:
        if copies < most:
            yield {"env.num_envs": copies}
        elif copies == most and not document.value("schedule.evaluate_every"):
            yield {"env.num_envs": copies, "schedule.evaluate_every": 0}


def _is_worth_measuring(env: EnvSettings, schedule: ScheduleSettings) -> bool:
    if env.episode_steps is not None or env.resume == "restart":
        return False
    if schedule.total_steps <= ORDINARY_EPISODE or is_bundled(env):
        return False
    is_short = (declared_time_limit(env) or math.inf) <= LONG_EPISODE
    return env.num_envs > 1 or not (is_short or given_instance(env.level) is not None)


def measure_episode(factory: EnvFactory, schedule: ScheduleSettings, agent: Any) -> Measured | None:
    """One episode of random play, for as long as there is time. None if the environment fails."""
    env = factory.settings
    seconds, least_steps = _MEASURING_SECONDS, 0
    if schedule.budget_seconds:
        seconds = _MEASURING_SHARE * schedule.budget_seconds
    elif env.num_envs > 1 or isinstance(agent, RolloutAgentSettings):
        # The length decides what is learned, so measuring may take as long as training's own steps will.
        least_steps = schedule.total_steps // (env.num_envs if env.batched else env.num_workers or 1)
    seed, steps = derive_seed(factory.seed, "episode length"), 0
    factory = factory.replace(seed=seed)
    with (
        without_side_effects(),
        globals_seeded(seed),
        contextlib.suppress(UserCodeError),  # training meets the failure too, and reports it
        Probe(factory, seed, in_worker=factory.needs_isolation) as probe,
    ):
        episode_seed = derive_seed(seed, "episode", 0, 0)
        probe.reset(episode_seed)
        deadline = time.monotonic() + seconds
        while (
            not probe.is_over
            and steps < LONGEST_EPISODE
            and (steps < least_steps or time.monotonic() < deadline)
        ):
            # The stretches start short and double, since a step may be slow.
            steps += probe.skip(derive_seed(episode_seed, "skip", steps), min(steps + 1, SKIPPED_AT_ONCE))
        return Measured(steps, has_ended=probe.is_over)
    return None
