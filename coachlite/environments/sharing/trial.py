"""Whether a copy plays differently beside another than alone.

An environment that follows its seed is compared step for step. One that does not gets a randomised test.
"""

import contextlib
import itertools
import math
import time
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from coachlite.config.sections import TuningParameters
from coachlite.environments.global_random import ModuleGenerators
from coachlite.environments.runner import Outcome
from coachlite.environments.sharing.trial_copies import FAILURES, CopyId, Neighbours, TrialCopy
from coachlite.system.seeds import derive_seed, stream

SECONDS = 1.0  # for playing alone. Playing beside another copy then takes twice as long.
_BUDGET_SHARE = 0.01  # of `schedule.budget_seconds`, if that is less
_FEWEST_STEPS, _MOST_STEPS, _MOST_EPISODES = 3, 1100, 12
_NEIGHBOURS_RESET_AT = (2, 9, 40, 150, 600)  # steps of an episode
# Chance explains a difference that repeats n times with a probability below 4 ** -n.
_FEWEST_REPEATS, _MOST_REPEATS = 4, 10
_MOST_PAIRS, _ENTRIES_COMPARED = 600, 64
_SIGNIFICANT = 5.0  # standard deviations

Checksums = list[int | None]  # of a reset and the steps after it; None for a call that failed


class Trial:
    """The first of `ids` is the copy under trial. Raises `NoNeighbour` if it can only be had alone."""

    def __init__(self, parameters: TuningParameters, ids: Sequence[CopyId], *, in_workers: bool) -> None:
        self._parameters, self._ids, self._in_workers = parameters, ids, in_workers
        self._seconds = min(SECONDS, _BUDGET_SHARE * (parameters.schedule.budget_seconds or math.inf))
        self._rng = stream(parameters.seed, "trial")
        self._generators = ModuleGenerators()

    def finds_sharing(self) -> bool:
        if (difference := self._first_difference()) is None:
            return False
        if self._repeats(*difference):
            return True
        with self._opened() as (copy, neighbours):
            # The second test is slower, and clears a simulator that merely runs in real time.
            return all(self._changes_more(copy, neighbours, waits=waits) for waits in (False, True))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[TrialCopy, Neighbours]]:
        with (
            self._generators.kept(),
            contextlib.closing(TrialCopy(self._parameters, self._ids[0])) as copy,
            contextlib.closing(
                Neighbours(self._parameters, self._ids[1:], in_workers=self._in_workers)
            ) as neighbours,
        ):
            yield copy, neighbours

    def _play(self, copy: TrialCopy, seed: int, neighbours: Neighbours | None) -> Iterator[int | None]:
        """One episode's checksums, for as long as they are asked for."""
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
        """By seed. A failure ends it, and is left for training to report."""
        episodes: dict[int, Checksums] = {}
        steps, deadline = 0, time.monotonic() + self._seconds
        for number in range(_MOST_EPISODES):
            seed = derive_seed(self._parameters.seed, "trial", number)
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
                    # Another first observation may only mean that episodes depend on earlier ones.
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
    """Of `info`, it covers only what the run logs, since the rest may hold a harmless counter or a time."""
    numbers = [outcome.reward, outcome.terminated, outcome.truncated, *(outcome.info or {}).values()]
    arrays = outcome.observation, outcome.action_mask, outcome.measurements, np.array(numbers, float)
    return zlib.crc32(b"".join(each.tobytes() for each in arrays if each is not None))


def _changes_in_a_step(copy: TrialCopy) -> np.ndarray:
    """Of the whole observation, of the reward, and of entries spread over the observation."""
    before = copy.outcome
    try:
        after = copy.step()
    except FAILURES:  # such as a move that a neighbour has made illegal
        return np.full(_ENTRIES_COMPARED + 2, np.inf)
    size = min(before.observation.size, after.observation.size)  # a set may have grown
    changes = np.abs(after.observation[:size].astype(float) - before.observation[:size])
    entries = np.linspace(0, size - 1, _ENTRIES_COMPARED).astype(int)
    return np.array([changes.sum(), abs(after.reward - before.reward), *changes[entries]])
