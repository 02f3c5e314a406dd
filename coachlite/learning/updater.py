"""Compiles an agent's update into a loop, so that one TensorFlow call runs many updates."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from coachlite.config.sections import ComputeSettings
from coachlite.config.settings import Schedule, rate_at, schedules_in
from coachlite.errors import PresetError, RunError
from coachlite.learning.batch import Batch, Now
from coachlite.learning.modifiers import BatchTransform, errors_by_position
from coachlite.learning.optimizer import STOP, Signals
from coachlite.memories.minibatches import Columns, Minibatches
from coachlite.networks.backend import Compiled, products_in
from coachlite.networks.network import Parameters
from coachlite.policy.normalization import RunningMoments, standardized
from coachlite.system.process import return_freed_memory
from coachlite.system.seeds import derive_seed

log = logging.getLogger(__name__)

# The most signals that an update may return. The compiled loop sums them in a vector, whose size must be
# fixed before the update is traced.
MAX_SIGNALS = 16
# This signal counts the updates that were applied. It is logged only if the agent can stop early with `STOP`.
UPDATES_TAKEN = "updates_taken"
_TRIED = "_tried"  # this signal counts the updates that ran, including one that returned `STOP`


class Updater:
    """Runs `algorithm.update` on each minibatch, and passes it the current values of scheduled settings.

    For a rollout, it also calls `prepare` first and `conclude` last. `Agent` documents these three methods.
    """

    def __init__(
        self,
        algorithm: Any,
        parameters: list[Parameters],
        *,
        compute: ComputeSettings,
        seed: int,
        normalizer: RunningMoments | None = None,
        transform: Callable[..., Any] | None = None,
        trim: Callable[[Columns], Columns] | None = None,
    ) -> None:
        """`trim` is a function that removes padding from the sets in observations.

        It is ignored if there is a `transform`, because a user's transform expects the padding to be there.
        """
        self.trim = None if transform else trim
        self.algorithm = algorithm
        self.parameters = parameters
        self.seed = seed
        self.normalizer = normalizer
        self.transform = BatchTransform(transform, seed) if transform else None
        self.precision = compute.precision
        self.mode = compute.compile
        if transform and self.mode == "xla":
            log.info(
                "XLA cannot compile agent.batch_transform, so this run uses a plain graph, which is slower."
            )
            self.mode = "graph"
        self.updates = 0
        self.traces = 0
        self._schedules: dict[str, Schedule] = schedules_in(algorithm.settings)
        self._wants_errors = False
        self._signal_names: list[str] = []
        self._compiled: dict[frozenset[Any], Compiled] = {}

    def learn(self, minibatches: Minibatches, step: int, total_steps: int) -> dict[str, float]:
        """Runs an update on each minibatch. Returns the mean signals and the scheduled settings' values."""
        rates = {name: rate_at(schedule, step, total_steps) for name, schedule in self._schedules.items()}
        columns = self.trim(minibatches.columns) if self.trim else minibatches.columns
        inputs = {**columns, "_updates": np.int64(self.updates)}
        if rates:
            inputs["_rates"] = np.array(list(rates.values()), np.float32)
        if minibatches.positions is not None:
            inputs["_positions"] = minibatches.positions
        if minibatches.updates is not None:
            inputs["_count"] = np.int32(minibatches.updates)
        if self.normalizer:
            statistics = np.stack([self.normalizer.centre, self.normalizer.scale])
            inputs["_statistics"] = statistics[:, : columns["observation"].shape[-1]]
        self._wants_errors = minibatches.on_errors is not None
        packed, errors = self._call(inputs)
        *means, weights_sum = packed.numpy().tolist()
        signals = dict(zip(self._signal_names, means, strict=True))
        updates = minibatches.columns["reward"] if minibatches.positions is None else minibatches.positions
        self.updates += int(signals.get(UPDATES_TAKEN, minibatches.updates or len(updates)))
        for parameters in self.parameters:
            parameters.drop_snapshot()
        if self.transform and self.transform.error:
            raise self.transform.error
        for name, value in (*signals.items(), ("the sum of the weights", weights_sum)):
            if not math.isfinite(value):
                raise RunError(
                    f"Learning diverged at step {step:,}: {name} is {value}. "
                    "A lower agent.learning_rate, or normalised observations and rewards, may help."
                )
        if minibatches.on_errors:
            minibatches.on_errors(errors.numpy())
        return signals | rates

    def _call(self, inputs: dict[str, Any]) -> tuple[tf.Tensor, Any]:
        return (self._compiled.get(_signature(inputs)) or self.compile_and_call)(inputs)

    def compile_and_call(self, inputs: dict[str, Any]) -> tuple[tf.Tensor, Any]:
        """Compiles the update loop, and also runs it, because XLA compiles only during the first call."""
        run = products_in(self.precision)(self._run)
        compiled = self._compiled[_signature(inputs)] = Compiled(run, inputs, self.mode)
        outputs = compiled(inputs)
        return_freed_memory()  # after compiling, the process holds about 100 MB that it no longer uses
        return outputs

    def _run(self, inputs: dict[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        """Runs all the updates, and returns (vector, TD errors).

        The vector holds each signal's mean, followed by the sum of all network weights, which reveals
        divergence. The TD errors are None unless prioritised replay needs them.
        """
        self.traces += 1
        columns = Batch({name: value for name, value in inputs.items() if not name.startswith("_")})
        positions, statistics = inputs.get("_positions"), inputs.get("_statistics")
        rates = dict(self.algorithm.settings)
        rates |= {name: inputs["_rates"][position] for position, name in enumerate(self._schedules)}

        def now_at(index: Any, purpose: str) -> Now:
            update = inputs["_updates"] + tf.cast(index, tf.int64) + 1
            return Now(update, rates, derive_seed(self.seed, purpose))

        if positions is not None:
            prepared = self.algorithm.prepare(_standardized(columns, statistics), now_at(0, "prepare"))
            # Restore the raw observations, because `batch_transform` runs before normalisation.
            prepared.update({name: columns[name] for name in _observations(columns) if name in prepared})
            columns = prepared.flattened()

        def update(index: Any) -> Signals:
            rows = index if positions is None else positions[index]
            batch = _scaled(columns.rows(rows))
            now = now_at(index, "update")
            if self.transform:
                if self._wants_errors:
                    batch["position"] = tf.range(batch_size)
                batch = self.transform(batch, now.update)
            signals = self.algorithm.update(_standardized(batch, statistics), now)
            if self.transform and self._wants_errors and "td_error" in signals:
                signals["td_error"] = errors_by_position(signals["td_error"], batch.position, batch_size)
            return signals

        count, batch_size = (columns.reward if positions is None else positions).shape
        signals, errors = self._repeat(update, inputs.get("_count", count), batch_size)
        if positions is not None:
            signals |= self.algorithm.conclude(
                _standardized(columns, statistics), now_at(count - 1, "conclude")
            )
        self._signal_names = list(signals)
        weights_sum = tf.add_n([tf.reduce_sum(parameters.flat) for parameters in self.parameters])
        return tf.stack([*map(_mean, signals.values()), weights_sum]), errors

    def _repeat(self, update: Callable[[Any], Signals], count: Any, batch_size: int) -> tuple[Signals, Any]:
        """Runs up to `count` updates in a `tf.while_loop`. Returns the mean signals, and any TD errors."""
        names: list[str] = []

        def once(index: Any, sums: tf.Tensor, errors: tf.TensorArray) -> tuple[Any, ...]:
            signals = update(index)
            following = index + 1
            if (stops := signals.pop(STOP, None)) is not None:
                following = tf.where(stops, count, following)
                signals |= {_TRIED: tf.ones(()), UPDATES_TAKEN: ~stops}
            names[:] = signals
            if len(names) > MAX_SIGNALS:
                raise PresetError(f"An update may return at most {MAX_SIGNALS} signals, not {len(names)}.")
            if self._wants_errors:
                if "td_error" not in signals:
                    raise PresetError("Prioritised replay needs the agent's update to return td_error.")
                errors = errors.write(index, signals["td_error"])
            means = [*map(_mean, signals.values()), *[0.0] * (MAX_SIGNALS - len(names))]
            return following, sums + tf.stack(means), errors

        no_errors = (
            tf.TensorArray(tf.float32, count, element_shape=[batch_size]) if self._wants_errors else ()
        )
        start = 0, tf.zeros(MAX_SIGNALS), no_errors
        if isinstance(count, int) and count == 1:
            _, sums, errors = once(*start)
        else:
            _, sums, errors = tf.while_loop(
                lambda index, *_: index < count, once, start, parallel_iterations=1
            )
        tried = sums[names.index(_TRIED)] if _TRIED in names else tf.cast(count, tf.float32)
        means = dict(zip(names, tf.unstack(sums / tried), strict=False))
        if means.pop(_TRIED, None) is not None:
            means[UPDATES_TAKEN] = sums[names.index(UPDATES_TAKEN)]
        return means, errors.stack() if self._wants_errors else None


def _signature(inputs: dict[str, Any]) -> frozenset[Any]:
    """Returns the key under which the function compiled for `inputs` is cached.

    Inputs with other columns, or with observations of another width, need a separate compilation.
    """
    return frozenset([*inputs, np.shape(inputs.get("observation", ()))[-1:]])


def _mean(signal: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(signal, tf.float32))


def _observations(batch: Batch) -> list[str]:
    return [name for name in batch if name.endswith("observation")]


def _scaled(batch: Batch) -> Batch:
    """Converts images from bytes, as they are passed to TensorFlow, to floats in [0, 1]."""
    images = [name for name in _observations(batch) if batch[name].dtype == tf.uint8]
    return Batch(batch | {name: tf.cast(batch[name], tf.float32) / 255 for name in images})


def _standardized(batch: Batch, statistics: tf.Tensor | None) -> Batch:
    batch = _scaled(batch)
    if statistics is not None:
        for name in _observations(batch):
            batch[name] = standardized(tf, batch[name], statistics[0], statistics[1])
    return batch
