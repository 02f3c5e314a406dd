"""The interquartile mean over seeds, and how sure it is.

After "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (Agarwal et al., 2021).
"""

from typing import NamedTuple

import numpy as np

from coachlite.runs.results import CONFIDENCE

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """One seed gives no interval."""

    value: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def interquartile_mean(by_seed: np.ndarray) -> Estimate:
    """Over the last axis, with a percentile bootstrap interval that the same numbers always repeat."""
    if by_seed.shape[-1] == 1:
        return Estimate(by_seed[..., 0])
    from scipy import stats  # a second of loading, which one seed is spared

    def middle_half(values: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(values, 0.25, axis=axis)

    interval = stats.bootstrap(
        (np.sort(by_seed),),
        middle_half,
        axis=-1,
        n_resamples=_RESAMPLES,
        batch=200,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=0,
    ).confidence_interval
    return Estimate(middle_half(by_seed, -1), interval.low, interval.high)
