"""Plays random actions briefly, to measure how long a step takes and how long episodes are."""

import contextlib
import itertools
import logging
import math
import statistics
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from coachlite.config.sections import LONGEST_EPISODE
from coachlite.environments.factory import EnvFactory
from coachlite.environments.given import given_instance
from coachlite.environments.levels import declared_time_limit
from coachlite.environments.probe import Probe
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.vector.time_step import EpisodesCut
from coachlite.errors import UserCodeError
from coachlite.system.seeds import derive_seed, globals_seeded, stream
from coachlite.system.signals import noticing_compiled_hangs

log = logging.getLogger(__name__)

MOST_STEPS = 3000  # the most steps that are timed
_LEAST_SEARCH_STEPS = 10_000
# Random play that looks for the end of an episode may take `_LONGER_SEARCH` times its allowed time, if that
# lets it reach one of `_LENGTHS_TO_REACH`. 36,000 steps cover a simulated year in 15-minute steps.
_LONGER_SEARCH, _LENGTHS_TO_REACH = 3, (36_000, LONGEST_EPISODE)
_LEAST_STEP_SECONDS = 1e-7  # so that a coarse clock never gives 0
_LAST_REWARD_FACTOR = 10
_COPIES_TO_TIME = 8
# A guess at the time of a step on real hardware, which Auto does not drive with random actions to time it.
HARDWARE_STEP_SECONDS = 0.1


class Survey(NamedTuple):
    step_seconds: float  # the mean time of a step, including its share of the resets
    episode_length: float | None  # the mean under random play, if any episode ended
    # Whether any episode terminated, as opposed to being truncated. If so, a better policy may have longer or
    # shorter episodes than random play.
    can_terminate: bool
    mean_reward: float  # per step
    # Whether the last reward of an episode is far larger than the earlier rewards.
    pays_at_end: bool
    can_be_copied: bool
    multiplication_seconds: float  # this machine's time for one multiplication in a matrix product
    # The time to make and reset one copy of the environment.
    opening_seconds: float = 0.0
    # Whether the environment is batched, and steps many copies in about the time of one.
    steps_as_one: bool = False
    most_items: int = 1  # the size of the largest set that was observed
    moves_per_step: float = 1.0  # in a game, how many learning agents act in a step
    is_zero_sum: bool = False  # in a game, the learning agents' returns add up to 0
    steps_played: int = 0
    full_length: int = 0  # an episode's length according to the preset or the registered time limit


class Allowance(NamedTuple):
    """The time and steps that the survey may use."""

    seconds: float
    search_seconds: float  # more time to find an episode's end, if none has ended within `seconds`
    search_steps: int
    deadline: float = math.inf  # when the whole command must end, by `time.monotonic`


def survey(factory: EnvFactory, allowance: Allowance) -> Survey:
    """Measures the environment under random play. Raises `UserCodeError` if the environment fails."""
    if factory.settings.resume == "restart":
        return Survey(HARDWARE_STEP_SECONDS, None, True, 0.0, False, False, _multiplication_seconds())
    seed = derive_seed(factory.seed, "survey")
    with noticing_compiled_hangs():
        seen = _survey_one_copy(factory, allowance, seed)
        if not factory.settings.batched:
            return seen
        is_one = not seen.can_be_copied or _steps_as_one(factory, seen.step_seconds, seed)
    return seen._replace(steps_as_one=is_one)


def _survey_one_copy(factory: EnvFactory, allowance: Allowance, seed: int) -> Survey:
    env = factory.settings
    for attempt in itertools.count():
        play = _RandomPlay(factory, derive_seed(seed, "attempt", attempt) if attempt else seed)
        with globals_seeded(play.seed), contextlib.ExitStack() as cleanup:
            try:
                play.begin(cleanup)
                play.time_steps(allowance)
            except UserCodeError as error:
                if attempt >= env.max_restarts:
                    raise UserCodeError(
                        f"At step {len(play.timings):,} of Auto's random play: {error}"
                    ) from error
                # Try again only if the failure came before two steps were timed. Two are enough.
                if len(play.timings) < 2:
                    continue
            else:
                if len(play.episodes) == 1 and env.episode_steps is None:
                    play.search_for_end(allowance)
        break
    seen = play.found()._replace(can_be_copied=given_instance(env.level) is None)
    full_length = env.episode_steps or declared_time_limit(env) or 0
    is_likely = env.episode_steps or seen.steps_played >= _LEAST_SEARCH_STEPS
    length = seen.episode_length or (full_length if is_likely and full_length else None)
    return seen._replace(episode_length=length, full_length=full_length)


