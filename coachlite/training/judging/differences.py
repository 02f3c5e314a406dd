"""By how much a policy does better than a baseline on the same episodes, and how sure that is."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from coachlite.runs.results import SHORTEST_REPEAT, Difference, Episode, t_margin

Values = Callable[[Episode], float | None]  # an episode's return, or a KPI


def clusters_of(episodes: Sequence[Episode]) -> list[Hashable]:
    """A label for each episode. Those with the same label repeat one another, and are one sample."""
    is_one = len({episode.checksum for episode in episodes}) == 1
    return [
        (each.series or each.checksum) if is_one or each.episode_length >= SHORTEST_REPEAT else f"episode {n}"
        for n, each in enumerate(episodes)
    ]


def episode_difference(ours: Sequence[Episode], theirs: Sequence[Episode], values: Values) -> Difference:
    """Of the policy's episodes and a baseline's. A score that was cut gives no interval."""
    clusters = clusters_of(ours)
    if all(each.series is not None for each in theirs):  # a policy that does nothing may hide the series
        clusters = min(clusters, clusters_of(theirs), key=lambda labels: len(set(labels)))
    result = paired_difference(map(values, ours), map(values, theirs), clusters)
    return Difference(result.difference) if any(each.cut for each in (*ours, *theirs)) else result


def paired_difference(
    ours: Iterable[float | None], theirs: Iterable[float | None], clusters: Iterable[Hashable] | None = None
) -> Difference:
    """With Student's t interval, over the episodes in which both have a value.

    The standard error is cluster-robust. By default each episode is a cluster; one cluster gives no interval.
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
