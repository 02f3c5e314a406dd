"""Starting the parallel copies of an environment at different steps of a long episode.

Suppose that an episode is a year long, and each copy plays only a month of it during the whole run. If all
copies began in January, training would never see the summer. So each copy first plays at random up to its own
starting step. Those skipped steps are neither counted nor learned from.
"""

import logging
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.agent import RolloutAgentSettings
from coachlite.config.env import EnvSettings
from coachlite.config.sections import ScheduleSettings
from coachlite.environments.given import given_instance
from coachlite.environments.levels import is_bundled
from coachlite.environments.vector.collector import Collector
from coachlite.environments.vector.time_step import SKIPPED_AT_ONCE, EpisodesCut, VectorEnvironment
from coachlite.errors import PresetError
from coachlite.runs.results import Evaluation

log = logging.getLogger(__name__)

# Episode lengths, in steps. An episode is ordinary up to the first, and long above the second.
ORDINARY_EPISODE, LONG_EPISODE = 1000, 5000
# A run with fewer steps than this is taken to be a quick test.
_TRIAL_RUN = 5000
# The largest share of `budget_seconds` that may be spent on skipping ahead to the starting steps.
_SKIPPING_SHARE = 1 / 3
# The largest number of different starting steps among the copies in a batched environment.
MOST_GROUPS = 16
_ENOUGH_COVERAGE = 0.95  # the share of an episode's steps that training must cover to avoid a warning