class _RandomPlay:
    def __init__(self, factory: EnvFactory, seed: int) -> None:
        self._factory, self.seed = factory, seed
        self.episodes: list[list[float]] = [[]]  # each episode's rewards; the last episode is under way
        self.timings: list[float] = []  # each step's seconds, including any reset that follows it
        self._can_terminate = False
        # For each timed step: the result of `spaces.note(observation)`, and whether the episode ended.
        self._notes: list[tuple[Any, bool]] = []

    def begin(self, cleanup: contextlib.ExitStack) -> None:
        before, in_worker = time.perf_counter(), self._factory.needs_isolation
        self._probe = cleanup.enter_context(Probe(self._factory, self.seed, in_worker=in_worker))
        made = time.perf_counter()
        self._probe.reset(self.seed)
        self._reset_seconds = time.perf_counter() - made
        # In a worker, only the reset is counted. The time to make the environment then includes starting the
        # worker, which later copies of the environment need not repeat.
        self._opening_seconds = self._reset_seconds + (0 if in_worker else made - before)

    def time_steps(self, allowance: Allowance) -> None:
        deadline = math.inf
        while len(self.timings) < MOST_STEPS and time.monotonic() < deadline:
            action, before = self._probe.random_action(), time.perf_counter()
            has_ended = self._step(action)
            self._notes.append((self._factory.spaces.note(self._probe.outcome.observation), has_ended))
            if has_ended:
                is_late = time.monotonic() + self._opening_seconds > allowance.deadline
                if is_late and self._reset_seconds > allowance.seconds:  # no time is left for a slow reset
                    self.timings.append(time.perf_counter() - before + self._reset_seconds)
                    return
                self._probe.reset(derive_seed(self.seed, len(self.timings)))
            self.timings.append(time.perf_counter() - before)
            if len(self.timings) == 2:  # the first step may compile the simulator, so its time is ignored
                deadline = time.monotonic() + allowance.seconds - self.timings[1]

    def search_for_end(self, allowance: Allowance) -> None:
        """Continues the first episode to find its length, unless steps are too slow to reach its end."""
        if allowance.search_seconds < _LEAST_SEARCH_STEPS * self._step_seconds():
            return
        rewards, began = self.episodes[0], time.monotonic()
        try:
            while len(rewards) < allowance.search_steps and not self._step():
                if (seconds := time.monotonic() - began) > allowance.search_seconds:
                    within_reach = len(rewards) / seconds * _LONGER_SEARCH * allowance.search_seconds
                    if not any(len(rewards) < length <= within_reach for length in _LENGTHS_TO_REACH):
                        return
        except UserCodeError as error:  # only a warning, since training may never reach this state
            log.warning("At step %s of one episode of random play: %s", f"{len(rewards):,}", error)

    def found(self) -> Survey:
        ended = self.episodes[:-1]
        last = _mean(abs(rewards[-1]) for rewards in ended)
        earlier = _mean(abs(reward) for rewards in ended for reward in rewards[:-1])
        return Survey(
            step_seconds=self._step_seconds(),
            episode_length=_mean(map(len, ended)) or None,
            can_terminate=self._can_terminate,
            mean_reward=_mean(itertools.chain(*self.episodes)),
            pays_at_end=self._can_terminate and last > _LAST_REWARD_FACTOR * earlier,
            can_be_copied=True,
            multiplication_seconds=_multiplication_seconds(),
            opening_seconds=self._opening_seconds,
            steps_played=sum(map(len, self.episodes)),
            **(self._factory.spaces.summary(*zip(*self._notes, strict=True)) if self._notes else {}),
        )

    def _step_seconds(self) -> float:
        return max(_mean(self.timings[1:] or self.timings), _LEAST_STEP_SECONDS)

    def _step(self, action: Any = None) -> bool:
        """Takes one step, and returns whether the episode has ended."""
        outcome = self._probe.step(action)
        self.episodes[-1].append(outcome.reward)
        if has_ended := bool(outcome.terminated or outcome.truncated):
            self._can_terminate |= bool(outcome.terminated)
            self.episodes.append([])
        return has_ended


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [0])


def _steps_as_one(factory: EnvFactory, step_seconds: float, seed: int) -> bool:
    """Returns whether a vector environment steps many copies in about the time of one.

    That is false if it only loops over its copies, or starts a process for each.
    """
    rng, timings = stream(seed, "actions"), []
    with (
        globals_seeded(seed),
        contextlib.suppress(UserCodeError, EpisodesCut),
        contextlib.closing(GymVector(factory, _COPIES_TO_TIME)) as vector,
    ):
        if isinstance(vector.env.unwrapped, AsyncVectorEnv):
            return False
        for _ in range(4):
            actions = factory.spaces.actions.random(rng, _COPIES_TO_TIME, vector.observe().action_mask)
            before = time.perf_counter()
            vector.step(actions)
            timings.append(time.perf_counter() - before)
    return min(timings, default=math.inf) < step_seconds * _COPIES_TO_TIME / 2


def _multiplication_seconds(size: int = 128) -> float:
    matrix, timings = np.ones((size, size), np.float32), []
    for _ in range(20):
        before = time.perf_counter()
        matrix @ matrix
        timings.append(time.perf_counter() - before)
    return min(timings) / size**3  # the minimum, since on a busy machine most timings are far too slow
