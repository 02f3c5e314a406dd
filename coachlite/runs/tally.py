"""Summing up an evaluation's episodes."""

import math
from collections import deque

from coachlite.runs.results import Episode, Evaluation

RETURNS_KEPT_FOREVER = 10_000


class Tally:
    """The mean and deviation of any number of episodes, in constant memory (Welford, 1962)."""

    def __init__(self, returns_kept: int) -> None:
        self.returns: deque[float] = deque(maxlen=returns_kept)
        self.count, self.steps, self.mean, self.squares = 0, 0, 0.0, 0.0

    def add(self, episode: Episode) -> None:
        self.returns.append(episode.episode_return)
        self.count += 1
        self.steps += episode.episode_length
        surprise = episode.episode_return - self.mean
        self.mean += surprise / self.count
        self.squares += surprise * (episode.episode_return - self.mean)

    def result(self, step: int) -> Evaluation:
        if not self.count:
            return Evaluation(0, None, None, None, [], step)
        # An exact sum where there is one, so that rounding never decides whether a score was reached.
        mean = math.fsum(self.returns) / self.count if self.count == len(self.returns) else self.mean
        deviation = math.sqrt(self.squares / self.count)
        return Evaluation(self.count, mean, deviation, self.steps / self.count, list(self.returns), step)
