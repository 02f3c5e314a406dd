"""The one quantity that every estimator estimates, and the form of an estimate."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from coachlite.datasets.dataset import Dataset
from coachlite.errors import PresetError

CONFIDENCE = 0.95
MAX_HORIZON = 10_000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, margin: float) -> "Estimate":
        return cls(float(value), float(value - margin), float(value + margin))

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2


def margin(standard_error: float, degrees_of_freedom: float) -> float:
    """Half of Student's interval."""
    return standard_error * stdtrit(max(degrees_of_freedom, 1), (1 + CONFIDENCE) / 2)


@dataclass(frozen=True)
class Quantity:
    """The expected discounted return of an episode's first `horizon` steps, or else of all of it."""

    discount: float
    horizon: int | None

    @classmethod
    def of(cls, dataset: Dataset, discount: float, horizon: int | None = None) -> "Quantity":
        """The longest episode shows the time limit, if it was cut off."""
        longest = int(dataset.time.max()) + 1
        is_limited = dataset.steps["truncated"][dataset.time == longest - 1].any()
        if horizon is None and (is_limited or longest > MAX_HORIZON):
            horizon = min(longest, MAX_HORIZON)
        if horizon and horizon > longest and is_limited:
            raise PresetError(
                f"The horizon is {horizon:,} steps, but the log's episodes are cut off after {longest:,}."
            )
        return cls(discount, horizon)

    def discounted_steps(self, steps: np.ndarray | float) -> np.ndarray:
        """The return of so many rewards of 1."""
        if self.discount == 1:
            return np.asarray(steps, float)
        return (1 - self.discount ** np.asarray(steps, float)) / (1 - self.discount)
