"""Summing up an evaluation's episodes."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from coachlite.runs.results import Episode, Evaluation

RETURNS_KEPT_FOREVER = 10_000


class Tally:
    """The mean and deviation of any number of episodes, in bounded memory (Welford, 1962)."""

    def __init__(self, returns_kept: int, kpis: Mapping[str, str]) -> None:
        """`kpis` is `env.kpis`."""
        self._kpis, self._kpi_sums, self._kpi_counts = kpis, defaultdict[str, float](float), Counter[str]()
        self.returns: deque[float] = deque(maxlen=returns_kept)
        self.count, self.steps, self.mean, self.squares = 0, 0, 0.0, 0.0
        self._cut = self._repeats = self._replays = 0
        self._checksums: set[int] = set()
        self._series: set[int] = set()

    def add(self, episode: Episode) -> None:
        self.returns.append(episode.episode_return)
        self.count += 1
        self.steps += episode.episode_length
        self._cut += episode.cut
        self._repeats += episode.checksum in self._checksums
        if episode.checksum is not None and len(self._checksums) < len(self.returns):
            self._checksums.add(episode.checksum)
        self._replays += episode.series in self._series
        if episode.series is not None and len(self._series) < len(self.returns):
            self._series.add(episode.series)
        surprise = episode.episode_return - self.mean
        self.mean += surprise / self.count
        self.squares += surprise * (episode.episode_return - self.mean)
        for name, value in episode.kpis.items():
            self._kpi_sums[name] += value
            self._kpi_counts[name] += 1

    def _mean_of(self, kpi: str) -> float | None:
        """An episode with no value counts only in a sum, as 0, since an event may not have occurred."""
        if not self._kpi_counts[kpi]:
            return None
        return self._kpi_sums[kpi] / (self.count if self._kpis[kpi] == "sum" else self._kpi_counts[kpi])

    def result(self, step: int) -> Evaluation:
        if not self.count:
            return Evaluation(0, None, None, None, [], step)
        # An exact sum where there is one, so that rounding never decides whether a score was reached.
        mean = math.fsum(self.returns) / self.count if self.count == len(self.returns) else self.mean
        deviation = math.sqrt(self.squares / self.count)
        kpis = {name: self._mean_of(name) for name in self._kpis}
        return Evaluation(
            self.count,
            mean,
            deviation,
            self.steps / self.count,
            list(self.returns),
            step,
            kpis,
            cut_episodes=self._cut,
            distinct_episodes=self.count - self._repeats if self._checksums else None,
            replayed_episodes=self._replays,
        )
