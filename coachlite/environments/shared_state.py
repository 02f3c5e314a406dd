"""Finding out whether copies of an environment disturb each other, and how many can be open at once.

A trial plays one copy alone, and then beside other copies, its "neighbours". If the environment is
deterministic for a seed, the two plays are compared step by step. Otherwise a randomised sign test decides.
"""

import contextlib
import itertools
import logging
import math
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from coachlite.config.env import EnvSettings
from coachlite.environments.factory import EnvFactory
from coachlite.environments.given import given_instance
from coachlite.environments.levels import is_bundled
from coachlite.environments.probe import CopyId, Probe, without_side_effects
from coachlite.environments.runner import Outcome
from coachlite.environments.vector.gym_vector import GymVector
from coachlite.environments.vector.workers import CLOSING_SECONDS, STARTING_SECONDS, ProcessWorker, Share
from coachlite.environments.wrapper import RunPhase
from coachlite.errors import PresetError, UserCodeError, last_line
from coachlite.system.context import pack
from coachlite.system.seeds import ModuleGenerators, derive_seed, seed_globals, stream

log = logging.getLogger(__name__)

# How long the tested copy of the environment plays alone. Replaying those steps beside a neighbour takes
# about twice as long.
SECONDS = 1.0
# The time spent playing alone is also limited to this fraction of `schedule.budget_seconds`.
_BUDGET_SHARE = 0.01
_FEWEST_STEPS, _MOST_STEPS, _MOST_EPISODES = 3, 1100, 12
_NEIGHBOURS_RESET_AT = (2, 9, 40, 150, 600)  # the steps of the tested copy at which its neighbours are reset
# How many times a difference between playing alone and beside neighbours must recur to count as shared state.
# The probability that it recurs n times by chance is below 4 ** -n.
_FEWEST_REPEATS, _MOST_REPEATS = 4, 10
_MOST_PAIRS, _ENTRIES_COMPARED = 600, 64
_SIGNIFICANT = 5.0  # the sign test's threshold, in standard deviations
_ROW_STEPS = 16  # the number of steps that `rows_share_state` compares

FAILURES = UserCodeError, PresetError
# One episode's checksums: one for the reset, then one for each step. None marks a call that failed.
Checksums = list[int | None]

_FINDINGS = {
    "process": "Copies of the environment share state within a process, such as a module's or a class's "
    "variables",
    "machine": "Copies of the environment share state across processes, such as a file of a fixed name",
}


def finding(shared_state: str) -> str:
    effect = "so a copy plays differently beside another than alone"
    return f"{_FINDINGS[shared_state]}, {effect} (env.shared_state: {shared_state})."


def can_be_tried(env: EnvSettings) -> bool:
    """Returns whether the environment should be tested for shared state.

    The test is skipped if the environment may be real hardware, was given as an existing instance, or comes
    from a package that is known to be safe.
    """
    return not (env.resume == "restart" or given_instance(env.level) is not None or is_bundled(env))


def can_be_sent(env: EnvSettings) -> bool:
    """Returns whether the settings can be pickled and sent to a worker.

    Pickling fails if, for example, they include a user's object that holds a lock.
    """
    try:
        pack(env)
    except Exception:
        return False
    return True


def find_shared_state(factory: EnvFactory, ids: Sequence[CopyId]) -> Any:
    """Tests the environment copies in `ids`, and returns the value for `env.shared_state`.

    The value is "none", "process" or "machine", or None if two copies cannot be open at once.
    """
    in_one_process = _where_copies_run(_shares, factory, ids, False)
    if in_one_process is False:
        return "none"
    # A simulator that allows only one copy per process can still run one copy in each worker.
    has_several = in_one_process or factory.settings.num_workers
    if has_several and _where_copies_run(_shares, factory, ids, True):
        return "machine"
    return in_one_process and "process"


def count_copies(
    factory: EnvFactory, ids: Sequence[CopyId], seconds: float = math.inf
) -> tuple[int, str] | None:
    """Finds how many copies of the environment can be open at once, by opening them one after another.

    If a copy other than the first fails, returns the number already open and the last line of the error.
    Otherwise returns None. Stops opening copies after `seconds`.
    """
    return _where_copies_run(_count, factory, ids, seconds)


