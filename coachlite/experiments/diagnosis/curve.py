"""A run's returns, in stretches that can be compared. Every comparison is free of the reward's units."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from coachlite.experiments.diagnosis.verdicts import CannotTell, number

LEAST_EPISODES = 5  # in a stretch
_STANDARD_ERRORS = 3.0
_ROUNDING = 1e-6


class Episodes(NamedTuple):
    step: np.ndarray
    episode_return: np.ndarray
    episode_length: np.ndarray


class Stretch(NamedTuple):
    """The returns of consecutive episodes, the last of which ended at `step`."""

    returns: np.ndarray
    step: int

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    def is_above(self, other: "Stretch", by: float = 0.0, errors: float = _STANDARD_ERRORS) -> bool:
        """By more than `by`, and than chance explains."""
        sides = self.returns, other.returns
        variances = [float(side.var(ddof=1)) if len(side) > 1 else 0.0 for side in sides]
        # Episodes that are few or alike may agree by luck, and are taken to vary as the others do.
        error = math.sqrt(
            sum(
                (variance if variance and len(side) >= LEAST_EPISODES else max(variances)) / len(side)
                for side, variance in zip(sides, variances, strict=True)
            )
        )
        return self.mean - other.mean > max(by, errors * error, _ROUNDING * abs(other.mean))

    def is_far_above(self, other: "Stretch", by: float) -> bool:
        """A failed policy's returns may vary so widely that only their order shows the gap."""
        is_enough = min(len(self.returns), len(other.returns)) >= LEAST_EPISODES
        is_apart = is_enough and self.returns.min() - np.quantile(other.returns, 0.8) > by
        return bool(is_apart) or self.is_above(other, by)

    def __str__(self) -> str:
        count = len(self.returns)
        return f"{number(self.mean)} over {count:,} episode{'s' * (count != 1)}"


class Curve:
    def __init__(self, training: Episodes, evaluations: Episodes) -> None:
        self.training = training
        steps, firsts = np.unique(evaluations.step, return_index=True)
        parts = np.split(evaluations.episode_return, firsts)[1:]
        self.evaluations = [Stretch(part, int(step)) for part, step in zip(parts, steps, strict=True)]

    @property
    def is_long_enough(self) -> bool:
        return len(self.training.step) >= 2 * LEAST_EPISODES

    def between(self, first: float, last: float) -> Stretch:
        """The training episodes that ended in this share of the steps, with earlier ones if they are few."""
        if not self.is_long_enough:
            raise CannotTell(f"fewer than {2 * LEAST_EPISODES} training episodes have ended")
        steps = self.training.step
        start, stop = np.searchsorted(steps, [first * steps[-1], last * steps[-1]], side="right")
        stop = np.searchsorted(steps, steps[max(stop, LEAST_EPISODES) - 1], side="right")
        start = np.searchsorted(steps, steps[min(start, stop - LEAST_EPISODES)])  # copies may end together
        return Stretch(self.training.episode_return[start:stop], int(steps[stop - 1]))

    @cached_property
    def start(self) -> Stretch:
        """Short, since an easy task is learned in a small part of its run."""
        return self.between(0, 0.02)

    @cached_property
    def end(self) -> Stretch:
        return self.between(0.9, 1)

    @cached_property
    def peak(self) -> Stretch:
        return max(
            (self.between(part / 20, (part + 1) / 20) for part in range(20)), key=lambda each: each.mean
        )

    @cached_property
    def has_improved(self) -> bool:
        """In training or in the last evaluation, which takes no exploratory actions."""
        starts = self.start, self.between(0, 0.1)
        ends = self.end, self.between(0.75, 1), *self.evaluations[-1:]
        return any(end.is_above(start) for start in starts for end in ends)


class SelfPlayCurve(Curve):
    """Its opponents improve with it, so only the evaluations say anything."""

    def __init__(self, training: Episodes, evaluations: Episodes, against_random: Stretch | None) -> None:
        """`against_random` has the latest evaluation's results: 1, 0 or -1 for each game."""
        super().__init__(training, evaluations)
        self._against_random = against_random

    def between(self, first: float, last: float) -> Stretch:
        raise CannotTell("the returns of self-play say nothing of progress")

    @property
    def against_random(self) -> Stretch:
        if self._against_random is None:
            raise CannotTell("the run has not been evaluated")
        return self._against_random

    @cached_property
    def has_improved(self) -> bool:
        return self.against_random.is_above(Stretch(np.zeros(1), 0), errors=2)
