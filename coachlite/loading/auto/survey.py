"""Playing briefly, to learn what a step costs and how long episodes are."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.config.visualization import VisualizationSettings
from coachlite.environments.given import given_instance
from coachlite.environments.runner import Outcome, Runner
from coachlite.environments.spaces.description import Spaces
from coachlite.environments.vector.copies import close_or_warn, open_copy
from coachlite.environments.vector.workers import WorkerCopies
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError
from coachlite.system.seeds import derive_seed, globals_seeded, stream

MOST_STEPS = 3000
_LAST_REWARD_FACTOR = 10
HARDWARE_STEP_SECONDS = 0.1  # a guess, since hardware is not moved just to time it


class Survey(NamedTuple):
    step_seconds: float  # with its share of the resets
    episode_length: float | None  # the mean under random play, if any episode ended
    can_terminate: bool  # so that a better policy's episodes may be of another length
    mean_reward: float  # of a step
    pays_at_end: bool  # an episode's last reward dwarfs the others
    can_be_copied: bool
    multiplication_seconds: float  # on this machine, within a product of matrices


def survey(draft: TuningParameters, spaces: Spaces, seconds: float) -> Survey:
    if draft.env.resume == "restart":
        return Survey(HARDWARE_STEP_SECONDS, None, True, 0.0, False, False, _multiplication_seconds())
    draft = draft.replace(visualization=VisualizationSettings())
    seed = derive_seed(draft.seed, "survey")
    with globals_seeded(seed), contextlib.ExitStack() as cleanup:
        try:
            runner = _open(draft, spaces, cleanup)
        except UserCodeError as error:
            raise PresetError(str(error)) from error
        played = _play(runner, seed, time.monotonic() + seconds)
        return Survey(*played, _can_be_copied(draft), _multiplication_seconds())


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
    return Runner(env, spaces, "The environment")


def _play(
    runner: Runner | _InWorker, seed: int, deadline: float
) -> tuple[float, float | None, bool, float, bool]:
    rng, actions = stream(seed, "actions"), runner.spaces.actions
    episodes: list[list[float]] = [[]]  # their rewards; the last one is under way
    can_terminate, steps, spent = False, 0, 0.0
    # Training meets such a failure again, and then reports it or rides it out.
    with contextlib.suppress(UserCodeError):
        outcome = runner.call("reset", seed)
        while steps < MOST_STEPS and (not steps or time.monotonic() < deadline):
            mask = None if outcome.action_mask is None else outcome.action_mask[None]
            action, before = actions.random(rng, 1, mask)[0], time.perf_counter()
            outcome = runner.call("step", action)
            episodes[-1].append(outcome.reward)
            if outcome.terminated or outcome.truncated:
                can_terminate |= bool(outcome.terminated)
                episodes.append([])
                outcome = runner.call("reset", derive_seed(seed, steps))
            steps, spent = steps + 1, spent + time.perf_counter() - before
    ended = episodes[:-1]
    last = _mean(abs(rewards[-1]) for rewards in ended)
    earlier = _mean(abs(reward) for rewards in ended for reward in rewards[:-1])
    return (
        spent / steps if steps else HARDWARE_STEP_SECONDS,
        _mean(map(len, ended)) or None,
        can_terminate,
        _mean(itertools.chain(*episodes)),
        can_terminate and last > _LAST_REWARD_FACTOR * earlier,
    )


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [0])


def _can_be_copied(draft: TuningParameters) -> bool:
    """Beside one that is open, which may hold the only port or licence."""
    if given_instance(draft.env.level) is not None:
        return False
    try:
        with contextlib.closing(open_copy(draft, 1, RunPhase.TRAIN)) as second:
            second.reset(seed=0)
    except Exception:
        return False
    return True


def _multiplication_seconds(size: int = 128) -> float:
    matrix, timings = np.ones((size, size), np.float32), []
    for _ in range(20):
        before = time.perf_counter()
        matrix @ matrix
        timings.append(time.perf_counter() - before)
    return statistics.median(timings) / size**3