def independent_copies(factory: EnvFactory, count: int) -> int:
    """Returns how many of `count` evaluation episodes can play at once.

    Raises `PresetError` if evaluating at all would disturb a trainer that is still running.
    """
    env, shared_state = factory.settings, factory.settings.shared_state
    has_several = count > 1 and not env.batched
    if not (has_several or factory.beside_trainer):
        return count
    # A training run has already tested for shared state, when its preset was loaded.
    if shared_state is None and factory.evaluates and can_be_tried(env):
        shared_state = find_shared_state(factory, [CopyId(0, RunPhase.TEST), CopyId(1, RunPhase.TEST)])
    if shared_state == "machine" and factory.beside_trainer:
        raise PresetError(
            f"{finding(shared_state)} Evaluating now would disturb the trainer in {factory.beside_trainer}. "
            "Wait for it to end, or stop it and resume afterwards."
        )
    if shared_state not in _FINDINGS or not has_several:
        return count
    log.warning("%s Evaluation plays one episode at a time.", finding(shared_state))
    return 1


def rows_share_state(factory: EnvFactory) -> bool:
    """Returns whether the copies inside one batched environment disturb each other.

    Call this only once two instances of the environment are known to share state.
    """
    with (
        without_side_effects(),
        contextlib.suppress(*FAILURES),
        contextlib.closing(GymVector(factory.with_settings(max_restarts=0), 2)) as vector,
    ):
        if isinstance(vector.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            # These classes hold a separate instance for each copy, and instances are known to share state.
            return True
        first, again, other = (_first_row(vector, others_seed) for others_seed in (1, 1, 2))
        return first == again and any(was != now for was, now in zip(first, other, strict=False))
    return False


def _first_row(vector: GymVector, others_seed: int) -> list[bytes]:
    """Plays a batch of two environment copies, and returns the first copy's observations.

    `others_seed` seeds the second copy's random actions. Play stops when either episode ends, since even
    independent copies may share a random generator for their resets.
    """
    seed_globals(0)
    inputs, seen = vector.reset(0), []
    rngs = stream(0, "actions"), stream(others_seed, "actions")
    for _ in range(_ROW_STEPS):
        own, others = (vector.spaces.actions.random(rng, 2, inputs.action_mask) for rng in rngs)
        step = vector.step(np.concatenate([own[:1], others[1:]]))
        if len(step.ended):
            break
        seen.append(step.observation[0].tobytes())
        inputs = vector.observe()
    return seen


def _where_copies_run(function: Callable[..., Any], factory: EnvFactory, *arguments: Any) -> Any:
    """Returns the result of `function`, called in a worker if `env.num_workers` is set, else in this process.

    Returns None if the worker fails.
    """
    factory = factory.replace(cluster=None)
    if not factory.settings.num_workers:
        return function(factory, *arguments)
    try:
        worker = ProcessWorker(Share(factory, [0], RunPhase.TRAIN))
    except FAILURES:
        return None
    try:
        worker.send(function, arguments)
        reply = worker.receive(math.inf)
    finally:
        worker.hang_up()
        worker.end(CLOSING_SECONDS)
    return None if isinstance(reply, FAILURES) else reply


def _shares(factory: EnvFactory, ids: Sequence[CopyId], across_processes: bool) -> bool | None:
    with without_side_effects(), contextlib.suppress(NoNeighbour, *FAILURES):
        return Trial(factory, ids, in_workers=across_processes).finds_sharing()
    return None


def _count(factory: EnvFactory, ids: Sequence[CopyId], seconds: float) -> tuple[int, str] | None:
    seed, deadline = derive_seed(factory.seed, "spaces"), time.monotonic() + seconds
    with without_side_effects(), contextlib.ExitStack() as cleanup:
        for count, which in enumerate(ids):
            try:
                cleanup.enter_context(TrialCopy(factory, which)).reset(seed)
            except FAILURES as error:
                return (count, last_line(error)) if count else None
            if count and time.monotonic() > deadline:
                break
    return None


@contextlib.contextmanager
def _ending_process_after(seconds: float | None) -> Iterator[None]:
    """Kills this process if the block takes longer than `seconds`.

    It uses SIGALRM, which works even while compiled code is running.
    """
    if seconds:
        signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        if seconds:
            signal.setitimer(signal.ITIMER_REAL, 0)


class TrialCopy(Probe):
    """A `Probe` that reseeds `random` and `numpy.random` from the episode's seed before each reset and step.

    Otherwise, copies of an environment that merely draws from those global generators would appear to disturb
    each other.
    """

    def __init__(self, factory: EnvFactory, which: CopyId, *, in_worker: bool = False) -> None:
        # If `step_timeout` is set, the whole trial runs in a worker. A timeout therefore kills that worker,
        # never the trainer.
        self._timeout = None if in_worker else factory.settings.step_timeout
        with _ending_process_after(self._timeout and max(self._timeout, STARTING_SECONDS)):
            super().__init__(factory, factory.seed, which, in_worker=in_worker)

    def reset(self, seed: int) -> Outcome:
        self.seed_actions(seed)
        return super().reset(seed)

    def _advance(self, method: str, argument: Any) -> Outcome:
        seed_globals(int(self._rng.integers(2**31)))
        with _ending_process_after(self._timeout):
            return super()._advance(method, argument)


class NoNeighbour(Exception):
    """Raised if a second copy of the environment cannot be made and reset."""


class Neighbours:
    """The environment copies that play beside the copy under test. The first `take_turn` creates them."""

    def __init__(self, factory: EnvFactory, ids: Sequence[CopyId], *, in_workers: bool) -> None:
        self._factory, self._ids, self._in_workers = factory, ids, in_workers
        self._copies: list[TrialCopy] = []
        self._cleanup = contextlib.ExitStack()
        self._episodes = 0
        self.close = self._cleanup.close

    def take_turn(self, *, steps: int, reset: bool) -> None:
        if not self._copies:
            self._open()
            reset = False
        for copy in self._copies:
            with contextlib.suppress(*FAILURES):  # a copy that fails is reset at its next turn
                for step in range(steps):
                    if copy.is_over or (reset and step == 0):
                        copy.reset(self._next_seed())
                    copy.step()

    def _open(self) -> None:
        for which in self._ids:
            with contextlib.suppress(*FAILURES):
                copy = self._cleanup.enter_context(
                    TrialCopy(self._factory, which, in_worker=self._in_workers)
                )
                copy.reset(self._next_seed())
                self._copies.append(copy)
        if not self._copies:
            raise NoNeighbour

    def _next_seed(self) -> int:
        self._episodes += 1
        return derive_seed(self._factory.seed, "neighbour", self._episodes)


class Trial:
    """Tests whether the first environment copy in `ids` is disturbed by the others.

    Raises `NoNeighbour` if none of the others can be opened.
    """

    def __init__(self, factory: EnvFactory, ids: Sequence[CopyId], *, in_workers: bool) -> None:
        self._factory, self._ids, self._in_workers = factory, ids, in_workers
        self._seconds = min(SECONDS, _BUDGET_SHARE * (factory.budget_seconds or math.inf))
        self._rng = stream(factory.seed, "trial")
        self._generators = ModuleGenerators()

    def finds_sharing(self) -> bool:
        if (difference := self._first_difference()) is None:
            return False
        if self._repeats(*difference):
            return True
        with self._opened() as (copy, neighbours):
            # The slower test, with `waits`, rules out a simulator whose state merely follows the wall clock.
            return all(self._changes_more(copy, neighbours, waits=waits) for waits in (False, True))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[TrialCopy, Neighbours]]:
        neighbours = Neighbours(self._factory, self._ids[1:], in_workers=self._in_workers)
        with (
            self._generators.kept(),
            TrialCopy(self._factory, self._ids[0]) as copy,
            contextlib.closing(neighbours),
        ):
            yield copy, neighbours

    def _play(self, copy: TrialCopy, seed: int, neighbours: Neighbours | None) -> Iterator[int | None]:
        """Yields the checksum of the reset and of each step of one episode."""
        try:
            yield _checksum(copy.reset(seed))
            for step in itertools.count():
                if copy.is_over:
                    return
                if neighbours:
                    with self._generators.kept():
                        neighbours.take_turn(steps=1, reset=step == 0 or step in _NEIGHBOURS_RESET_AT)
                yield _checksum(copy.step())
        except FAILURES:
            yield None

    def _play_alone(self, copy: TrialCopy) -> dict[int, Checksums]:
        """Plays episodes without neighbours, and returns {episode's seed: checksums}.

        If the environment fails, play just stops, since training will report the failure.
        """
        episodes: dict[int, Checksums] = {}
        steps, deadline = 0, time.monotonic() + self._seconds
        for number in range(_MOST_EPISODES):
            seed = derive_seed(self._factory.seed, "trial", number)
            for checksum in self._play(copy, seed, None):
                if checksum is None:
                    return episodes
                steps += seed in episodes
                episodes.setdefault(seed, []).append(checksum)
                if steps >= _MOST_STEPS or (steps >= _FEWEST_STEPS and time.monotonic() > deadline):
                    return episodes
        return episodes

    def _first_mismatch(
        self, copy: TrialCopy, seed: int, expected: Checksums, neighbours: Neighbours | None
    ) -> int | None:
        """Replays an episode, and returns the index of the first checksum that differs from `expected`.

        Index 0 is the reset. Returns None if all the checksums match.
        """
        pairs = zip(expected, self._play(copy, seed, neighbours), strict=False)
        return next((call for call, (was, now) in enumerate(pairs) if was != now), None)

    def _first_difference(self) -> tuple[int, Checksums] | None:
        """Finds an episode that plays differently beside the neighbours than alone.

        Returns the episode's seed and its checksums from playing alone, or None if no episode differs.
        """
        with self._opened() as (copy, neighbours):
            with self._generators.kept():
                alone = self._play_alone(copy)
            for seed, checksums in alone.items():
                if (call := self._first_mismatch(copy, seed, checksums, neighbours)) is not None:
                    # Drop the checksums after the first mismatch, unless it is at the reset. A mismatch there
                    # may only mean that each episode depends on the earlier ones.
                    return seed, checksums[: call + 1] if call else checksums
        return None

    def _repeats(self, seed: int, expected: Checksums) -> bool:
        """Replays an episode several times in new copies of the environment, alone and beside neighbours.

        Returns True if the checksums always match `expected` when alone, and never match beside neighbours.
        """
        deadline = time.monotonic() + 3 * self._seconds
        for repeat in range(_MOST_REPEATS):
            if repeat >= _FEWEST_REPEATS and time.monotonic() > deadline:
                break
            # Randomise the order. Otherwise an environment that cycles through its data with a shared counter
            # could alternate in step with this loop.
            for is_beside in self._rng.permutation([False, True]):
                with self._opened() as (copy, neighbours):
                    call = self._first_mismatch(copy, seed, expected, neighbours if is_beside else None)
                if call == 0 or (call is not None) != is_beside:
                    return False
        return True

    def _changes_more(self, copy: TrialCopy, neighbours: Neighbours, *, waits: bool) -> bool:
        """Returns whether `copy` changes more in a step if its neighbours have just played, by a sign test.

        Steps are taken in pairs. The neighbours play before one step of each pair, chosen at random, so an
        independent copy changes equally in both on average. With `waits`, the other step follows a pause as
        long as the neighbours' last turn.
        """
        leads, decided = np.zeros((2, _ENTRIES_COMPARED + 3))
        deadline, pause = time.monotonic() + 2 * self._seconds, 0.0
        for pair in range(1, _MOST_PAIRS + 1):
            changes = {}
            for is_beside in self._rng.permutation([False, True]).tolist():
                if copy.is_over:
                    copy.reset(int(self._rng.integers(2**31)))
                began = time.monotonic()
                if is_beside:
                    neighbours.take_turn(steps=2, reset=self._rng.random() < 0.5)
                    pause = time.monotonic() - began
                elif waits:
                    time.sleep(pause)
                changes[is_beside] = _changes_in_a_step(copy)
            signs = (changes[True] > changes[False]) * 1 - (changes[True] < changes[False])
            signs = np.append(np.sign(signs.sum()), signs)  # entry 0 is the majority vote of all the signs
            leads += signs
            decided += signs != 0
            if (leads > _SIGNIFICANT * np.sqrt(decided)).any():
                return True
            # Continue past the deadline only while the majority vote still suggests shared state.
            if time.monotonic() > deadline and leads[0] < pair / 3:
                break
        return False


