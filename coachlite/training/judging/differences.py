"""By how much a policy does better than a baseline on the same episodes, and how sure that is."""

import math
import statistics
from collections.abc import Iterable

from coachlite.runs.results import CONFIDENCE, Difference


def paired_difference(ours: Iterable[float | None], theirs: Iterable[float | None]) -> Difference:
    """With Student's t interval, over the episodes in which both have a value."""
    pairs = zip(ours, theirs, strict=True)
    differences = [first - second for first, second in pairs if first is not None and second is not None]
    if len(differences) < 2:
        return Difference(differences[0] if differences else None)
    from scipy.special import stdtrit  # slow to import

    mean, count = statistics.fmean(differences), len(differences)
    error = statistics.stdev(differences) / math.sqrt(count)
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * error
    return Difference(mean, mean - margin, mean + margin)
