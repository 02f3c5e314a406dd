"""Estimates a policy's return by importance sampling, from episodes that another policy logged."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from coachlite.datasets.dataset import Dataset
from coachlite.datasets.encoding import ROUNDING
from coachlite.environments.spaces.actions import DiscreteActions
from coachlite.environments.spaces.description import PolicyInput
from coachlite.errors import PresetError
from coachlite.policy.exploration.outputs import (
    GaussianAction,
    Output,
    PointAction,
    Scores,
    SquashedGaussianAction,
)
from coachlite.policy.exploration.policies import Exploration
from coachlite.policy.policy import Policy
from coachlite.runs.results import t_margin

MAX_HORIZON = 10_000
DRAWS = 8  # a stochastic policy's action is sampled this often in each state
ROWS_AT_ONCE = 256
# Importance sampling is refused if more than this share of a Gaussian policy's actions are clipped to a
# bound, since a clipped action has no probability density.
MAX_CLIPPED = 0.01
JACKKNIFE_GROUPS = 100
# The effective sample size ignores time steps where `discount ** time` is below this.
NEGLIGIBLE = 0.01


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


@dataclass(frozen=True)
class Quantity:
    """The quantity to estimate: the discounted return of the first `horizon` steps, or of a whole episode."""

    discount: float
    horizon: int | None

    @classmethod
    def of(cls, dataset: Dataset, discount: float, horizon: int | None = None) -> "Quantity":
        """Builds a `Quantity`. `horizon` defaults to the episodes' time limit, if they have one."""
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
        """Returns 1 + discount + discount**2 + ..., with `steps` terms."""
        if self.discount == 1:
            return np.asarray(steps, float)
        return (1 - self.discount ** np.asarray(steps, float)) / (1 - self.discount)


class NoRatios(Exception):
    """Importance sampling is not possible. The message says why."""


