"""Finding out whether copies of an environment disturb each other, and how many can be open at once.

A trial plays one copy alone, and then beside others. An environment that follows its seed is compared step
for step. One that does not gets a randomised test.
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

from coachlite.config.sections import EnvSettings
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

SECONDS = 1.0  # how long a copy plays alone. Playing beside another copy then takes twice as long.
_BUDGET_SHARE = 0.01  # of `schedule.budget_seconds`, which replaces `SECONDS` if it is less
_FEWEST_STEPS, _MOST_STEPS, _MOST_EPISODES = 3, 1100, 12
_NEIGHBOURS_RESET_AT = (2, 9, 40, 150, 600)  # steps of an episode
# Chance explains a difference that repeats n times with a probability below 4 ** -n.
_FEWEST_REPEATS, _MOST_REPEATS = 4, 10
_MOST_PAIRS, _ENTRIES_COMPARED = 600, 64
_SIGNIFICANT = 5.0  # standard deviations
_ROW_STEPS = 16  # steps over which the rows of a batched environment are compared

FAILURES = UserCodeError, PresetError
Checksums = list[int | None]  # of a reset and the steps after it; None for a call that failed

_FINDINGS = {
    "process": "Copies of the environment share state within a process, such as a module's or a class's "
    "variables",
    "machine": "Copies of the environment share state across processes, such as a file of a fixed name",
}


def finding(shared_state: str) -> str:
    effect = "so a copy plays differently beside another than alone"
    return f"{_FINDINGS[shared_state]}, {effect} (env.shared_state: {shared_state})."


def can_be_tried(env: EnvSettings) -> bool:
    """False for real hardware, for an instance (which has no copies), and for bundled code."""
    return not (env.resume == "restart" or given_instance(env.level) is not None or is_bundled(env))


def can_be_sent(env: EnvSettings) -> bool:
    """Whether the settings can be pickled for a worker. An object from Python may hold a lock."""
    try:
        pack(env)
    except Exception:
        return False
    return True


def find_shared_state(factory: EnvFactory, ids: Sequence[CopyId]) -> Any:
    """A value of `env.shared_state` for the copies in `ids`, or None if no two could play side by side."""
    in_one_process = _where_copies_run(_shares, factory, ids, False)
    if in_one_process is False:
        return "none"
    # An engine that allows one copy in a process may still have several, each in its worker.
    has_several = in_one_process or factory.settings.num_workers
    if has_several and _where_copies_run(_shares, factory, ids, True):
        return "machine"
    return in_one_process and "process"


def count_copies(
    factory: EnvFactory, ids: Sequence[CopyId], seconds: float = math.inf
) -> tuple[int, str] | None:
    """Opens the copies one after another. If one fails: how many were open, and the error's last line."""
    return _where_copies_run(_count, factory, ids, seconds)