def _checksum(outcome: Outcome) -> int:
    """Returns a checksum of the result of a reset or step.

    It covers only the `info` keys that are logged, since other keys may hold a counter or a timestamp.
    """
    numbers = [outcome.reward, outcome.terminated, outcome.truncated, *(outcome.info or {}).values()]
    arrays = outcome.observation, outcome.action_mask, outcome.measurements, np.array(numbers, float)
    return zlib.crc32(b"".join(each.tobytes() for each in arrays if each is not None))


def _changes_in_a_step(copy: TrialCopy) -> np.ndarray:
    """Takes one random step, and returns an array of the absolute changes that it caused.

    The array holds the summed change of the observation, the change of the reward, and then the changes of
    `_ENTRIES_COMPARED` evenly spaced entries of the observation.
    """
    before = copy.outcome
    try:
        after = copy.step()
    except FAILURES:  # for example, a neighbour's step has made this action illegal
        return np.full(_ENTRIES_COMPARED + 2, np.inf)
    # The two sizes can differ if the observation holds a set with a varying number of items.
    size = min(before.observation.size, after.observation.size)
    changes = np.abs(after.observation[:size].astype(float) - before.observation[:size])
    entries = np.linspace(0, size - 1, _ENTRIES_COMPARED).astype(int)
    return np.array([changes.sum(), abs(after.reward - before.reward), *changes[entries]])
