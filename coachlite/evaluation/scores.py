"""The totals of an evaluation's episodes, and the paired difference between a policy and a baseline."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from coachlite.runs.results import SHORTEST_REPEAT, Difference, Episode, Evaluation, t_margin

RETURNS_KEPT_FOREVER = 10_000
_FIRST_FEW = 10

Values = Callable[[Episode], float | None]  # gives an episode's return, or one of its KPIs


class Tally:
    """Running totals of any number of episodes, in bounded memory. The variance follows Welford (1962)."""

    def __init__(self, returns_kept: int, kpis: Mapping[str, str]) -> None:
        """`kpis` is `env.kpis`, which says how each KPI is combined over an episode, such as by "sum"."""
        self._kpis, self._kpi_sums, self._kpi_counts = kpis, defaultdict[str, float](float), Counter[str]()
        self.returns: deque[float] = deque(maxlen=returns_kept)
        self.count, self.steps, self.mean, self.squares = 0, 0, 0.0, 0.0
        self.cut_episodes = self._repeats = self._replays = 0
        self.first_few: list[Episode] = []
        self._checksums: set[int] = set()
        self._series: set[int] = set()
        # The totals below are used only in multi-agent games.
        self.results, self.zero_sums = Counter[int | None](), set[bool | None]()
        self._team_sums, self._team_counts = defaultdict[str, float](float), Counter[str]()

    def add(self, episode: Episode) -> None:
        self.returns.append(episode.episode_return)
        self.count += 1
        self.steps += episode.episode_length
        self.cut_episodes += episode.cut
        if self.count <= _FIRST_FEW:
            self.first_few.append(episode)
        self._repeats += episode.checksum in self._checksums
        if episode.checksum is not None and len(self._checksums) < len(self.returns):
            self._checksums.add(episode.checksum)
        self._replays += episode.series in self._series
        if episode.series is not None and len(self._series) < len(self.returns):
            self._series.add(episode.series)
        delta = episode.episode_return - self.mean
        self.mean += delta / self.count
        self.squares += delta * (episode.episode_return - self.mean)
        for name, value in episode.kpis.items():
            self._kpi_sums[name] += value
            self._kpi_counts[name] += 1
        self.results[episode.result] += 1
        self.zero_sums.add(episode.is_zero_sum)
        for name, value in episode.team_returns.items():
            self._team_sums[name] += value
            self._team_counts[name] += 1

    @property
    def distinct_episodes(self) -> int:
        return self.count - self._repeats

    def _mean_of(self, kpi: str) -> float | None:
        """Returns a KPI's mean. A missing value counts as 0 for a "sum" KPI, and is otherwise skipped."""
        if not self._kpi_counts[kpi]:
            return None
        return self._kpi_sums[kpi] / (self.count if self._kpis[kpi] == "sum" else self._kpi_counts[kpi])

    def result(self, step: int) -> Evaluation:
        if not self.count:
            return Evaluation(0, None, None, None, [], step)
        # `fsum` is exact, so that rounding cannot decide whether a target return was reached.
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
            teams={name: total / self._team_counts[name] for name, total in self._team_sums.items()},
            cut_episodes=self.cut_episodes,
            distinct_episodes=self.distinct_episodes if self._checksums else None,
            replayed_episodes=self._replays,
        )


def clusters_of(episodes: Sequence[Episode]) -> list[Hashable]:
    """Returns a cluster label for each episode.

    Episodes that repeat one another get the same label, so that they count as one sample.
    """
    if len({(each.side, each.checksum) for each in episodes}) == len({each.side for each in episodes}):
        # All episodes are identical. In a game, all those in which the policy had the same side are.
        return [0] * len(episodes)
    return [
        (each.series or each.checksum) if each.episode_length >= SHORTEST_REPEAT else f"episode {n}"
        for n, each in enumerate(episodes)
    ]


def episode_difference(ours: Sequence[Episode], theirs: Sequence[Episode], values: Values) -> Difference:
    """Returns the mean difference between the policy's episodes and a baseline's.

    The result has no confidence interval if any episode was cut off.
    """
    clusters = clusters_of(ours)
    # If the policy does nothing, its episodes may not show that they replay the same recorded data. So
    # cluster the baseline's episodes too, and use whichever gives fewer clusters.
    if all(each.series is not None for each in theirs):
        clusters = min(clusters, clusters_of(theirs), key=lambda labels: len(set(labels)))
    result = paired_difference(map(values, ours), map(values, theirs), clusters)
    return Difference(result.difference) if any(each.cut for each in (*ours, *theirs)) else result


def paired_difference(
    ours: Iterable[float | None], theirs: Iterable[float | None], clusters: Iterable[Hashable] | None = None
) -> Difference:
    """Returns the mean difference and its Student's t interval, over the episodes where both have a value.

    The standard error is cluster-robust. By default each episode is a cluster. With only one cluster there is
    no interval.
    """
    pairs = list(zip(ours, theirs, strict=True))
    by_cluster = defaultdict[Hashable, list[float]](list)
    for (first, second), cluster in zip(pairs, clusters or range(len(pairs)), strict=True):
        if first is not None and second is not None:
            by_cluster[cluster].append(first - second)
    differences = [difference for cluster in by_cluster.values() for difference in cluster]
    if (count := len(by_cluster)) < 2:
        return Difference(statistics.fmean(differences) if differences else None)
    mean = statistics.fmean(differences)
    squares = math.fsum(math.fsum(each - mean for each in cluster) ** 2 for cluster in by_cluster.values())
    error = math.sqrt(squares * count / (count - 1)) / len(differences)
    margin = t_margin(error, count - 1)
    return Difference(mean, mean - margin, mean + margin)