class Spread(NamedTuple):
    episode_steps: int = 0
    # The number of different starting steps. Each is shared by a group of copies of the environment.
    groups: int = 1

    def starts(self, num_envs: int) -> np.ndarray:
        sizes = list(map(len, np.array_split(np.arange(num_envs), self.groups)))
        return np.repeat(np.arange(self.groups) * self.episode_steps // self.groups, sizes)


def is_long(episode_steps: int, steps_per_copy: float, *, may_stop_early: bool = False) -> bool:
    """Whether the episode is so long that the copies of the environment should start at different steps.

    `may_stop_early` means that a time budget may end the run before each copy has taken `steps_per_copy`.
    """
    return episode_steps > min(steps_per_copy, ORDINARY_EPISODE if may_stop_early else LONG_EPISODE)


def forgets_earlier_parts(env: EnvSettings, agent: Any, schedule: ScheduleSettings) -> bool:
    """Whether each update would see only a short stretch of a long episode, so the agent forgets the rest.

    That happens with a single environment and no replay. The result is False if the run is too short to get
    halfway through the episode.
    """
    length = env.episode_steps or 0
    if env.num_envs > 1 or not isinstance(agent, RolloutAgentSettings):
        return False
    return max(LONG_EPISODE, agent.rollout_steps_per_env) < length <= 2 * schedule.total_steps


def planned_spread(env: EnvSettings, agent: Any, schedule: ScheduleSettings) -> Spread:
    """For a new run, chooses the step of a long episode at which each copy of the environment starts.

    `agent` is the preset's `agent` section.
    """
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
    """Whether the run is only a short test, which need not reach the end of an ordinary episode."""
    return episode_steps <= ORDINARY_EPISODE and run_steps < _TRIAL_RUN


def _how_to_divide(env: EnvSettings) -> str | None:
    """Returns None if several instances of this batched environment can be created.

    Otherwise returns advice on how to make that possible.
    """
    if given_instance(env.level) is not None:
        return "give its class or a function in place of the instance"
    if env.shared_state == "none" or is_bundled(env):
        return None
    return "let several run side by side, and set env.shared_state to none"


class SpreadCollector(Collector):
    """A collector that first advances each copy of the environment to its own starting step.

    It also tracks which steps of an episode training has covered. A copy's age is the number of steps in its
    current episode, skipped ones included.
    """

    def __init__(self, environments: VectorEnvironment, env: EnvSettings, spread: Spread) -> None:
        super().__init__(environments)
        # `_episode_steps` is 0 if all copies of the environment start at step 0.
        self._env, self._episode_steps = env, spread.episode_steps
        self.to_skip = spread.starts(env.num_envs)
        # For each environment, the number of steps that were skipped in its current episode.
        self._skipped = np.zeros(env.num_envs, np.int64)
        # The length of the longest past episode that was trained on from its first step.
        self._longest: float = 0
        # For each past episode whose beginning was skipped: the [start, stop) range of its steps that
        # training covered.
        self._trained_ages: list[list[int]] = []

    @property
    def _ages(self) -> np.ndarray:
        return (self.steps - self._began_at) // len(self._began_at)

    def skip_to_starts(self, budget_seconds: float | None) -> Iterator[None]:
        """Advances each environment to its starting step, yielding at intervals so the caller can stop.

        This is needed in a new run, and after a resume that could not restore the environments' state.
        """
        deadline = time.monotonic() + _SKIPPING_SHARE * (budget_seconds or math.inf)
        # With `resume: restart`, a resumed run begins its episodes at step 0, so it skips nothing.
        may_skip = not (self._env.resume == "restart" and self.steps)
        while may_skip and self.to_skip.any() and time.monotonic() <= deadline:
            self.skip()
            yield
        self.to_skip[:] = 0

    def skip(self) -> None:
        """Plays up to SKIPPED_AT_ONCE of the steps that each environment still has to skip.

        These steps count towards the episode's length and return, but are not training steps.
        """
        try:
            self.environments.observe()
            skipped = self.environments.skip(np.minimum(self.to_skip, SKIPPED_AT_ONCE))
        except EpisodesCut as cut:
            self._begin_episodes(cut.copies)
            return
        self.to_skip = np.maximum(self.to_skip - SKIPPED_AT_ONCE, 0)
        self._begin_episodes(np.flatnonzero(skipped.is_new))
        self._skipped += skipped.steps
        self._returns += skipped.returns
        self._began_at -= skipped.steps * len(self._began_at)

    def _begin_episodes(self, copies: np.ndarray) -> None:
        ages = (self.steps - self._began_at[copies]) // len(self._began_at)
        if self._episode_steps:
            skipped, self._skipped[copies], self.to_skip[copies] = self._skipped[copies], 0, 0
            self._trained_ages += np.column_stack([skipped, ages])[skipped > 0].tolist()
            ages = ages[skipped == 0]
        self._longest = max(self._longest, int(ages.max(initial=0)))
        super()._begin_episodes(copies)

    def _restart_episodes(self, copies: np.ndarray) -> None:
        places = (self._ages + self.to_skip)[copies]
        self._begin_episodes(copies)
        if self._episode_steps:
            # A restarted environment must skip ahead to the step that it had reached in its episode.
            self.to_skip[copies] = places

    def warn_of_uncovered_steps(self, last: Evaluation | None) -> None:
        """Warns at the end of a run if training never reached some of an episode's steps."""
        env = self._env
        evaluated = last and not (last.cut_episodes or env.evaluation_kwargs) and last.mean_length
        length = int(self._episode_steps or env.episode_steps or evaluated or 0)
        if self.steps // env.num_envs >= length or is_trial(length, self.steps) or is_bundled(env):
            return
        is_covered = np.arange(length) < self._longest
        for start, stop in [*self._trained_ages, *zip(self._skipped, self._ages, strict=True)]:
            is_covered[start:stop] = True
        if is_covered.sum() < _ENOUGH_COVERAGE * length:
            log.warning(
                "Training met only %s of an episode's %s steps, so the policy is untrained in the rest. %s.",
                f"{is_covered.sum():,}",
                f"{length:,}",
                self._how_to_cover(length),
            )

    def _how_to_cover(self, length: int) -> str:
        env = self._env
        if self.steps < length:
            return f"Train for at least {length:,} steps"
        if self._episode_steps and env.batched and env.num_envs > MOST_GROUPS:
            return f"Train for longer, or set env.num_envs to {MOST_GROUPS}"
        if env.episode_steps is None and (self._ages == self.steps // env.num_envs).all():
            # The episode length was not known in advance, so all environments started at step 0.
            return f"Set env.episode_steps to {length:,}"
        return "Train for longer, or set env.num_envs to 1 and use an agent with replay, such as DQN or SAC"

    def get_state(self) -> dict[str, Any]:
        starts = {
            "episode_steps": self._episode_steps,
            "to_skip": self.to_skip.copy(),
            "skipped": self._skipped.copy(),
            "longest": self._longest,
            "stretches": np.array(self._trained_ages, np.int64),
        }
        return super().get_state() | {"starts": starts}

    def set_state(self, state: dict[str, Any]) -> str | None:
        if starts := state["starts"]:
            self._episode_steps, self._longest = starts["episode_steps"], starts["longest"]
            self.to_skip, self._skipped = starts["to_skip"], starts["skipped"]
            self._trained_ages = starts["stretches"].tolist()
        else:  # an older checkpoint has no record of coverage, so assume that all steps were covered
            self._longest = np.iinfo(np.int64).max
        return super().set_state(state)