class TargetPolicy(Exploration):
    """Runs the policy under evaluation on the dataset's observations.

    It subclasses `Exploration` only because that is how a policy hands over its action distribution.
    """

    output: Output  # the policy's output for the latest batch

    def __init__(
        self, policy: Policy, dataset: Dataset, *, stochastic: bool, rng: np.random.Generator
    ) -> None:
        super().__init__(None, policy.spaces.actions, rng)
        self.policy, self.dataset, self.stochastic = policy, dataset, stochastic

    def choose(self, output: Output, inputs: PolicyInput) -> np.ndarray:
        self.output = output
        return output.sample(self.rng) if self.stochastic else output.greedy()

    def draws(self, prefix: str = "") -> np.ndarray:
        """Returns the policy's actions in the logged states, with shape [sample, step, ...].

        With `prefix="next_"`, returns the actions in the next states instead.
        """
        draws = np.array(
            [
                np.concatenate([action for _, action in self._act(prefix)])
                for _ in range(DRAWS if self.stochastic else 1)
            ]
        )
        if self.actions.continuous:
            first = -self.actions.continuous.size
            draws[..., first:] = self._clip(draws[..., first:])
        return draws

    def ratios(self) -> np.ndarray:
        """Returns each logged action's probability under this policy, divided by its logged probability."""
        steps, discrete = self.dataset.steps, isinstance(self.actions, DiscreteActions)
        if self.actions.kind == "hybrid":
            raise NoRatios("they are not supported for actions with discrete and continuous parts")
        if "action_probability" not in steps:
            raise NoRatios(
                "they need each logged action's probability, and the log has no action_probability"
            )
        chances, clipped = [], 0.0
        for rows, action in self._act():
            output, logged = self.output, steps["action"][rows]
            if discrete and not self.stochastic:
                chances.append((action == logged).reshape(len(logged), -1).all(1))
            elif not self.stochastic or isinstance(output, PointAction):
                advice = "; try --stochastic" if isinstance(output, GaussianAction) else ""
                raise NoRatios(
                    f"importance sampling is undefined for a deterministic continuous policy{advice}"
                )
            elif isinstance(output, Scores):
                chances.append(output.likelihood(logged))
            elif isinstance(output, GaussianAction):
                if not self.actions.unit_volume:
                    raise NoRatios("a dimension of the action has only one value, and so no density")
                # The policy's action bounds may have been inferred from the dataset that it trained on. This
                # dataset may hold actions outside those bounds, which get probability 0.
                is_possible = (np.abs(logged - self._clip(logged)) <= ROUNDING).all(1)
                chances.append(is_possible * output.likelihood(logged) / self.actions.unit_volume)
                clipped += self._clipped(output).sum() / len(steps["action"])
            else:
                raise NoRatios("this agent does not say how likely its actions are")
        if clipped > MAX_CLIPPED:
            raise NoRatios(
                f"{clipped:.0%} of the policy's actions are clipped to a bound, where they have no density"
            )
        return np.concatenate(chances) / steps["action_probability"].astype(float)

    def _act(self, prefix: str = "") -> Iterator[tuple[slice, np.ndarray]]:
        steps = self.dataset.steps
        for start in range(0, len(steps["action"]), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            observation, mask, measurements = [
                steps[prefix + name][rows] if name in steps else None
                for name in ("observation", "action_mask", "measurements")
            ]
            assert observation is not None
            inputs = PolicyInput(observation, mask, measurements, steps["episode_start"][rows] & (not prefix))
            yield rows, self.policy.choose(inputs, self)[0]

    def _clip(self, action: np.ndarray) -> np.ndarray:
        values = self.actions.continuous
        return np.clip(action, *values.encode(np.reshape([values.low, values.high], (2, -1))))

    def _clipped(self, output: GaussianAction) -> np.ndarray:
        """Returns, for each row, the probability that a sampled action falls outside the bounds."""
        if isinstance(output, SquashedGaussianAction):
            return np.zeros(1)
        bounds = self.actions.encode(np.reshape([self.actions.low, self.actions.high], (2, 1, -1)))
        below, up_to = ndtr((bounds.astype(float) - output.mean) / np.exp(output.log_std))
        return 1 - (up_to - below).prod(1)


class ImportanceWeights:
    """Per-decision importance weights. A step's weight is the product of the probability ratios up to it.

    After an episode terminates, its last weight still counts at later time steps. If every ratio is 1, the
    estimate is the return of the policy that logged the data.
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
        # Long products overflow or underflow, so the weights at each time are divided by their maximum.
        largest, ended = np.full((2, self._length), -1e300)
        np.maximum.at(largest, self._time, logs)
        np.maximum.at(ended, self._time[self._terminated], logs[self._terminated])
        self._log_units = np.maximum(largest, np.maximum.accumulate(ended))
        self._weights = np.exp(logs - self._log_units[self._time])
        self._totals = self._totals_of(1)

        squares = self._totals_of(2).sum(0)
        # Kish's effective sample size at each time.
        self.sample_sizes = self._totals.sum(0) ** 2 / np.where(squares, squares, 1)
        self.effective_sample_size = float(self.sample_sizes[self._discounts >= NEGLIGIBLE][-1])

    def sampling(self) -> Estimate:
        rewards = self._dataset.steps["reward"]
        return self._estimate(np.zeros(self._dataset.num_episodes), rewards, self.effective_sample_size)

    def doubly_robust(self, start_values: np.ndarray, errors: np.ndarray, model_margin: float) -> Estimate:
        """Returns the doubly robust estimate: the mean start value plus the importance-weighted TD errors."""
        # If the effective sample size is small, the TD errors barely correct the fitted Q-values. So the
        # interval also includes the fit's own margin of error, divided by that sample size.
        uncorrected = np.average(1 / np.maximum(self.sample_sizes, 1), weights=self._discounts)
        estimate = self._estimate(start_values, errors, 1 / uncorrected)
        return Estimate.around(estimate.value, np.hypot(estimate.margin, uncorrected * model_margin))

    def _estimate(self, first: np.ndarray, terms: np.ndarray, sample_size: float) -> Estimate:
        """Returns the mean of `first` plus a discounted sum over time, with a jackknife confidence interval.

        `first` has a value for each episode, and `terms` a value for each step. At each time, the sum adds
        the importance-weighted mean of `terms`.
        """
        # Row i of `kept` is a mask that leaves out the i-th group of episodes. The last row keeps every
        # group.
        kept = 1 - np.eye(self._groups + 1, self._groups)
        group = np.arange(len(first)) % self._groups
        sums, totals = kept @ self._by_group(self._weights * terms[self._counted]), kept @ self._totals
        values = kept @ np.bincount(group, first) / (kept @ np.bincount(group))
        values += (sums / np.where(totals, totals, 1)) @ self._discounts
        standard_error = np.sqrt((self._groups - 1) * values[:-1].var())
        return Estimate.around(values[-1], t_margin(standard_error, min(sample_size, self._groups) - 1))

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        """Sums `values` over the episodes of each jackknife group, as [group, time]."""
        cells = self._episode % self._groups * self._length + self._time
        return np.bincount(cells, values, self._groups * self._length).reshape(self._groups, -1)

    def _totals_of(self, power: int) -> np.ndarray:
        """Sums `weights ** power` over the episodes of each jackknife group, with shape [group, time].

        An episode that has already terminated contributes its last weight.
        """
        totals, ending = (self._by_group(self._weights**power * part) for part in (1, self._terminated))
        # `ended` sums over the episodes that have terminated. Each time step's weights have their own scale,
        # so the loop rescales this sum at every step.
        ended = np.zeros(self._groups)
        for time in range(1, self._length):
            if (ended := ended + ending[:, time - 1]).any():
                change = min(power * (self._log_units[time - 1] - self._log_units[time]), 700)
                totals[:, time] += (ended := ended * np.exp(change))
        return totals

    def _uncut(self) -> np.ndarray:
        """Returns, for each time, the Kaplan-Meier probability that an episode has not been truncated yet.

        Dividing by this probability makes the remaining episodes compensate for the truncated episodes.
        """
        going_on = np.bincount(self._time, ~self._terminated)[:-1]
        return np.append(1, np.cumprod(np.bincount(self._time)[1:] / going_on))
