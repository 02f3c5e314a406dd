"""Spreading the copies' starts over a long episode.

Copies that all begin in January, and each take a sixteenth of the run, would never meet the summer. So each
first plays at random up to a start of its own. Those steps are neither counted nor learned from.
"""

import logging
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.sections import EnvSettings, ScheduleSettings
from coachlite.environments.given import given_instance
from coachlite.environments.levels import is_bundled
from coachlite.environments.vector.collector import Collector
from coachlite.errors import PresetError
from coachlite.runs.results import Evaluation

log = logging.getLogger(__name__)

ORDINARY_EPISODE, LONG_EPISODE = 1000, 5000  # steps
_TRIAL_RUN = 5000  # steps
_SKIPPING_SHARE = 1 / 3  # of `budget_seconds`
MOST_GROUPS = 16  # of a batched environment's copies
_ENOUGH_MET = 0.95  # of an episode's steps


class Spread(NamedTuple):
    episode_steps: int = 0
    groups: int = 1  # of copies that share a start

    def starts(self, num_envs: int) -> np.ndarray:
        sizes = list(map(len, np.array_split(np.arange(num_envs), self.groups)))
        return np.repeat(np.arange(self.groups) * self.episode_steps // self.groups, sizes)


def is_long(episode_steps: int, steps_per_copy: float, *, may_stop_early: bool = False) -> bool:
    """Whether copies that all began at the beginning would meet the episode's parts unevenly.

    With `may_stop_early`, a time budget may end the run before a copy has taken its steps.
    """
    return episode_steps > min(steps_per_copy, ORDINARY_EPISODE if may_stop_early else LONG_EPISODE)


def forgets_earlier_parts(env: EnvSettings, agent: Any, schedule: ScheduleSettings) -> bool:
    """With one copy and no replay, each update sees only one part of a long episode.

    That does not matter in a run that is far too short to reach the other parts.
    """
    length = env.episode_steps or 0
    if env.num_envs > 1 or not isinstance(agent, RolloutAgentSettings):
        return False
    return max(LONG_EPISODE, agent.rollout_steps_per_env) < length <= 2 * schedule.total_steps


def planned_spread(env: EnvSettings, agent: Any, schedule: ScheduleSettings) -> Spread:
    """How a new run spreads its copies. `agent` is the preset's section."""
    length = env.episode_steps or 0
    if forgets_earlier_parts(env, agent, schedule):
        log.warning(
            "With one copy, each update sees only one part of an episode's %s steps. If the parts differ, "
            "as seasons do, the policy will suit only the latest. Set env.num_envs to 4, or use an agent "
            "with replay, such as DQN or SAC. If all parts are alike, set env.episode_steps to 0.",
            f"{length:,}",
        )
    each = schedule.total_steps / env.num_envs
    if env.num_envs == 1 or not is_long(length, each, may_stop_early=bool(schedule.budget_seconds)):
        return Spread()
    if env.batched and (remedy := _how_to_divide(env)):
        if env.strict and length > max(each, ORDINARY_EPISODE):
            raise PresetError(
                f"An episode has {length:,} steps, and each copy of this vector environment would take only "
                f"its first {each:,.0f}. For them to begin at different steps, it must be made several "
                f"times: {remedy}. Or lower env.num_envs, or if all parts are alike, set env.episode_steps "
                "to 0."
            )
        return Spread()
    spread = Spread(length, min(env.num_envs, MOST_GROUPS) if env.batched else env.num_envs)
    log.info(
        "An episode has %s steps, so the copies begin spread over it, after up to %s steps of random play "
        "that are not counted. env.episode_steps: 0 turns this off.",
        f"{length:,}",
        f"{spread.starts(env.num_envs).max():,}",
    )
    return spread


def is_trial(episode_steps: int, run_steps: int) -> bool:
    """A run of a few steps only tries things out, and need not reach the end of an ordinary episode."""
    return episode_steps <= ORDINARY_EPISODE and run_steps < _TRIAL_RUN


def _how_to_divide(env: EnvSettings) -> str | None:
    """How to let several instances of a batched environment be open at once, or None if they can."""
    if given_instance(env.level) is not None:
        return "give its class or a function in place of the instance"
    if env.shared_state == "none" or is_bundled(env):
        return None
    return "let several run side by side, and set env.shared_state to none"


def skip_to_starts(collector: Collector, env: EnvSettings, budget_seconds: float | None) -> Iterator[None]:
    """Plays the copies to their starts, and yields after each stretch so that the caller can stop.

    This is needed in a new run, and after a resume that could not restore the copies.
    """
    deadline = time.monotonic() + _SKIPPING_SHARE * (budget_seconds or math.inf)
    may_skip = not (env.resume == "restart" and collector.steps)  # `restart` rules out replaying on resume
    while may_skip and collector.starts.to_skip.any() and time.monotonic() <= deadline:
        collector.skip()
        yield
    collector.starts.to_skip[:] = 0


def warn_of_unmet_steps(env: EnvSettings, collector: Collector, last: Evaluation | None) -> None:
    """Warns at a run's end if its copies, taken together, have not covered a whole episode."""
    each = collector.steps // env.num_envs
    evaluated = last and not (last.cut_episodes or env.evaluation_kwargs) and last.mean_length
    length = int(collector.starts.episode_steps or env.episode_steps or evaluated or 0)
    if each >= length or is_trial(length, collector.steps) or is_bundled(env):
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
    if collector.starts.episode_steps and env.batched and env.num_envs > MOST_GROUPS:
        return f"Train for longer, or set env.num_envs to {MOST_GROUPS}"
    if env.episode_steps is None and (collector.ages == collector.steps // env.num_envs).all():
        return f"Set env.episode_steps to {length:,}"  # loading did not find the length
    return "Train for longer, or set env.num_envs to 1 and use an agent with replay, such as DQN or SAC"
