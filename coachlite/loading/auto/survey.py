"""Playing briefly, to learn what a step costs and how long episodes are."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from numpy.lib.recfunctions import repack_fields

from coachlite.config.sections import TuningParameters
from coachlite.config.visualization import VisualizationSettings
from coachlite.environments.game_runner import runner_for
from coachlite.environments.given import given_instance
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.spaces.game import Game
from coachlite.environments.vector.copies import close_or_warn, open_copy
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.vector.seats import cancel_out
from coachlite.environments.vector.time_step import EpisodesCut
from coachlite.environments.vector.workers import WorkerCopies
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.seeds import derive_seed, globals_seeded, stream

MOST_STEPS = 3000
_LAST_REWARD_FACTOR = 10
_COPIES_TO_TIME = 8
HARDWARE_STEP_SECONDS = 0.1  # a guess, since hardware is not moved just to time it


class Survey(NamedTuple):
    step_seconds: float  # with its share of the resets
    episode_length: float | None  # the mean under random play, if any episode ended
    can_terminate: bool  # so that a better policy's episodes may be of another length
    mean_reward: float  # of a step
    pays_at_end: bool  # an episode's last reward dwarfs the others
    can_be_copied: bool
    multiplication_seconds: float  # on this machine, within a product of matrices
    opening_seconds: float = 0.0  # to make and reset one more copy
    steps_as_one: bool = False  # it is batched, and further copies cost next to nothing
    most_items: int = 1  # in a set
    moves_per_step: float = 1.0  # in a game, of the agents that learn
    is_zero_sum: bool = False  # what one of them wins, the others lose


def survey(draft: TuningParameters, spaces: Any, seconds: float) -> Survey:
    if draft.env.resume == "restart":
        return Survey(HARDWARE_STEP_SECONDS, None, True, 0.0, False, False, _multiplication_seconds())
    draft = draft.replace(visualization=VisualizationSettings())
    seed = derive_seed(draft.seed, "survey")
    with globals_seeded(seed), contextlib.ExitStack() as cleanup:
        try:
            runner = _open(draft, spaces, cleanup)
        except UserCodeError as error:
            raise PresetError(str(error)) from error
        notes = _GameNotes(spaces) if isinstance(spaces, Game) else _SetNotes(spaces)
        played, opening = _play(runner, seed, seconds, notes.see), _opening_seconds(draft)
        seen = Survey(
            *played, opening is not None, _multiplication_seconds(), opening or 0.0, **notes.found()
        )
    if not draft.env.batched:
        return seen
    is_one = not seen.can_be_copied or _steps_as_one(draft.replace(spaces=spaces), seen.step_seconds, seed)
    return seen._replace(steps_as_one=is_one)


class _SetNotes:
    def __init__(self, spaces: Spaces) -> None:
        self._observations, self._most_items = spaces.observations, 1

    def see(self, outcome: Outcome) -> None:
        if self._observations.sets:
            self._most_items = max(self._most_items, self._observations.most_items(outcome.observation))

    def found(self) -> dict[str, Any]:
        return {"most_items": self._most_items}


class _GameNotes:
    def __init__(self, game: Game) -> None:
        self._game, self._steps = game, list[tuple[np.ndarray, bool]]()

    def see(self, outcome: Outcome) -> None:
        news = self._game.records(outcome.observation[None])[["reward", "acts"]]
        self._steps.append((repack_fields(news), outcome.terminated or outcome.truncated))

    def found(self) -> dict[str, Any]:
        if not self._steps:
            return {}
        learners = [agent for team in self._game.learners.values() for agent in team.agents]
        steps, ends = np.concatenate([news for news, _ in self._steps]), [end for _, end in self._steps]
        so_far = np.cumsum(steps["reward"][:, learners], 0)
        returns = np.diff(so_far[ends] if any(ends) else so_far[-1:], axis=0, prepend=0)
        is_zero_sum = returns.any() and all(cancel_out(each) for each in returns)
        moves = max(steps["acts"][:, learners].sum(1).mean(), 1 / len(self._game.agents))
        return {"moves_per_step": float(moves), "is_zero_sum": bool(is_zero_sum)}


class _InWorker:
    """As much of a `Runner` as the survey needs, for a simulator that may die or hang."""

    def __init__(self, copies: WorkerCopies, spaces: Spaces) -> None:
        self.copies, self.spaces = copies, spaces
        copies.call("has_time_limit", {0: ()})  # so that the worker's start is not timed

    def call(self, method: str, argument: Any) -> Outcome:
        step = getattr(self.copies, method)(np.zeros(1, np.intp), np.array([argument]))
        row: Any = [None if column is None else column[0] for column in step[: Outcome._fields.index("info")]]
        return Outcome(*row)


def _open(draft: TuningParameters, spaces: Spaces, cleanup: contextlib.ExitStack) -> Runner | _InWorker:
    if draft.env.num_workers and (draft.env.max_restarts or draft.env.step_timeout):
        copies = WorkerCopies(draft.replace(spaces=spaces), 1, 1)
        return _InWorker(cleanup.enter_context(contextlib.closing(copies)), spaces)
    env = open_copy(draft, 0, RunPhase.TRAIN)
    cleanup.callback(close_or_warn, env.close)
    return runner_for(env, spaces, "The environment")


def _play(
    runner: Runner | _InWorker, seed: int, seconds: float, see: Callable[[Outcome], None]
) -> tuple[float, float | None, bool, float, bool]:
    rng, actions = stream(seed, "actions"), runner.spaces.actions
    episodes: list[list[float]] = [[]]  # their rewards; the last one is under way
    timings: list[float] = []
    can_terminate, deadline = False, math.inf
    # Training meets such a failure again, and then reports it or rides it out.
    with contextlib.suppress(UserCodeError):
        outcome = runner.call("reset", seed)
        while len(timings) < MOST_STEPS and time.monotonic() < deadline:
            mask = None if outcome.action_mask is None else outcome.action_mask[None]
            action, before = actions.random(rng, 1, mask)[0], time.perf_counter()
            outcome = runner.call("step", action)
            see(outcome)
            episodes[-1].append(outcome.reward)
            if outcome.terminated or outcome.truncated:
                can_terminate |= bool(outcome.terminated)
                episodes.append([])
                outcome = runner.call("reset", derive_seed(seed, len(timings)))
            timings.append(time.perf_counter() - before)
            if len(timings) == 2:  # the first step may compile the simulator, so it counts for nothing
                deadline = time.monotonic() + seconds - timings[1]
    ended = episodes[:-1]
    last = _mean(abs(rewards[-1]) for rewards in ended)
    earlier = _mean(abs(reward) for rewards in ended for reward in rewards[:-1])
    return (
        _mean(timings[1:] or timings) or HARDWARE_STEP_SECONDS,
        _mean(map(len, ended)) or None,
        can_terminate,
        _mean(itertools.chain(*episodes)),
        can_terminate and last > _LAST_REWARD_FACTOR * earlier,
    )


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [0])


def _opening_seconds(draft: TuningParameters) -> float | None:
    """None if there can be no copy beside the one that is open, which may hold the only port or licence."""
    if given_instance(draft.env.level) is not None:
        return None
    before = time.perf_counter()
    try:
        with contextlib.closing(open_copy(draft, 1, RunPhase.TRAIN)) as second:
            second.reset(seed=0)
            return time.perf_counter() - before
    except Exception:
        return None


def _steps_as_one(draft: TuningParameters, step_seconds: float, seed: int) -> bool:
    """Some vector environments only loop over their copies, or start a process for each."""
    rng, timings = stream(seed, "actions"), []
    with (
        globals_seeded(seed),
        contextlib.suppress(UserCodeError, EpisodesCut),
        contextlib.closing(GymVector(draft, _COPIES_TO_TIME)) as vector,
    ):
        if isinstance(vector.env.unwrapped, AsyncVectorEnv):
            return False
        for _ in range(4):
            actions = draft.spaces.actions.random(rng, _COPIES_TO_TIME, vector.observe().action_mask)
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
    return statistics.median(timings) / size**3
