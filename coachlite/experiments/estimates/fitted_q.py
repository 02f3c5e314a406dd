"""Fitted Q evaluation (Le, Voloshin and Yue, 2019), by several networks that each see half of the episodes.

The standard deviation of the networks' estimates gives the confidence interval. This works because it is
about equal to the standard error of an estimate from all the episodes.

The doubly robust estimator needs values that were not fitted to the episode that they describe. So each
episode is also evaluated by the networks that were not trained on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from coachlite.config.sections import ComputeSettings
from coachlite.config.settings import Rate, Settings, schedule
from coachlite.datasets.dataset import Dataset
from coachlite.experiments.estimates.importance import Estimate, Quantity
from coachlite.learning.batch import Batch, Now
from coachlite.learning.optimizer import Adam, Signals
from coachlite.learning.updater import Updater
from coachlite.memories.minibatches import Columns, Minibatches
from coachlite.networks.network import Parameters
from coachlite.objectives.temporal_difference import td_target
from coachlite.policy.normalization import CLIP
from coachlite.runs.results import t_margin

# An observation with more than `MAX_WIDTH` entries, such as an image, is reduced to `PROJECTED_WIDTH` entries
# by a random projection.
MAX_WIDTH, PROJECTED_WIDTH = 512, 128


class Features:
    """The networks' inputs: a standardised observation joined to an action."""

    def __init__(
        self, dataset: Dataset, chosen: np.ndarray, following: np.ndarray, rng: np.random.Generator
    ) -> None:
        """`chosen` holds the policy's actions in each state, and `following` its actions in each next state.

        Both have the shape [sample, step, ...], since a stochastic policy is sampled several times.
        """
        self._dataset, self._chosen, self._following = dataset, chosen, following
        self.draws = len(chosen)
        now, after = dataset.steps["observation"], dataset.steps["next_observation"]
        if now.shape[1] > MAX_WIDTH:
            projection = rng.standard_normal((now.shape[1], PROJECTED_WIDTH), np.float32)
            now, after = (
                np.concatenate([part @ projection for part in np.array_split(rows, len(rows) // 1024 + 1)])
                for rows in (now, after)
            )
        if dataset.spaces.measurements_size:
            now = np.hstack([now, dataset.steps["measurements"]])
            after = np.hstack([after, dataset.steps["next_measurements"]])
        centre, scale = now.mean(0, dtype=float), now.std(0, dtype=float)
        # Binary entries get a fixed scale, since standardising a rare flag would make its value huge.
        scale[((now == 0) | (now == 1)).all(0)] = 0.5
        scale[scale == 0] = 1
        self.observations, self._next_observations = (
            np.clip((rows - centre.astype(np.float32)) / scale.astype(np.float32), -CLIP, CLIP)
            for rows in (now, after)
        )

    def logged(self, rows: np.ndarray) -> np.ndarray:
        return self._joined(self.observations[rows], self._dataset.steps["action"][rows])

    def chosen(self, rows: np.ndarray, draw: int) -> np.ndarray:
        return self._joined(self.observations[rows], self._chosen[draw][rows])

    def following(self, rows: np.ndarray, draw: int) -> np.ndarray:
        return self._joined(self._next_observations[rows], self._following[draw][rows])

    def _joined(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        space = self._dataset.spaces.actions
        entries, sizes = actions.reshape(*observations.shape[:-1], -1), space.sizes if space.discrete else []
        one_hots = [entries[..., [n]] == np.arange(size) for n, size in enumerate(sizes)]
        return np.concatenate([observations, *one_hots, entries[..., len(sizes) :]], -1, dtype=np.float32)


MEMBERS = 8
WIDTH = 64
BATCH_SIZE = 64  # for each network of the ensemble
UPDATES_PER_CALL = 100
# Longer horizons get more updates, since values travel back to the first state one step at a time.
UPDATES_PER_STEP, MIN_UPDATES, MAX_UPDATES = 100, 2000, 30_000
TARGET_RATE = 0.1
ROWS_AT_ONCE = 512  # the batch size for predictions, small enough for the CPU's cache


class FitSettings(Settings):
    learning_rate: Rate = schedule(3e-3, 0)


class Ensemble:
    """Several Q-networks with two hidden layers each. Inputs have shape [network, batch, feature]."""

    settings = FitSettings()

    def __init__(self, inputs: int, rng: np.random.Generator) -> None:
        initial = {}
        for layer, (rows, columns) in enumerate([(inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)]):
            initial[f"kernel_{layer}"] = rng.uniform(-1, 1, (MEMBERS, rows, columns)) / np.sqrt(rows)
            initial[f"bias_{layer}"] = rng.uniform(-1, 1, (MEMBERS, 1, columns)) / np.sqrt(rows)
        self.q, self.target_q = Parameters(**initial), Parameters(**initial)
        self.optimizer = Adam(self.q)

    @staticmethod
    def values(parameters: Parameters, inputs: Any) -> tf.Tensor:
        *hidden, kernel, bias = parameters.tensors()
        for hidden_kernel, hidden_bias in zip(hidden[::2], hidden[1::2], strict=True):
            inputs = inputs @ hidden_kernel + hidden_bias
            # Normalised layers keep values bounded where the log has no data (Gallici et al., 2025).
            inputs = tf.nn.relu(inputs * tf.math.rsqrt(tf.reduce_mean(inputs**2, -1, keepdims=True) + 1e-6))
        return (inputs @ kernel + bias)[..., 0]

    def update(self, batch: Batch, now: Now) -> Signals:
        batch = Batch(
            {name: tf.reshape(column, [MEMBERS, -1, *column.shape[1:]]) for name, column in batch.items()}
        )
        next_value = self.values(self.target_q, batch.next_inputs)
        target = td_target(reward=batch.reward, discount=batch.discount, next_value=next_value)

        def loss() -> tuple[tf.Tensor, Signals]:
            value = tf.reduce_mean(tf.square(target - self.values(self.q, batch.inputs)))
            return value, {"loss": value}

        signals = self.optimizer.minimize(loss, now.rate("learning_rate"))
        self.target_q.flat.assign_add(TARGET_RATE * (self.q.flat - self.target_q.flat))
        return signals


class Fit(NamedTuple):
    estimate: Estimate
    earlier_value: float  # the estimate after two thirds of the updates
    # In the next two fields, each episode's values come from the networks that were not trained on that
    # episode.
    start_values: np.ndarray  # the value of each episode's first state
    errors: np.ndarray  # the temporal-difference error of each step


class FittedQ:
    def __init__(
        self, dataset: Dataset, features: Features, quantity: Quantity, rng: np.random.Generator
    ) -> None:
        self.dataset, self.features, self.quantity, self.rng = dataset, features, quantity, rng
        self.starts = np.flatnonzero(dataset.steps["episode_start"])
        # Episodes are paired at random, and each network trains on one episode of each pair.
        pairs, side = np.divmod(rng.permutation(len(self.starts)), 2)
        sides = rng.permuted(np.tile(np.arange(MEMBERS) % 2, (pairs.max() + 1, 1)), axis=1)
        # `sees[n, e]` is true if network n trains on episode e.
        self.sees = side == sides[pairs].T
        # Rewards are divided by `unit`, so that the networks' targets are near 1.
        self.unit = float(np.sqrt(np.mean(dataset.returns(quantity.discount) ** 2))) or 1.0
        self.ensemble = Ensemble(self._inputs(self.starts[:1], np.ones(1)).shape[-1], rng)

    def fit(self) -> Fit:
        longest = int(self.dataset.time.max()) + 1
        steps = float(self.quantity.discounted_steps(self.quantity.horizon or 3 * longest))
        calls = int(np.clip(UPDATES_PER_STEP * steps, MIN_UPDATES, MAX_UPDATES)) // UPDATES_PER_CALL
        updater = Updater(self.ensemble, [self.ensemble.q], compute=ComputeSettings(), seed=0)
        usable = ~self.dataset.unfinished | bool(self.quantity.horizon)
        pools = [np.flatnonzero(sees[self.dataset.episode] & usable) for sees in self.sees]
        pools = [pool if len(pool) else np.flatnonzero(usable) for pool in pools]
        for call in range(calls):
            if call == 2 * calls // 3:
                earlier_value = self._start_values().mean(where=self.sees)
            rows = np.concatenate(
                [self.rng.choice(pool, (UPDATES_PER_CALL, BATCH_SIZE)) for pool in pools], 1
            )
            updater.learn(Minibatches(self._batches(rows)), call, calls)

        start_values = self._start_values()
        members = start_values.mean(1, where=self.sees)
        estimate = Estimate.around(
            members.mean(), t_margin(members.std(), min(MEMBERS, len(self.starts)) - 1)
        )
        return Fit(estimate, earlier_value, start_values.mean(0, where=~self.sees), self._errors())

    def _batches(self, rows: np.ndarray) -> Columns:
        # With a horizon, a value depends on the number of steps left. Any transition could occur at any time
        # in an episode, so that number is drawn at random for each transition.
        left = self.rng.integers(self.quantity.horizon or 1, size=rows.shape) + 1
        # A transition that has no next observation is treated as the last step before the horizon.
        left[self.dataset.unfinished[rows]] = 1
        draw = int(self.rng.integers(self.features.draws))
        return {
            "inputs": self._inputs(rows, left),
            "next_inputs": self._timed(self.features.following(rows, draw), left - 1),
            "reward": self.dataset.steps["reward"][rows] / np.float32(self.unit),
            "discount": self._discounts(rows, left),
        }

    def _discounts(self, rows: np.ndarray, left: np.ndarray) -> np.ndarray:
        ends = self.dataset.steps["terminated"][rows] | ((left == 1) & bool(self.quantity.horizon))
        return np.float32(self.quantity.discount) * ~ends

    def _inputs(self, rows: np.ndarray, left: np.ndarray) -> np.ndarray:
        return self._timed(self.features.logged(rows), left)

    def _timed(self, features: np.ndarray, left: np.ndarray) -> np.ndarray:
        """If there is a horizon, appends the number of steps left as a feature, since it affects values."""
        if not self.quantity.horizon:
            return features
        share = self.quantity.discounted_steps(left) / self.quantity.discounted_steps(self.quantity.horizon)
        return np.concatenate([features, 4 * share[..., None] - 2], -1, dtype=np.float32)

    def _predict(self, rows: np.ndarray, inputs: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns each network's Q-values for these rows of the dataset, with shape [network, row]."""
        parts = np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1)
        return self.unit * np.concatenate(
            [self.ensemble.values(self.ensemble.q, inputs(part)[None]) for part in parts], 1
        )

    def _policy_values(
        self, rows: np.ndarray, features: Callable[..., np.ndarray], left: np.ndarray
    ) -> np.ndarray:
        def values(draw: int) -> np.ndarray:
            return self._predict(rows, lambda part: self._timed(features(part, draw), left[part]))

        return np.asarray(sum(map(values, range(self.features.draws)))) / self.features.draws

    def _left(self) -> np.ndarray:
        return np.maximum((self.quantity.horizon or 0) - self.dataset.time, 1)

    def _start_values(self) -> np.ndarray:
        return self._policy_values(self.starts, self.features.chosen, self._left())

    def _errors(self) -> np.ndarray:
        dataset, left, rows = self.dataset, self._left(), np.arange(len(self.dataset.time))
        discounts = self._discounts(rows, left)
        following = self._policy_values(rows, self.features.following, left - 1)
        values = self._predict(rows, lambda part: self._inputs(part, left[part]))
        errors = dataset.steps["reward"] + discounts * following - values
        known = ~dataset.unfinished | (discounts == 0)
        return known * errors.mean(0, where=~self.sees[:, dataset.episode])
