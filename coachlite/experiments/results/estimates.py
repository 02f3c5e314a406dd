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
    """Over the last axis, with an interval that spans two, and that the same numbers always repeat.

    The percentile bootstrap is too narrow for a few seeds, and the t interval where some seeds fail outright.
    """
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
    value, margin = middle_half(by_seed, -1), _t_margin(np.sort(by_seed))
    low, high = np.minimum(interval.low, value - margin), np.maximum(interval.high, value + margin)
    return Estimate(value, low, high)


def _t_margin(ordered: np.ndarray) -> np.ndarray:
    """From the winsorised variance (Tukey and McLaughlin, 1963). Under four seeds, it is Student's."""
    from scipy.special import stdtrit

    count = ordered.shape[-1]
    middle = ordered[..., count // 4 : count - count // 4]
    kept, winsorised = middle.shape[-1], ordered.clip(middle[..., :1], middle[..., -1:])
    error = np.sqrt(count * winsorised.var(-1) / (kept * (kept - 1)))
    return stdtrit(kept - 1, (1 + CONFIDENCE) / 2) * error
