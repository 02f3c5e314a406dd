"""Per-decision weighted importance sampling (Precup, Sutton and Singh, 2000), and the sequential doubly
robust estimator (Jiang and Li, 2016) in its weighted form (Thomas and Brunskill, 2016)."""

import numpy as np

from coachlite.datasets.dataset import Dataset
from coachlite.experiments.estimates.quantity import Estimate, Quantity, margin

JACKKNIFE_GROUPS = 100
# Steps that the discount leaves less than this may do without weight.
NEGLIGIBLE = 0.01


class ImportanceWeights:
    """Each step's product of probability ratios so far. An episode that has terminated keeps its weight.

    Ratios of 1 give the logged policy's own return.
    """

    def __init__(self, dataset: Dataset, ratios: np.ndarray, quantity: Quantity) -> None:
        self._dataset = dataset
        self._length = min(int(dataset.time.max()) + 1, quantity.horizon or len(ratios))
        self._counted = dataset.time < self._length
        self._time, self._episode = dataset.time[self._counted], dataset.episode[self._counted]
        self._terminated = dataset.steps["terminated"][self._counted]
        self._discounts = quantity.discount ** np.arange(self._length, dtype=float)
        self._groups = min(dataset.num_episodes, JACKKNIFE_GROUPS)

        with np.errstate(divide="ignore"):
            logs = np.log(ratios[self._counted].astype(float))
        episodes = np.split(logs, np.flatnonzero(self._time == 0)[1:])
        logs = (
            np.concatenate([np.cumsum(episode) for episode in episodes]) - np.log(self._uncut())[self._time]
        )
        # Long products leave the range of floats, so each time has its own unit: its largest weight.
        largest, ended = np.full((2, self._length), -1e300)
        np.maximum.at(largest, self._time, logs)
        np.maximum.at(ended, self._time[self._terminated], logs[self._terminated])
        self._log_units = np.maximum(largest, np.maximum.accumulate(ended))
        self._weights = np.exp(logs - self._log_units[self._time])
        self._totals = self._totals_of(1)

        squares = self._totals_of(2).sum(0)
        self.sample_sizes = self._totals.sum(0) ** 2 / np.where(squares, squares, 1)  # Kish's, at each time
        self.effective_sample_size = float(self.sample_sizes[self._discounts >= NEGLIGIBLE][-1])

    def sampling(self) -> Estimate:
        rewards = self._dataset.steps["reward"]
        return self._estimate(np.zeros(self._dataset.num_episodes), rewards, self.effective_sample_size)

    def doubly_robust(self, start_values: np.ndarray, errors: np.ndarray, model_margin: float) -> Estimate:
        """A model's values of the first states, corrected by its weighted temporal-difference errors."""
        # Where the weights are few or none, the model stands uncorrected, and so does its uncertainty.
        uncorrected = np.average(1 / np.maximum(self.sample_sizes, 1), weights=self._discounts)
        estimate = self._estimate(start_values, errors, 1 / uncorrected)
        return Estimate.around(estimate.value, np.hypot(estimate.margin, uncorrected * model_margin))

    def _estimate(self, first: np.ndarray, terms: np.ndarray, sample_size: float) -> Estimate:
        """The mean of `first` plus the discounted weighted means of `terms`, with a jackknife interval."""
        # Each row leaves out one group of episodes, and the last row none.
        kept = 1 - np.eye(self._groups + 1, self._groups)
        group = np.arange(len(first)) % self._groups
        sums, totals = kept @ self._by_group(self._weights * terms[self._counted]), kept @ self._totals
        values = kept @ np.bincount(group, first) / (kept @ np.bincount(group))
        values += (sums / np.where(totals, totals, 1)) @ self._discounts
        standard_error = np.sqrt((self._groups - 1) * values[:-1].var())
        return Estimate.around(values[-1], margin(standard_error, min(sample_size, self._groups) - 1))

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        """Sums, as [group of episodes, time]."""
        cells = self._episode % self._groups * self._length + self._time
        return np.bincount(cells, values, self._groups * self._length).reshape(self._groups, -1)

    def _totals_of(self, power: int) -> np.ndarray:
        totals, ending = (self._by_group(self._weights**power * part) for part in (1, self._terminated))
        ended = np.zeros(self._groups)  # in the unit of the time before
        for time in range(1, self._length):
            if (ended := ended + ending[:, time - 1]).any():
                change = min(power * (self._log_units[time - 1] - self._log_units[time]), 700)
                totals[:, time] += (ended := ended * np.exp(change))
        return totals

    def _uncut(self) -> np.ndarray:
        """Kaplan and Meier's chance that the log follows an episode up to each time.

        Dividing by it lets the episodes that go on stand in for those that were cut off early.
        """
        going_on = np.bincount(self._time, ~self._terminated)[:-1]
        return np.append(1, np.cumprod(np.bincount(self._time)[1:] / going_on))