def independent_copies(factory: EnvFactory, count: int) -> int:
    """How many of `count` evaluation episodes can play side by side. Raises where not even one can."""
    env, shared_state = factory.settings, factory.settings.shared_state
    has_several = count > 1 and not env.batched
    if not (has_several or factory.beside_trainer):
        return count
    if shared_state is None and factory.evaluates and can_be_tried(env):  # training did so at loading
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
    """Whether the copies inside one batched environment disturb each other, given that two instances do."""
    with (
        without_side_effects(),
        contextlib.suppress(*FAILURES),
        contextlib.closing(GymVector(factory.with_settings(max_restarts=0), 2)) as vector,
    ):
        if isinstance(vector.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return True  # each of its copies is an instance of a single environment
        first, again, other = (_first_row(vector, others_seed) for others_seed in (1, 1, 2))
        return first == again and any(was != now for was, now in zip(first, other, strict=False))
    return False


def _first_row(vector: GymVector, others_seed: int) -> list[bytes]:
    """What the first copy sees while `others_seed` decides the second's actions.

    It stops at any ending, since a reset draws from the generator that independent rows may share.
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
    """Calls `function` here or, if the copies have workers, in one. It gives None if that worker dies."""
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
    """Ends this process if the block takes too long. An alarm does so even in compiled code."""
    if seconds:
        signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        if seconds:
            signal.setitimer(signal.ITIMER_REAL, 0)


class TrialCopy(Probe):
    """An episode's seed decides its actions, and the state of `random` and `numpy.random` before each call.

    So copies that merely draw from those generators do not appear to disturb each other.
    """

    def __init__(self, factory: EnvFactory, which: CopyId, *, in_worker: bool = False) -> None:
        # `step_timeout` needs workers, so with it the whole trial runs in a worker, which an alarm may end.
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
    """No second copy could be made and reset."""


class Neighbours:
    """The copies that play beside the one under trial. They are made at their first turn."""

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
    """The first of `ids` is the copy under trial. Raises `NoNeighbour` if no other can be opened."""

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
            # The test that waits is slower. It rules out a simulator that only changes with the clock.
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
        """Each episode's checksums, by its seed. A failure stops the play, and training will report it."""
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

    def _departure(
        self, copy: TrialCopy, seed: int, expected: Checksums, neighbours: Neighbours | None
    ) -> int | None:
        """The first call whose result is not as expected, where the reset is call 0."""
        pairs = zip(expected, self._play(copy, seed, neighbours), strict=False)
        return next((call for call, (was, now) in enumerate(pairs) if was != now), None)

    def _first_difference(self) -> tuple[int, Checksums] | None:
        """The seed of an episode that went differently beside the neighbours, and how it went alone."""
        with self._opened() as (copy, neighbours):
            with self._generators.kept():
                alone = self._play_alone(copy)
            for seed, checksums in alone.items():
                if (call := self._departure(copy, seed, checksums, neighbours)) is not None:
                    # If the reset differs, episodes may just depend on earlier ones, so all steps are kept.
                    return seed, checksums[: call + 1] if call else checksums
        return None

    def _repeats(self, seed: int, expected: Checksums) -> bool:
        """Whether a new copy always plays as expected alone, and never beside new neighbours."""
        deadline = time.monotonic() + 3 * self._seconds
        for repeat in range(_MOST_REPEATS):
            if repeat >= _FEWEST_REPEATS and time.monotonic() > deadline:
                break
            # In random order, so that a counter which cycles through data cannot keep in step with it.
            for is_beside in self._rng.permutation([False, True]):
                with self._opened() as (copy, neighbours):
                    call = self._departure(copy, seed, expected, neighbours if is_beside else None)
                if call == 0 or (call is not None) != is_beside:
                    return False
        return True

    def _changes_more(self, copy: TrialCopy, neighbours: Neighbours, *, waits: bool) -> bool:
        """A sign test on pairs of steps. A coin picks the one before which the neighbours play.

        An independent copy cannot depend on that coin, whatever it draws from. With `waits`, the other step
        is delayed for as long as the neighbours last took.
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
            signs = np.append(np.sign(signs.sum()), signs)  # the first is the majority's
            leads += signs
            decided += signs != 0
            if (leads > _SIGNIFICANT * np.sqrt(decided)).any():
                return True
            # Slow steps get more time only while the majority keeps pointing to sharing.
            if time.monotonic() > deadline and leads[0] < pair / 3:
                break
        return False


def _checksum(outcome: Outcome) -> int:
    """Covers only the logged part of `info`, since the rest may hold a harmless counter or a time."""
    numbers = [outcome.reward, outcome.terminated, outcome.truncated, *(outcome.info or {}).values()]
    arrays = outcome.observation, outcome.action_mask, outcome.measurements, np.array(numbers, float)
    return zlib.crc32(b"".join(each.tobytes() for each in arrays if each is not None))


def _changes_in_a_step(copy: TrialCopy) -> np.ndarray:
    """How much one step changes the whole observation, the reward, and a sample of single entries."""
    before = copy.outcome
    try:
        after = copy.step()
    except FAILURES:  # such as a move that a neighbour has made illegal
        return np.full(_ENTRIES_COMPARED + 2, np.inf)
    size = min(before.observation.size, after.observation.size)  # a set may have grown
    changes = np.abs(after.observation[:size].astype(float) - before.observation[:size])
    entries = np.linspace(0, size - 1, _ENTRIES_COMPARED).astype(int)
    return np.array([changes.sum(), abs(after.reward - before.reward), *changes[entries]])
